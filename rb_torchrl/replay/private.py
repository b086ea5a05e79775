"""Every private name of TorchRL, TensorDict and torch that this package relies on.

They are needed to extend TorchRL's classes, and to skip its cost for each call. When one of those
libraries changes, this is the file to check. A test keeps such names out of the other files.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.sharedctypes import Synchronized, synchronized
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map, tree_map_with_path
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers.utils import _reduce as reduce_priorities

from rb_torchrl.replay.concurrency import locks

__all__ = [
    "reduce_priorities",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_with_path",
]
PLAIN_STORAGES = (TensorStorage, LazyTensorStorage, LazyMemmapStorage)
COUNTERS = ("_sample_call_count_value", "_sampled_item_count_value")
# Keys of the states that TorchRL's own classes save.
STOCK_SAMPLER_KEY = "_sum_tree"

# torch.compile cannot trace the kernels. Methods ask `under_compile()` and then call themselves
# `eagerly`, since a decorator would slow every call that is not compiled.


def under_compile() -> bool:
    """Also in a function that it has chosen to skip, whose callees it would still trace."""
    return is_dynamo_compiling() or bool(get_eval_frame_callback())


@torch.compiler.disable
def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# TensorDict


def entries(data: TensorDict) -> dict[str, Any]:
    """The dict behind a plain TensorDict. Writing to it skips every check."""
    return data._tensordict


def entry(data: Any, key: Any) -> Any:
    """`data.get(key, None)`, quickly for a plain TensorDict and a key that is not nested."""
    if type(data) is TensorDict and type(key) is str:
        return data._tensordict.get(key)
    return data.get(key, None)


def unchecked(values: dict[str, Any], size: Any, like: TensorDict | None = None) -> TensorDict:
    """A TensorDict of values that are known to fit, with the device and names of `like`."""
    device, names = (None, None) if like is None else (like._device, like._td_dim_names)
    return TensorDict._new_unsafe(values, size, device, names, nested=False)


def forget_views(module: torch.nn.Module) -> None:
    """TensorDict parameters cache their detached views, even after their memory is replaced."""
    for part in module.modules():
        if isinstance(part, TensorDictParams):
            part._erase_cache()


# Storages. Their counts are `multiprocessing.Value`s unless they are compilable. `_obj` is the
# number itself, which the buffer's own lock already guards.


def table(storage: Any) -> Any:
    """All of a tensor storage's rows, filled or not; None before the first write."""
    return storage._storage


def length(storage: Any) -> int:
    if type(storage) in PLAIN_STORAGES and not storage._compilable:
        return storage._len_value._obj.value
    return len(storage)


def set_length(storage: TensorStorage, rows: int) -> None:
    storage._len = rows


def filled_table(storage: TensorStorage) -> Any:
    return storage._storage[: storage._len_along_dim0]


def finished_writes(storage: Any) -> int:
    """A count that TorchRL raises as the last step of each write."""
    if storage._compilable:
        return storage._mutation_revision
    return storage._mutation_revision_value._obj.value


def last_written(storage: Any) -> int | None:
    """The position, in the first dimension, at which the latest write ended."""
    if storage._compilable:
        return storage._last_cursor_index
    return None if (last := storage._last_cursor_index_value._obj.value) < 0 else last


def note_write(storage: TensorStorage, index: int | Tensor, last: int, rows: int) -> None:
    """What `storage.set(index, ...)` does besides copying, for a storage that now has `rows`."""
    if storage._compilable:
        storage._len = rows
        storage._set_last_cursor(last)
        storage._bump_mutation_revision()
    else:
        storage._len_value._obj.value, storage._last_cursor_index_value._obj.value = rows, last
        storage._mutation_revision_value._obj.value += 1
    storage._last_cursor = index


def resume_after(storage: Any, writer: Any) -> None:
    """Loading rows looks like a write to the last slot. Put the mark back behind the cursor."""
    if isinstance(storage, TensorStorage) and (cursor := cursor_of(writer)):
        storage._set_last_cursor(cursor - 1)


def bring_rows_to_device(storage: Any) -> None:
    """An unwritten storage of TorchRL's leaves the rows that it loads on the save's device."""
    if type(storage) is not LazyTensorStorage or not hasattr(storage._storage, "device"):
        return
    table, device = storage._storage, storage.device
    kinds = {leaf.device.type for leaf in tree_leaves(table) if isinstance(leaf, Tensor)}
    if device != "auto" and kinds | {device.type} != {"cpu"} and table.device != device:
        storage._storage = table.to(device)


def empty(storage: Any) -> None:
    storage._empty()


def is_compilable(storage: Any) -> bool:
    return storage._compilable


def share_rows(storage: Any) -> None:
    storage._share_memory_()


def has_own_checkpointer(storage: Any) -> bool:
    checkpointer = storage.checkpointer
    stock = type(checkpointer) is storage._default_checkpointer
    return not stock or bool(checkpointer._save_hooks or checkpointer._load_hooks)


# Any of TorchRL's buffers, some of which may still be under construction.


def buffers_of(storage: Any) -> list[Any]:
    return storage._attached_entities


def sampler_of(buffer: Any) -> Any:
    return getattr(buffer, "_sampler", None)


def writer_of(buffer: Any) -> Any:
    return getattr(buffer, "_writer", None)


def generator_of(buffer: Any) -> torch.Generator | None:
    return getattr(buffer, "_rng", None)


def sample_unit_of(buffer: Any) -> Any:
    return buffer._sample_unit


def transforms_of(buffer: Any) -> Any:
    """Its transforms, as a module, or None if it has none."""
    transform = getattr(buffer, "_transform", None)
    return (
        transform if transform is not None and transform._modules["transforms"]._modules else None
    )


def stores_index(buffer: Any) -> bool:
    """Whether its rows have an "index" column."""
    return getattr(buffer, "_is_tensordict", False)


def cursor_of(writer: Any) -> int | None:
    return writer._cursor if isinstance(writer, RoundRobinWriter) else None


def write_count(writer: RoundRobinWriter) -> int:
    return writer._write_count


def survive_deaths(buffer: Any, write_guard: locks.ProcessLock, lock: locks.ProcessLock) -> None:
    """Swap this process's view of a shared buffer's locks for ones that outlive their holders."""
    if not buffer.shared or isinstance(buffer._write_lock, locks.SurvivingLock):
        return
    buffer._write_lock = locks.SurvivingLock(buffer._write_lock, write_guard)
    condition, buffer._readiness_condition = buffer._readiness_condition, locks.PollingCondition()
    # A process that is starting opens the old locks by name, which lasts as long as they do.
    replaced = buffer._write_lock.replaced = [condition]
    # A caller may be about to wait on the old condition, which nobody will notify any more.
    condition.wait = partial(_wait_briefly, condition.wait)
    for owner in (buffer, buffer._storage, buffer._writer):
        for name, value in vars(owner).items():
            if isinstance(value, Synchronized):
                replaced.append(value)
                setattr(owner, name, synchronized(value.get_obj(), lock))  # type: ignore[call-overload]


def _wait_briefly(wait: Callable[[float], bool], _timeout: float | None = None) -> bool:
    return wait(locks.POLL_SECONDS)


class SamplerBase(PrioritizedSampler):
    """TorchRL updates the priorities of its own class alone. None of that class's state is here."""

    _rng: torch.Generator | None = None

    def __init__(self, max_capacity: int) -> None:
        self._max_capacity = max_capacity

    @property
    def generator(self) -> torch.Generator | None:
        return self._rng

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        self._rng = generator

    def _empty(self) -> None:
        self.clear()

    def attributes(self) -> dict[str, Any]:
        """For pickling. The buffer saves the generator, and hands it back."""
        return vars(self) | {"_rng": None}


class SliceSamplerBase(SamplerBase, PrioritizedSliceSampler):
    """For TorchRL's isinstance checks, and what its ensembles ask of a slice sampler."""

    def _sampleable_count(self, storage: Any, batch_size: int) -> int:
        return self.count_starts(storage, batch_size)

    def _end_stream(self, index: Tensor, *, storage: Any) -> None:
        self.reread_episodes(index, storage)


class WriterBase(RoundRobinWriter):
    _cursor: int
    _write_count: int

    @property
    def storage(self) -> Any:
        return self._storage

    def advance(self, rows: int, size: int, start: int | None) -> int:
        """Count a write that begins at `start`, or else at the cursor. Returns where it begins."""
        if self._compilable:
            start = self._cursor if start is None else start
            self._cursor, self._write_count = (start + rows) % size, self._write_count + rows
        else:
            cursor = self._cursor_value._obj
            start = cursor.value if start is None else start
            cursor.value = (start + rows) % size
            self._write_count_value._obj.value += rows
        return start

    def count_generation(self, index: int | Tensor, data: Any) -> None:
        self._bump_generation(index, data)

    def _empty(self, empty_write_count: bool = True) -> None:
        super()._empty(empty_write_count)
        self.rewind()


class BufferBase(TensorDictReplayBuffer):
    """Gives `RecencyReplayBuffer` plain names for what it needs of its parent."""

    _batch_size: int | None
    _sample_call_count_value: Any
    _sampled_item_count_value: Any

    def parts(self) -> tuple[Any, Any, Any, Any]:
        """The storage, sampler, writer and transforms, which are built now if that was put off."""
        if not self._initialized:
            self._init()
        return self._storage, self._sampler, self._writer, self._transform

    def build_storage(self, storage: Any, compilable: bool | None) -> Any:
        return self._maybe_make_storage(storage, compilable=compilable)

    def build_sampler(self, sampler: Any) -> Any:
        return self._maybe_make_sampler(sampler)

    def adopt_storage(self, previous: Any) -> None:
        """What TorchRL's `set_storage` leaves undone."""
        self._storage.attach(self)
        previous._attached_entities.remove(self)
        self._writer.register_storage(self._storage)
        self._writer._empty(empty_write_count=False)

    def locks(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """The lock for threads and the one for processes, to be taken in that order."""
        return self._replay_lock, self._write_lock

    def write_one(self, data: Any) -> Any:
        with self._replay_lock, self._write_lock:
            index = self._writer.add(data)
        with (readiness := self._readiness_condition):  # TorchRL's own call costs twice this.
            readiness.notify_all()
        return index

    def write_many(self, data: Any) -> Any:
        return self._extend(data)

    @property
    def draws_single_rows(self) -> bool:
        return self._sample_unit is None

    def has_transforms(self) -> bool:
        return transforms_of(self) is not None

    def only_gathers(self) -> bool:
        """Whether nothing is done to a batch once its rows have been gathered."""
        special = self._pin_memory or self._sample_unit is not None or self.has_transforms()
        return not (special or self._writer.tracks_generations)

    def draws_at_once(self) -> bool:
        """Whether `sample` has no other thread to wait for."""
        return not (self._prefetch or self._sample_dependency is not None or self._service_shutdown)

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        return self.draw(batch_size)

    def stock_draw(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        return super()._sample(batch_size)

    def count_draw(self, rows: int) -> None:
        if self.shared:
            for name, amount in zip(COUNTERS, (1, rows), strict=True):
                self._increment_counter(name, amount)
        else:
            with self._replay_lock:
                self._sample_call_count_value += 1
                self._sampled_item_count_value += rows

    def counters(self) -> list[int]:
        return [self._counter_value(getattr(self, name)) for name in COUNTERS]

    @contextmanager
    def at_rest(self) -> Iterator[dict[str, Any]]:
        """Holds every lock, and gives the prefetched batches."""
        self.parts()
        with self._capture_prefetch_state() as prefetch, self._write_lock:
            yield prefetch

    def check_prefetched(self, prefetch: dict[str, Any]) -> None:
        self._validate_prefetch_state(prefetch)

    def restore(
        self, batch_size: int | None, counters: list[int], prefetch: dict[str, Any]
    ) -> None:
        self._batch_size = batch_size
        for name, value in zip(COUNTERS, counters, strict=True):
            self._set_counter(name, value)
        self._clear_prefetch_queue_locked()
        self._restore_prefetch_queue_locked(prefetch)

    def wake_waiters(self) -> None:
        self._notify_replay_state_change()

    def _load_prefetch_state(self, path: Path) -> None:
        """In TorchRL's folders the prefetched batches are a pickle, so they are drawn anew."""
