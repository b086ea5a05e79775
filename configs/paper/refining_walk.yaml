# As refining_maze.yaml, for the walk with decaying epsilon.
config: random_walk
set: {model.sampler.similarity: exact}
seeds: {first: 4000, total: 540}
step_limit: 75_000
axes:
  task:
    walk-decaying: {}
  agent:
    online:
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      grid:
        model.lr: [0.00125, 0.0025, 0.005, 0.01]
      cost: 0.5
    uniform:
      config: agents/uniform
      grid: &plain
        model.lr: [0.00015625, 0.0003125, 0.000625, 0.0025, 0.005, 0.01]
        model.bias: [true, false]
    cer: {config: agents/cer, grid: *plain}
    per:
      config: agents/per
      grid:
        model.lr: [0.0003125, 0.000625, 0.01]
        model.bias: [true, false]
        model.sampler.alpha: [0.125, 0.5, 1.0]
        model.sampler.beta: [0.125, 0.5, 1.0]
    recency:
      config: agents/recency
      grid:
        model.lr: [0.0003125, 0.000625, 0.00125]
        model.sampler.alpha: [0.125, 0.5, 1.0]
        model.sampler.beta: [0.125, 1.0]
        model.sampler.tau: [0.0078125, 0.0625, 0.5]
