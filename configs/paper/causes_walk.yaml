# The first 100 episodes of the constant-epsilon walk, with and without the biases that the network
# of the authors' own code lacks. docs/results.md reads the result.
#
#   rb-torchrl sweep paper/causes_walk && rb-torchrl report logs/causes_walk
tuned: tuned.csv
seeds: {first: 3000, count: 16}
set: {model.sampler.similarity: exact, trainer.max_epochs: 100}
axes:
  network:
    biases: {}
    no biases: {set: {model.bias: false}, cost: 3}
  task:
    walk-constant: {config: random_walk_constant}
  agent:
    online: {config: agents/online, cost: 0.5}
    per: {config: agents/per}
    recency: {config: agents/recency}
