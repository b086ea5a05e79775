# `rb-torchrl reproduce --quick`: four runs each of the maze at capacity 50,000, and of the first
# episodes of the walk. The walk's figures therefore do not compare with the paper's.
tuned: tuned.csv
seeds: 4
set:
  model.sampler.similarity: exact
axes:
  task:
    maze-50k: {config: blocking_maze}
    walk-constant: {config: random_walk_constant, set: {trainer.max_epochs: 10}, cost: 10}
  agent:
    online: {config: agents/online}
    uniform: {config: agents/uniform}
    cer: {config: agents/cer}
    per: {config: agents/per}
    recency: {config: agents/recency}
