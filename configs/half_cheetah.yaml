# SAC on MuJoCo's HalfCheetah, whose back thigh's motor is reversed after 50 episodes.
module: off_policy
seed_everything: 0
trainer:
  max_epochs: 100 # episodes, of 1,000 steps each
  log_every_n_steps: 1
model:
  env:
    class_path: rb_torchrl.envs.GymTask
    init_args:
      id: HalfCheetah-v5
      wrappers:
        - class_path: rb_torchrl.envs.ScaleMotors
          init_args: {motors: [bthigh], factor: -1, after: 50}
  algorithm:
    class_path: rb_torchrl.agent.SAC
    init_args:
      actor: {class_path: rb_torchrl.agent.MLP, init_args: {hidden: [128, 128]}}
      critic: {class_path: rb_torchrl.agent.MLP, init_args: {hidden: [128, 128]}}
      gamma: 0.99
      temperature: 0.2
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 0.001, fused: true}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 1000000
  batch_size: 128
  warm_up: 1000
  replay_period: 50
