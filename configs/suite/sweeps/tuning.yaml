# Four settings for each rival and for a fixed tau. `python -m benchmarks.suite tuning` runs it.
seeds: 4
axes:
  task:
    maze: {config: suite/maze}
    back_and_forth: {config: suite/back_and_forth}
    slippery: {config: suite/slippery}
    cartpole_sudden: {config: suite/cartpole_sudden}
    cartpole_drift: {config: suite/cartpole_drift}
    retention: {config: suite/retention}
  agent:
    per:
      set: {model.sampler.tau: 0}
      grid: {model.sampler.alpha: [0.5, 0.8], model.sampler.beta: [0.1, 0.5]}
    uniform:
      set: {model.sampler: rb_torchrl.rivals.UniformSampler}
      grid: {model.sampler.window: [4000, 8000, 16000, 50000]}
    fifo:
      set: {model.sampler: rb_torchrl.rivals.UniformSampler}
      grid: {model.sampler.window: [50, 200, 600, 2000]}
    cer:
      set: {model.sampler: rb_torchrl.rivals.CombinedSampler}
      grid: {model.sampler.window: [200, 1000, 5000, 50000]}
    geometric:
      set: {model.sampler: rb_torchrl.rivals.GeometricSampler}
      grid: {model.sampler.half_life: [80, 320, 1250, 5000]}
    curious:
      set: {model.sampler: rb_torchrl.rivals.CuriousSampler}
      grid: {model.sampler.bonus: [100, 10000], model.sampler.decay_rate: [0.4, 0.7]}
    fixed:
      grid: {model.sampler.tau: [0.125, 0.03125, 0.0078125, 0.001953125]}
    auto:
      set: {model.sampler.tau: auto}
