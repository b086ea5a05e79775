# The paper's task, epsilon schedule, batch size and one update a step, with our best agent.
seed_everything: 0
trainer:
  max_epochs: 300 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.BlockingMaze
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 1.0, beta: 0.25, tau: auto}
  capacity: 50000
  batch_size: 10
  target: q_learning
  lr: 0.0015
  gamma: 0.9
  epsilon: 1.0
  epsilon_decay: 0.99
