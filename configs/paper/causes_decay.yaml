# Whether recency itself costs anything in the walk with decaying epsilon: PER's tuned setting and
# Recency PER's, each with and without it. docs/paper.md reads the result.
#
#   rb-torchrl sweep paper/causes_decay && rb-torchrl report logs/causes_decay
config: random_walk
seeds: {first: 6000, count: 40}
step_limit: 150_000
axes:
  setting:
    large steps: {set: {model.lr: 0.01, model.sampler.alpha: 1.0, model.sampler.beta: 1.0}}
    small steps: {set: {model.lr: 0.000625, model.sampler.alpha: 0.125, model.sampler.beta: 0.125}}
  tau:
    none: {set: {model.sampler.tau: 0}}
    1/128: {set: {model.sampler.tau: 0.0078125}}
    1/16: {set: {model.sampler.tau: 0.0625}}
