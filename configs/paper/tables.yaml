# The paper's Tables 1 and 2, for `rb-torchrl reproduce`. tuned.csv holds what the tuning chose;
# where a cell of it is empty, the agent's own config stands.
tuned: tuned.csv
set:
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
    online: # it stores nothing, so its three mazes share their runs
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per: {config: agents/per}
    recency: {config: agents/recency}
