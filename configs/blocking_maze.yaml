# The paper's agent in the Blocking Maze, whose gap changes sides after 150 episodes.
seed_everything: 0
trainer:
  max_epochs: 300 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.BlockingMaze
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args:
      alpha: 0.5
      beta: 0.5
      tau: 0.03125
      similarity: exact
  capacity: 50000
  batch_size: 10
  lr: 0.0003125
  gamma: 0.9
  epsilon: 1.0
  epsilon_decay: 0.99
