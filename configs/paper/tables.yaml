# The paper's Tables 1 and 2, for `rb-torchrl reproduce`. tuned.csv holds what tuning.yaml chose;
# where a cell of it is empty, the setting below stands.
tuned: tuned.csv
set:
  model.sampler.min_weight: 0.0
  # With tau = 0 the similarity changes no probability, and agents that share it share a population.
  model.sampler.similarity: exact
axes:
  task:
    maze-50: {config: blocking_maze, seeds: 50, set: {model.capacity: 50}}
    maze-10k: {config: blocking_maze, seeds: 50, set: {model.capacity: 10_000}}
    maze-50k: {config: blocking_maze, seeds: 50, set: {model.capacity: 50_000}, cost: 1.5}
    walk-decaying: {config: random_walk, seeds: 25, cost: 4}
    walk-constant: {config: random_walk_constant, seeds: 25, cost: 5}
  agent:
    online: # it stores nothing, so its three mazes are one
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per:
      config: agents/per
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5}
    recency:
      config: agents/recency
      set: {model.sampler.alpha: 0.5, model.sampler.beta: 0.5, model.sampler.tau: 0.03125}
