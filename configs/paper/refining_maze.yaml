# A second, closer search of the maze at capacity 50, where the settings differ by less than
# tuning.yaml's few seeds can tell. Every agent has the same total of runs, around the step sizes
# that served it there. refined_finals.yaml takes up the best.
config: blocking_maze
set: {model.sampler.similarity: exact, model.capacity: 50}
seeds: {first: 4000, total: 1080}
step_limit: 45_000
grid:
  model.lr: [0.00015625, 0.0003125, 0.000625, 0.00125]
axes:
  task:
    maze-50: {}
  agent:
    online:
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      cost: 0.5
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per:
      config: agents/per
      grid:
        <<: &priorities
          model.lr: [0.00015625, 0.0003125, 0.000625]
          model.sampler.alpha: [0.125, 0.5, 1.0]
          model.sampler.beta: [0.125, 1.0]
        model.sampler.min_weight: [0, 0.0125, 0.05]
    recency:
      config: agents/recency
      grid:
        <<: *priorities
        model.sampler.tau: [0.0078125, 0.0625, 0.5]
