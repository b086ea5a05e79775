# The Blocking Maze, whose gap changes sides three times.
seed_everything: 0
trainer:
  max_epochs: 250
model:
  env:
    class_path: rb_torchrl.envs.BlockingMaze
    init_args: {changes: [100, 150, 200], max_steps: 300}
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
