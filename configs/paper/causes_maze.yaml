# Why our figures differ from the paper's. The authors' own code has no biases in its network, and
# eight columns in its maze. docs/results.md reads the result.
#
#   rb-torchrl sweep paper/causes_maze && rb-torchrl report logs/causes_maze --change 150
tuned: tuned.csv
seeds: {first: 3000, count: 20}
set: {model.sampler.similarity: exact}
axes:
  change:
    eight columns: {set: {model.env.columns: 8}}
    no biases: {set: {model.bias: false}}
    both: {set: {model.bias: false, model.env.columns: 8}}
  task:
    maze-50: {config: blocking_maze, set: {model.capacity: 50}}
    maze-50k: {config: blocking_maze, cost: 3}
  agent:
    per: {config: agents/per}
    recency: {config: agents/recency}
