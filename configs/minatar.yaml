# DQN on MinAtar's Breakout, whose left and right are swapped after 1,000 episodes.
seed_everything: 0
trainer:
  max_epochs: 2000 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.GymTask
    init_args:
      id: MinAtar/Breakout-v1
      max_episode_steps: 500
      wrappers:
        - class_path: rb_torchrl.envs.PermuteActions
          init_args: {after: 1000, order: [0, 2, 1]}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 100000
  batch_size: 32
  hidden: [64]
  target: q_learning
  target_period: 200
  lr: 0.0005
  gamma: 0.95
  epsilon: 1.0
  epsilon_decay: 0.995
  min_epsilon: 0.1
