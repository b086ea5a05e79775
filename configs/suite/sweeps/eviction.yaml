# The retention task with a tenth of its capacity, under each rule of eviction.
seeds: {first: 100, count: 12}
tuned: tuned.csv
set: {model.capacity: 2000, model.writer: rb_torchrl.RecencyWriter}
grid: {model.writer.evict: [fifo, redundant]}
axes:
  task:
    retention: {config: suite/retention}
  agent:
    per: {set: {model.sampler.tau: 0}}
    auto: {set: {model.sampler.tau: auto}}
