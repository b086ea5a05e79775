# Why our figures differ from the paper's. The authors' own code has eight columns in its maze, and
# no biases in its network. docs/paper.md reads the result.
#
#   rb-torchrl sweep paper/causes_maze && rb-torchrl report logs/causes_maze --change 150
axes:
  case:
    recency-50:
      config: [blocking_maze, agents/recency]
      set: {model.capacity: 50}
      seeds: {first: 3000, count: 50}
    per-50k: {config: [blocking_maze, agents/per], seeds: {first: 3000, count: 10}, cost: 8}
  change:
    neither: {}
    eight columns: {set: {model.env.columns: 8}}
    no biases: {set: {model.bias: false}}
    both: {set: {model.bias: false, model.env.columns: 8}}
