# The suite's tasks without their changes. Two of the mazes are then one task, as are the CartPoles.
seeds: {first: 100, count: 12}
tuned: tuned.csv
axes:
  task:
    maze: {config: suite/maze, set: {model.env.changes: []}}
    slippery: {config: suite/slippery, set: {model.env.changes: []}}
    cartpole_sudden: {config: suite/cartpole_sudden, set: {model.env.wrappers: []}}
    retention: {config: suite/retention, set: {model.env.change: false}}
  agent:
    per: {set: {model.sampler.tau: 0}}
    auto: {set: {model.sampler.tau: auto}}
