"""`RecencyWriter`: checks rows before they overwrite anything, and picks their slots."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection, is_tensorclass
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torchrl.data import RoundRobinWriter, Storage, TensorStorage

from rb_torchrl.replay import admission, columns, inputs, rows, saving
from rb_torchrl.replay.ledger import Reading
from rb_torchrl.replay.sampler import RecencyPrioritizedSampler


class RecencyWriter(RoundRobinWriter):
    """A writer that refuses a bad row before a good one is overwritten.

    Args:
        compilable: As in TorchRL's `RoundRobinWriter`.
        evict: Which row a full storage gives up: the oldest ("fifo"), or the one that newer rows
            of its own group have superseded most ("redundant").
        track_generations: As in TorchRL's `RoundRobinWriter`.
    """

    _cursor: int
    _write_count: int

    def __init__(
        self, compilable: bool = False, *, evict: str = "fifo", track_generations: bool = False
    ) -> None:
        inputs.choice("evict", evict, ("fifo", "redundant"))
        super().__init__(compilable, track_generations=track_generations)
        self.evict = evict
        self._run_writes = np.zeros(0, np.int64)  # By partition, where there are several.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(evict={self.evict!r})"

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        if self.evict == "redundant" and (buffer := self._buffer()) is not None:
            self._redundancy(buffer._sampler)

    def _buffer(self) -> Any:
        for buffer in self._storage._attached_entities:
            if getattr(buffer, "_writer", None) is self:
                return buffer
        return None

    def _redundancy(self, sampler: Any) -> Any:
        if not isinstance(sampler, RecencyPrioritizedSampler) or self._storage.ndim > 1:
            raise ValueError(
                'evict="redundant" needs a RecencyPrioritizedSampler and a storage with ndim=1, '
                f"got {type(sampler).__name__} and ndim={self._storage.ndim}"
            )
        if sampler._shared and sampler._ledger.redundancy is None:
            raise RuntimeError('set the evict="redundant" writer before sharing the buffer')
        return sampler._ledger.track_redundancy()

    def add(self, data: Any) -> int | Tensor:
        if self._storage.ndim > 1:
            return super().add(self._admit_grid(data, single=True))
        return int(self._write(data, 1, single=True)[0])

    def extend(self, data: Any) -> Tensor:
        sized = is_tensor_collection(data) or isinstance(data, Tensor | list)
        count = len(data if sized else tree_leaves(data)[0])
        if not count:
            raise RuntimeError("Expected at least one element in extend.")
        if self._storage.ndim > 1:
            return super().extend(self._admit_grid(data, single=False))
        return torch.from_numpy(self._write(data, count, single=False))

    def _admit_grid(self, data: Any, single: bool) -> Any:
        """Check rows for a storage of several dimensions, which TorchRL's writer then fills."""
        storage, buffer = self._storage, self._buffer()
        data, _ = admission.admit(storage, data, single, getattr(buffer, "priority_key", None))
        sampler = getattr(buffer, "_sampler", None)
        # Later rows have the layout of the first, so they can be grouped if that one can.
        if isinstance(sampler, RecencyPrioritizedSampler) and not len(storage):
            with sampler._lock:
                first = _take(data, (0,) * (storage.ndim - single))
                _read(sampler, first, np.zeros(1, np.int64), single=True)
        return data

    def _write(self, data: Any, count: int, single: bool) -> np.ndarray:
        storage, buffer = self._storage, self._buffer()
        sampler = getattr(buffer, "_sampler", None)
        indexed = getattr(buffer, "_is_tensordict", False) and not is_tensorclass(data)
        data, pairs = admission.admit(storage, data, single, getattr(buffer, "priority_key", None))
        if not isinstance(sampler, RecencyPrioritizedSampler):
            slots = self._slots(sampler, np.zeros(count, np.int64))
            self._store(data, pairs, slots, single, indexed)
            self._mark_update_entities(torch.from_numpy(slots))
            return slots
        with sampler._lock:
            sampler._check_size(storage)
            partitions = _deal(sampler._active, count)
            reading = _read(sampler, data, partitions, single)
            slots = self._slots(sampler, partitions)
            self._store(data, pairs, slots, single, indexed)
            if reading is None:
                sampler.mark_update(slots, storage=storage)
            else:
                sampler._record(storage, slots, reading)
        for other in storage._attached_entities:
            if other is not buffer:
                other.mark_update(torch.from_numpy(slots))
        return slots

    def _slots(self, sampler: Any, partitions: np.ndarray) -> np.ndarray:
        """Where rows go: into empty slots while there are any, then by the eviction rule."""
        size, count = self._storage.max_size, len(partitions)
        runs = sampler._ledger.store.partitions if hasattr(sampler, "_ledger") else 1
        capacity = size // runs
        if runs == 1:
            length = columns.length_of(self._storage)
            start = length if length < size else size + self._cursor
            turns = np.arange(start, start + count)
            self._cursor = (start + count) % size
        else:
            if len(self._run_writes) != runs:
                self._run_writes = np.zeros(runs, np.int64)
            turns = self._run_writes[partitions] + np.arange(count) // len(sampler._active)
            self._run_writes[sampler._active] += count // len(sampler._active)
        self._write_count += count
        slots = turns % capacity if runs == 1 else turns % capacity * runs + partitions
        if self.evict == "redundant":
            if runs == 1:
                sampler._follow(self._storage)
            # Past one whole turn of the storage, rows replace those of their own batch.
            lap = capacity * len(sampler._active)
            full = (turns[:lap] >= capacity).nonzero()[0]
            slots[full] = self._redundancy(sampler).evict(partitions[full])
            slots = np.resize(slots[:lap], count)
        return slots

    def _store(
        self,
        data: Any,
        pairs: columns.Pairs | None,
        slots: np.ndarray,
        single: bool,
        indexed: bool,
    ) -> None:
        storage = self._storage
        if len(slots) > storage.max_size // max(len(self._run_writes), 1):
            pairs = None if len(np.unique(slots)) < len(slots) else pairs
        if indexed:  # As TensorDictRoundRobinWriter stores it.
            index = torch.from_numpy(slots.reshape(()) if single else slots)
            column = None if pairs is None else storage._storage._get_str("index", None)
            if pairs is not None and column is not None and column.ndim == 1:
                pairs.append((column, index))
            else:
                data, pairs = data.copy(), None
                columns.put(data, "index", index.clone())
        if pairs is not None:
            columns.scatter(storage, pairs, slots, single)
        else:
            _set(storage, data, slots, single)
        if self._track_generations or self._generation is not None:
            self._bump_generation(int(slots[0]) if single else torch.from_numpy(slots), data)

    def _empty(self, empty_write_count: bool = True) -> None:
        super()._empty(empty_write_count)
        self._run_writes[:] = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._run_writes = self._run_writes.copy()  # Ray delivers arrays read-only.

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_run_writes": self._run_writes.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        run_writes = np.array(state_dict.get("_run_writes", []), np.int64)
        super().load_state_dict(state_dict)
        self._run_writes = run_writes

    def dumps(self, path: str | Path) -> None:
        saving.write_file(self.state_dict(), Path(path, "writer.pt"))

    def loads(self, path: str | Path) -> None:
        if Path(path, "metadata.json").exists() and not Path(path, "writer.pt").exists():
            super().loads(path)  # What TorchRL's own round-robin writers save.
        else:
            self.load_state_dict(saving.read_file(Path(path, "writer.pt")))


def _deal(active: np.ndarray, count: int) -> np.ndarray:
    """Each row's partition."""
    if count % len(active):
        raise ValueError(f"got {count} rows, but the {len(active)} active runs need equal shares")
    return active if count == len(active) else np.tile(active, count // len(active))


def _read(
    sampler: RecencyPrioritizedSampler, data: Any, partitions: np.ndarray, single: bool
) -> Reading | None:
    """Have the rows grouped, which may raise. None if they are of several layouts."""
    ledger = sampler._ledger
    if single or not isinstance(data, list | LazyStackedTensorDict):
        return ledger.read(rows.given(data, single, len(partitions), ledger.select), partitions)
    readings, start = [], 0
    for piece in rows.from_items(list(data), ledger.select):
        readings.append(ledger.read(piece, partitions[start : start + len(piece.index)]))
        start += len(piece.index)
    return readings[0] if len(readings) == 1 else None


def _set(storage: Storage, data: Any, slots: np.ndarray, single: bool) -> None:
    """Write through the storage's own `set`, which takes every write for an append."""
    length = len(storage)
    if single:
        storage.set(int(slots[0]), data)
    else:
        # Of repeated slots the last wins, which a parallel write would leave to chance.
        kept = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
        storage.set(torch.from_numpy(slots[kept]), _take(data, torch.from_numpy(kept)))
    if isinstance(storage, TensorStorage):
        storage._len = max(length, int(slots.max()) + 1)
        storage._set_last_cursor(int(slots[0]) if single else torch.from_numpy(slots))


def _take(data: Any, index: Any) -> Any:
    if isinstance(data, list):
        return [data[row] for row in index.tolist()]
    return data[index] if is_tensor_collection(data) else tree_map(lambda x: x[index], data)
