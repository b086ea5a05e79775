# The first round of the tuning; docs/paper.md lists the others. On each task, every agent has the
# same total of runs. All try the paper's eight step sizes. PER and Recency PER also try random
# points of its other ranges, and so have fewer seeds for each setting.
#
#   rb-torchrl sweep paper/tuning && rb-torchrl report logs/tuning --top 4
#   cp logs/tuning/report/best.csv configs/paper/finalists.csv
set:
  # With tau = 0 the similarity changes no probability, and agents that share it share a population.
  model.sampler.similarity: exact
grid:
  model.lr: [0.000078125, 0.00015625, 0.0003125, 0.000625, 0.00125, 0.0025, 0.005, 0.01]
axes:
  task:
    maze-50:
      config: blocking_maze
      set: {model.capacity: 50}
      seeds: {first: 1000, total: 96}
      budget: 24
      random: {model.lr: [0.0003125, 0.000625]}
      step_limit: 30_000 # a mean of 100 steps per episode
    maze-10k: &large
      config: blocking_maze
      set: {model.capacity: 10_000}
      seeds: {first: 1000, total: 48}
      budget: 8
      random: {model.lr: [0.00015625, 0.0003125, 0.000625, 0.00125]}
      step_limit: 36_000
    maze-50k: {<<: *large, set: {model.capacity: 50_000}, step_limit: 48_000}
    walk-decaying:
      <<: &walk
        budget: 16
        random: {model.lr: [0.0003125, 0.000625, 0.00125, 0.0025]}
        step_limit: 54_000
        cost: 2.5
      config: random_walk
      seeds: {first: 1000, total: 128}
      # The paper does not say whether its layers have biases, and this task is the most fragile.
      set: {model.bias: true}
      grid: {model.bias: [true, false]}
    walk-constant: {<<: *walk, config: random_walk_constant, seeds: {first: 1000, total: 48}}
  agent:
    online: # it stores nothing, so its three mazes share their runs
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      step_limit: 54_000
      cost: 0.5
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per:
      config: agents/per
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5}
      random: &priorities
        model.sampler.alpha: [0.125, 0.25, 0.5, 1.0]
        model.sampler.beta: [0.125, 0.25, 0.5, 1.0]
        # Half of the draws have no floor: in a large buffer, any floor outweighs all fresh rows.
        model.sampler.min_weight: [0, 0, 0, 0, 0, 0.00625, 0.0125, 0.025, 0.05, 0.1]
    recency:
      config: agents/recency
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5, model.sampler.tau: 0.03125}
      random:
        <<: *priorities
        model.sampler.tau: [0.0078125, 0.015625, 0.03125, 0.0625, 0.125, 0.25, 0.5, 1.0]
