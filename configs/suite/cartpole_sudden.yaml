# CartPole, whose motor is reversed after 60 episodes.
seed_everything: 0
trainer:
  max_epochs: 160
model:
  env:
    class_path: rb_torchrl.envs.GymTask
    init_args:
      id: CartPole-v1
      max_episode_steps: 100
      options: {sutton_barto_reward: true}
      wrappers:
        - class_path: rb_torchrl.envs.PermuteActions
          init_args: {after: 60}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 50000
  batch_size: 16
  hidden: [32, 32]
  target: q_learning
  target_period: 50
  lr: 0.001
  gamma: 0.95
  epsilon: 1.0
  epsilon_decay: 0.97
  min_epsilon: 0.05
