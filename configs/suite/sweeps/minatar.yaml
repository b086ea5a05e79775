# The default sampler against PER on a larger task, with nothing tuned. Report it with
# `rb-torchrl report logs/minatar --change 1000`.
config: minatar
seeds: {first: 100, count: 4}
axes:
  agent:
    per: {set: {model.sampler.tau: 0, model.sampler.similarity: none}}
    auto: {set: {model.sampler.tau: auto}}
