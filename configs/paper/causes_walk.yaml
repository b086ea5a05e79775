# The constant-epsilon walk with no biases, as in the authors' own code. step_sizes.yaml has the same
# runs with them, and docs/paper.md compares the two.
#
#   rb-torchrl sweep paper/causes_walk && rb-torchrl report logs/causes_walk
config: random_walk_constant
seeds: {first: 1000, count: 6}
step_limit: 54_000
set: {model.sampler.similarity: exact, model.bias: false}
grid:
  model.lr: [0.000078125, 0.00015625, 0.0003125, 0.000625, 0.00125, 0.0025, 0.005, 0.01]
axes:
  agent:
    online: {config: agents/online}
    per: {config: agents/per}
    recency: {config: agents/recency}
