"""How both modules build a replay buffer, and keep its settings when it is loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from torchrl.data import ReplayBuffer, Storage, TensorDictReplayBuffer, Writer
from torchrl.data.replay_buffers import Sampler

from rb_torchrl.replay import RecencyReplayBuffer
from rb_torchrl.replay.samplers.base import BaseSampler


class BufferFactory(Protocol):
    def __call__(self, *, storage: Storage, sampler: Sampler, writer: Writer) -> ReplayBuffer: ...


def build_sampler(make: Callable[..., Sampler], capacity: int) -> Sampler:
    try:
        return make(capacity)
    except TypeError as error:
        with suppress(TypeError):
            return make()  # TorchRL's RandomSampler takes no capacity.
        raise ValueError(f"sampler cannot be built: {error}") from error


def build_buffer(
    make: BufferFactory | None, storage: Storage, sampler: Sampler, writer: Writer | None
) -> ReplayBuffer:
    """By default this package's buffer, or TorchRL's for a sampler that is not of this package."""
    default = RecencyReplayBuffer if isinstance(sampler, BaseSampler) else TensorDictReplayBuffer
    try:
        return (make or default)(storage=storage, sampler=sampler, writer=writer)
    except TypeError as error:
        raise ValueError(f"buffer cannot be built: {error}") from error


@contextmanager
def keeping_settings(sampler: Sampler) -> Iterator[None]:
    """A saved sampler brings its settings back, but the present config must win."""
    settings = {name: getattr(sampler, name) for name in getattr(sampler, "SETTINGS", ())}
    yield
    for name, value in settings.items():
        if getattr(sampler, name) != value:
            setattr(sampler, name, value)
