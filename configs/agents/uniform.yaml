# Uniform replay. Goes on top of a task.
model:
  batch_size: 10
  include_newest: false
  sampler:
    init_args:
      alpha: 0.0
      beta: 0.0
      tau: 0.0
      similarity: none
