# As finals.yaml, for the best four settings of refining_maze.yaml and refining_walk.yaml.
#
#   rb-torchrl sweep paper/refining_maze && rb-torchrl sweep paper/refining_walk
#   rb-torchrl report logs/refining_maze logs/refining_walk --top 4 --out logs/refining
#   cp logs/refining/best.csv configs/paper/refined.csv
#
#   rb-torchrl sweep paper/finals && rb-torchrl sweep paper/refined_finals
#   rb-torchrl report logs/finals logs/refined_finals --out logs/tuned
#   cp logs/tuned/best.csv configs/paper/tuned.csv
tuned: refined.csv
set: {model.sampler.similarity: exact}
axes:
  task:
    maze-50:
      config: blocking_maze
      set: {model.capacity: 50}
      seeds: {first: 5000, count: 100}
      step_limit: 45_000
    walk-decaying:
      config: random_walk
      seeds: {first: 5000, count: 40}
      step_limit: 75_000
      cost: 2.5
  agent:
    online:
      config: agents/online
      set: {model.capacity: 1, model.sampler.alpha: 0, model.sampler.beta: 0, model.sampler.tau: 0}
      cost: 0.5
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per: {config: agents/per}
    recency: {config: agents/recency}
