"""Other replay methods to compare with. Each replaces a sampler in any TorchRL buffer."""

from rb_torchrl.replay.samplers.rivals import (
    CombinedSampler,
    CuriousSampler,
    GeometricSampler,
    UniformSampler,
)

__all__ = ["CombinedSampler", "CuriousSampler", "GeometricSampler", "UniformSampler"]
