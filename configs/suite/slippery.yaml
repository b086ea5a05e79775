# The Blocking Maze, in which one move in five is replaced by a random one.
seed_everything: 0
trainer:
  max_epochs: 300
model:
  env:
    class_path: rb_torchrl.envs.BlockingMaze
    init_args: {changes: [150], slip: 0.2, max_steps: 300}
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 50000
  batch_size: 10
  target: expected_sarsa
  lr: 0.000625
  gamma: 0.9
  epsilon: 1.0
  epsilon_decay: 0.99
