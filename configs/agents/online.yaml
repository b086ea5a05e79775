# No replay: each update uses the newest transition alone. Goes on top of a task.
model:
  batch_size: 1
  include_newest: true
