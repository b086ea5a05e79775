# Each agent's four best settings from tuning.yaml, on new seeds. refined_finals.yaml has the two
# other tasks, and the commands that make tuned.csv from both.
tuned: finalists.csv
set: {model.sampler.similarity: exact}
axes:
  task:
    maze-10k: &large
      config: blocking_maze
      set: {model.capacity: 10_000}
      seeds: {first: 2000, count: 6}
      step_limit: 36_000
    maze-50k: {<<: *large, set: {model.capacity: 50_000}, step_limit: 48_000}
    walk-constant:
      config: random_walk_constant
      seeds: {first: 2000, count: 8}
      step_limit: 54_000
      cost: 2.5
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
