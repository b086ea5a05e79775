# The second round of the tuning: each agent's four best settings from tuning.yaml, on new seeds.
#
#   rb-torchrl sweep paper/finals && rb-torchrl report logs/finals
#   cp logs/finals/report/best.csv configs/paper/tuned.csv
#   cp logs/finals/report/runs.csv configs/paper/runs/finals.csv
tuned: finalists.csv
set: {model.sampler.similarity: exact}
axes:
  task:
    maze-50:
      config: blocking_maze
      set: {model.capacity: 50}
      seeds: {first: 2000, count: 24}
      step_limit: 30_000
    maze-10k: &large
      config: blocking_maze
      set: {model.capacity: 10_000}
      seeds: {first: 2000, count: 6}
      step_limit: 36_000
    maze-50k: {<<: *large, set: {model.capacity: 50_000}, step_limit: 48_000}
    walk-decaying: &walk
      config: random_walk
      seeds: {first: 2000, count: 12}
      step_limit: 54_000
      cost: 2.5
    walk-constant: {<<: *walk, config: random_walk_constant, seeds: {first: 2000, count: 8}}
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
