# Chooses the settings of tables.yaml, on other seeds: 24 runs for each agent on each task.
# Every agent tries the paper's eight step sizes. PER and Recency PER, at the settings below, spend
# 16 of their runs on that, and 8 on a random search of the paper's other ranges.
#
#   rb-torchrl sweep paper/tuning && rb-torchrl report logs/tuning
#   cp logs/tuning/report/best.csv configs/paper/tuned.csv
#   cp logs/tuning/report/runs.csv configs/paper/tuning_runs.csv
seeds: {first: 1000, count: 3}
set:
  model.sampler.min_weight: 0.0
  # With tau = 0 the similarity changes no probability, and agents that share it share a population.
  model.sampler.similarity: exact
grid:
  model.lr: [0.000078125, 0.00015625, 0.0003125, 0.000625, 0.00125, 0.0025, 0.005, 0.01]
budget: 4
axes:
  task:
    maze-50: &maze
      config: blocking_maze
      set: {model.capacity: 50}
      random: {model.lr: [0.00015625, 0.0003125, 0.000625, 0.00125]}
      step_limit: 30_000 # a mean of 100 steps per episode
    maze-10k: {<<: *maze, set: {model.capacity: 10_000}, step_limit: 36_000}
    maze-50k: {<<: *maze, set: {model.capacity: 50_000}, step_limit: 45_000}
    walk-decaying: &walk
      config: random_walk
      random: {model.lr: [0.0003125, 0.000625, 0.00125, 0.0025]}
      step_limit: 48_000
      cost: 2
    walk-constant: {<<: *walk, config: random_walk_constant}
  agent:
    online: # it stores nothing, so its three mazes are one
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      step_limit: 48_000
      cost: 0.5
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per:
      config: agents/per
      seeds: {first: 1000, count: 2}
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5}
      random: &priorities
        model.sampler.alpha: [0.125, 0.25, 0.5, 1.0]
        model.sampler.beta: [0.125, 0.25, 0.5, 1.0]
        # Half of the draws have no floor: in a large buffer, any floor outweighs all fresh rows.
        model.sampler.min_weight: [0, 0, 0, 0, 0, 0.00625, 0.0125, 0.025, 0.05, 0.1]
    recency:
      config: agents/recency
      seeds: {first: 1000, count: 2}
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5, model.sampler.tau: 0.03125}
      random:
        <<: *priorities
        model.sampler.tau: [0.0078125, 0.015625, 0.03125, 0.0625, 0.125, 0.25, 0.5, 1.0]
