"""The half of the sampler that keeps up with a storage's rows, in one process or several."""

import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np
import torch
from torchrl.data import ListStorage, PrioritizedSampler, Storage

from rb_torchrl.replay import inputs, locks
from rb_torchrl.replay.columns import length_of
from rb_torchrl.replay.dense import DenseStore
from rb_torchrl.replay.ledger import Ledger, Reading
from rb_torchrl.replay.store import CPU, WeightStore
from rb_torchrl.replay.tree import TreeStore


def _no_storage() -> None:
    return None


class FollowingSampler(PrioritizedSampler):
    """Its parent is there for TorchRL's isinstance checks; none of the parent's state is."""

    _ledger: Ledger
    _lock: Any
    _rng: torch.Generator | None

    def __init__(
        self,
        max_capacity: int,
        within_buffer: bool,
        device: torch.device | str | None,
        cosine: bool,
    ) -> None:
        self._max_capacity = inputs.capacity(max_capacity)
        self._max_priority_within_buffer = bool(within_buffer)
        self._device = None if device is None else torch.device(device)
        self._cosine, self._shared = cosine, False
        self._detach()
        locks.lock_for_threads(self)

    def _detach(self) -> None:
        """Take the rows to be those of whichever storage is seen next."""
        self._storage: Callable[[], Storage | None] = _no_storage

    def _new_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> WeightStore:
        if device.type == "cpu" and not self._cosine:
            return TreeStore(capacity, rule, self._max_priority_within_buffer)
        return DenseStore(capacity, rule, self._max_priority_within_buffer, device)

    def _check_size(self, storage: Storage) -> int:
        """The slots that the storage needs. One of several dimensions rounds its size up."""
        size, shape = storage.max_size, storage.shape if storage.ndim > 1 else None
        if size - self._max_capacity >= (1 if shape is None else shape[1:].numel()):
            raise ValueError(
                f"the storage holds up to {size} rows, but the sampler's max_capacity is "
                f"{self._max_capacity}; give both the same size"
            )
        return max(size, self._max_capacity)

    def _attach(self, storage: Storage) -> None:
        """Choose the store that suits a storage, on first seeing it."""
        size, old = self._check_size(storage), self._ledger.store
        if self._storage is not _no_storage:  # Another storage: these are other rows.
            self._ledger.clear()
        device = self._device or getattr(storage, "device", None) or CPU
        device = device if isinstance(device, torch.device) and device.type == "cuda" else CPU
        if device.type != old.device.type or size > old.capacity * old.partitions:
            self._replace_store(size // old.partitions, device)
        if self._shared:
            _share_rows(storage)
        self._storage = weakref.ref(storage)
        for buffer in storage._attached_entities:  # set_sampler does not pass the generator on.
            if self._rng is None and getattr(buffer, "_sampler", None) is self:
                self._rng = getattr(buffer, "_rng", None)

    def _replace_store(self, capacity: int, device: torch.device) -> None:
        if self._shared:
            raise RuntimeError(
                "the sampler was shared between processes before it had seen this storage; "
                "write one batch to the buffer before starting them"
            )
        old = self._ledger.store
        self._ledger.move_to(self._new_store(capacity, old.rule, device))

    def _follow(self, storage: Storage, incoming: np.ndarray | None = None) -> int:
        """Take in rows that nobody reported, such as those there first. Returns the length."""
        if self._storage() is not storage:
            self._attach(storage)
        store, length = self._ledger.store, length_of(storage)
        if length == store.filled.item(0) or store.partitions > 1:
            return length
        if length < store.filled[0]:
            self._ledger.clear()
        unknown = np.arange(store.filled[0], length)
        if incoming is None or not np.array_equal(incoming[: len(unknown)], unknown):
            self._ledger.record_stored(storage, unknown)
        return length

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """Treat the rows at `index` as newly written."""
        with self._lock:
            storage = self._storage() if storage is None else storage
            if storage is None:
                raise TypeError("mark_update needs storage=, from which it reads the rows")
            if type(index) is int:
                slots, lowest, highest = np.array([index]), index, index
            else:
                slots = np.array(inputs.slots(index, storage).numpy(force=True))
                lowest, highest = slots.min(initial=0), slots.max(initial=-1)
            if lowest < -1 or highest >= length_of(storage):
                outside = lowest if lowest < -1 else highest
                raise IndexError(f"index {outside} is outside the {len(storage)} filled slots")
            slots = slots[slots >= 0] if lowest < 0 else slots
            self._follow(storage, slots)
            self._ledger.record_stored(storage, slots)

    def _record(self, storage: Storage, slots: np.ndarray, reading: Reading) -> None:
        """`mark_update`, for a writer that has had the rows read already."""
        self._follow(storage, slots)
        self._ledger.record(storage, slots, reading)
        self._ledger.review(storage)

    def add(self, index: Any) -> None:
        """Nothing is left to do: `mark_update` has seen the row."""

    extend = add

    def _empty(self) -> None:
        with self._lock:
            self._ledger.clear()

    def share_memory_(self) -> Self:
        """Make this one sampler for all processes started from now on. Spawning does it itself."""
        with self._lock:
            if not self._shared:
                _share_rows(self._storage())
                self._ledger.share_memory_()
                self._shared = True
                locks.lock_for_processes(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        unsaved = {"_rng": None, "_storage": _no_storage}
        if get_spawning_popen() is not None:
            return vars(self.share_memory_()) | unsaved
        with self._lock:  # A copy made now, since another thread may write while it is pickled.
            copied = {"_ledger": self._ledger.copy(), "_lock": None, "_shared": False}
            return vars(self) | unsaved | copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._shared:
            locks.lock_for_threads(self)


def _share_rows(storage: Storage | None) -> None:
    """A shared sampler over private rows would describe rows that other processes lack."""
    if storage is None:
        return
    if isinstance(storage, ListStorage) or storage._compilable:
        raise RuntimeError(
            f"processes cannot share this {type(storage).__name__}; use a LazyTensorStorage or a "
            "LazyMemmapStorage with compilable=False, or a RayReplayBuffer"
        )
    storage._share_memory_()
