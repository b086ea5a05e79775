"""Recency-weighted prioritized replay for TorchRL and Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rb_torchrl.agent import OffPolicyModule, SarsaModule
    from rb_torchrl.replay import (
        RecencyPrioritizedSampler,
        RecencyPrioritizedSliceSampler,
        RecencyReplayBuffer,
        RecencyWriter,
    )

__all__ = [
    "OffPolicyModule",
    "RecencyPrioritizedSampler",
    "RecencyPrioritizedSliceSampler",
    "RecencyReplayBuffer",
    "RecencyWriter",
    "SarsaModule",
]


def __getattr__(name: str) -> Any:
    # On demand, so that the sampler does not load Lightning and `--help` does not load torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = "agent" if name.endswith("Module") else "replay"
    return getattr(import_module(f"{__name__}.{package}"), name)
