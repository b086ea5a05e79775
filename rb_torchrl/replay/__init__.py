"""The sampler, the writer and the buffer. Nothing here imports Lightning."""

from rb_torchrl.replay.buffer import RecencyReplayBuffer
from rb_torchrl.replay.samplers.recency import RecencyPrioritizedSampler
from rb_torchrl.replay.samplers.slices import RecencyPrioritizedSliceSampler
from rb_torchrl.replay.writer import RecencyWriter

__all__ = [
    "RecencyPrioritizedSampler",
    "RecencyPrioritizedSliceSampler",
    "RecencyReplayBuffer",
    "RecencyWriter",
]
