# A local change after 400 episodes, 400 episodes beside it, then a test of 40 from elsewhere.
seed_everything: 0
trainer:
  max_epochs: 840
model:
  env:
    class_path: rb_torchrl.envs.RetentionMaze
    init_args: {learning: 400, confined: 400, max_steps: 40}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 20000
  batch_size: 10
  hidden: [32, 32]
  target: q_learning
  lr: 0.000625
  gamma: 0.9
  epsilon: 1.0
  epsilon_decay: 0.99
  min_epsilon: 0.1
