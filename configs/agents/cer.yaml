# Combined experience replay: the newest transition and nine uniform draws. Goes on top of a task.
model:
  batch_size: 10
  include_newest: true
  sampler:
    init_args:
      alpha: 0.0
      beta: 0.0
      tau: 0.0
      similarity: none
