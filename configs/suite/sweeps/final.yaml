# Each rival at its best single setting, every fixed tau and the default, on unseen seeds.
seeds: {first: 100, count: 12}
tuned: tuned.csv
axes:
  task:
    maze: {config: suite/maze}
    back_and_forth: {config: suite/back_and_forth}
    slippery: {config: suite/slippery}
    cartpole_sudden: {config: suite/cartpole_sudden}
    cartpole_drift: {config: suite/cartpole_drift}
    retention: {config: suite/retention}
  agent:
    per: {set: {model.sampler.tau: 0}}
    uniform: {set: {model.sampler: rb_torchrl.rivals.UniformSampler}}
    fifo: {set: {model.sampler: rb_torchrl.rivals.UniformSampler}}
    cer: {set: {model.sampler: rb_torchrl.rivals.CombinedSampler}}
    geometric: {set: {model.sampler: rb_torchrl.rivals.GeometricSampler}}
    curious: {set: {model.sampler: rb_torchrl.rivals.CuriousSampler}}
    fixed: {grid: {model.sampler.tau: [0.125, 0.03125, 0.0078125, 0.001953125]}}
    auto: {set: {model.sampler.tau: auto}}
