# TorchRL's DQNLoss on Gymnasium's CartPole. For another task, add `--model.env.id Acrobot-v1`.
module: off_policy
seed_everything: 0
trainer:
  max_epochs: 150 # episodes
model:
  env:
    class_path: rb_torchrl.envs.GymTask
    init_args:
      id: CartPole-v1
  algorithm:
    class_path: rb_torchrl.agent.DQN
    init_args:
      network: {class_path: rb_torchrl.agent.MLP, init_args: {hidden: [64, 64]}}
      gamma: 0.98
      target_period: 100
      epsilon_steps: 2000
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 0.001, fused: true}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 50000
  batch_size: 64
  warm_up: 200
  replay_period: 16
  updates_per_step: 0.5
