# Recency PER at capacity 50 on the tables' seeds, with the settings that the tuning gave PER.
config: [blocking_maze, agents/recency]
seeds: 50
set:
  model.capacity: 50
  model.lr: 0.000625
  model.sampler.alpha: 0.5
  model.sampler.beta: 0.5
  model.sampler.tau: 0.03125
