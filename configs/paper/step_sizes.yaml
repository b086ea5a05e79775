# The paper's Figures 4 and 7. Most of these runs are also the tuning's, whose folder has them.
#
#   rb-torchrl sweep paper/step_sizes --out logs/tuning && rb-torchrl report logs/tuning
#   cp logs/tuning/report/runs.csv configs/paper/step_sizes.csv
seeds: {first: 1000, count: 6}
set: {model.sampler.similarity: exact}
grid:
  model.lr: [0.000078125, 0.00015625, 0.0003125, 0.000625, 0.00125, 0.0025, 0.005, 0.01]
axes:
  task:
    maze-50: {config: blocking_maze, set: {model.capacity: 50}, step_limit: 30_000}
    maze-10k: {config: blocking_maze, set: {model.capacity: 10_000}, step_limit: 36_000}
    maze-50k: {config: blocking_maze, set: {model.capacity: 50_000}, step_limit: 48_000}
    walk-decaying: {config: random_walk, step_limit: 54_000, cost: 2.5}
    walk-constant: {config: random_walk_constant, step_limit: 54_000, cost: 2.5}
  agent:
    online:
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      step_limit: 54_000
      cost: 0.5
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per: {config: agents/per}
    recency: {config: agents/recency}
