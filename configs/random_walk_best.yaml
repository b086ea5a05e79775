# The paper's task, capacity, epsilon schedule, batch size and one update a step, with our best agent.
seed_everything: 0
trainer:
  max_epochs: 300 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.RandomWalk
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.25, beta: 0.5, tau: auto, similarity: exact}
  writer:
    class_path: rb_torchrl.RecencyWriter
    init_args: {evict: redundant} # so that a timeout does not overwrite the rewarded row
  capacity: 1000
  batch_size: 10
  target: q_learning
  hidden: [] # a linear function of the one-hot state
  lr: 0.000625
  gamma: 0.99
  epsilon: 1.0
  epsilon_decay: 0.99
