# The paper's agent in the Random Walk, with constant epsilon.
seed_everything: 0
trainer:
  max_epochs: 300 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.RandomWalk
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args:
      alpha: 0.5
      beta: 0.5
      tau: 0.03125
      similarity: exact
  capacity: 1000
  batch_size: 10
  lr: 0.0025
  gamma: 0.99
  epsilon: 0.1
  epsilon_decay: 1.0
