"""`RecencyWriter`: checks rows before they overwrite anything, and picks their slots."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection, is_tensorclass
from torch import Tensor
from torchrl.data import Storage, TensorStorage

from rb_torchrl.replay import inputs, private
from rb_torchrl.replay.concurrency.interrupts import uninterrupted
from rb_torchrl.replay.eviction import Redundancy
from rb_torchrl.replay.private import eagerly, under_compile
from rb_torchrl.replay.rows import checks, copying, reading
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.replay.samplers.recency import RecencyPrioritizedSampler
from rb_torchrl.replay.saving import files

FILE = "writer.pt"


class RecencyWriter(private.WriterBase):
    """A writer whose writes happen whole or not at all: a bad row is refused before it is stored.

    Args:
        compilable: As in TorchRL's `RoundRobinWriter`.
        evict: Which row a full storage gives up: the oldest ("fifo"), or the one that newer rows
            of its own group have superseded most ("redundant").
        track_generations: As in TorchRL's `RoundRobinWriter`.
    """

    def __init__(
        self, compilable: bool = False, *, evict: str = "fifo", track_generations: bool = False
    ) -> None:
        inputs.choice("evict", evict, ("fifo", "redundant"))
        super().__init__(compilable, track_generations=track_generations)
        self.evict, self._copier = evict, copying.Copier()
        self._run_writes = np.zeros(0, np.int64)  # By partition, where there are several.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(evict={self.evict!r})"

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        if self.evict == "redundant" and (buffer := self._buffer()) is not None:
            self._redundancy(private.sampler_of(buffer))

    def _buffer(self) -> Any:
        for buffer in private.buffers_of(self.storage):
            if private.writer_of(buffer) is self:
                return buffer
        return None

    def _redundancy(self, sampler: Any) -> Redundancy:
        if not isinstance(sampler, RecencyPrioritizedSampler) or self.storage.ndim > 1:
            raise ValueError(
                'evict="redundant" needs a RecencyPrioritizedSampler and a storage with ndim=1, '
                f"got {type(sampler).__name__} and ndim={self.storage.ndim}"
            )
        return sampler.eviction or sampler.track_redundancy()

    def add(self, data: Any) -> int | Tensor:
        return self._write(data, 1, single=True)

    def extend(self, data: Any) -> Any:
        sized = is_tensor_collection(data) or isinstance(data, Tensor | list)
        count = len(data if sized else private.tree_leaves(data)[0])
        if not count:
            raise RuntimeError("Expected at least one element in extend.")
        return self._write(data, count, single=False)

    def _write(self, data: Any, count: int, single: bool) -> int | Tensor:
        if under_compile():
            return eagerly(self._write, data, count, single)
        storage, buffer = self.storage, self._buffer()
        sampler, key = private.sampler_of(buffer), getattr(buffer, "priority_key", None)
        checks.check_priorities(data, key)
        jobs = self._copier.plan(
            storage, data, () if single else (count,), (*checks.BOOKKEEPING, key)
        )
        if jobs is None:
            data = checks.fitted(storage, data, single, key)
        if storage.ndim > 1:
            return self._write_grid(data, sampler, single)
        if isinstance(sampler, BaseSampler):
            with sampler.lock:
                sampler.follow(storage)
                partitions = sampler.store.partitions.deal(sampler.active, count)
                prepared = sampler.prepare(partial(reading.given, data, single, count))
                with uninterrupted():
                    slots = self._slots(sampler, partitions)
                    index = self._store(data, jobs, slots, single, buffer)
                    sampler.commit(storage, slots, prepared)
                if jobs is None:  # The first write has only now made the table, on its device.
                    sampler.follow(storage)
                if jobs is None and sampler.shared:
                    sampler.share_memory_()
        else:
            with uninterrupted():
                index = self._store(data, jobs, self._next_slots(count)[1], single, buffer)
                if buffer is not None:
                    buffer.mark_update(index)
        for other in private.buffers_of(storage):
            if other is not buffer:
                other.mark_update(index)
        return index

    def _write_grid(self, data: Any, sampler: Any, single: bool) -> Any:
        """TorchRL's writer fills a storage of several dimensions, and then calls `mark_update`."""
        # Later rows have the layout of the first, so the sampler takes them if it takes that one.
        if isinstance(sampler, BaseSampler) and not len(self.storage):
            first = _take(data, (0,) * (self.storage.ndim - single))
            sampler.prepare(partial(reading.given, first, True, 1))
        with uninterrupted():
            return super().add(data) if single else super().extend(data)

    def _next_slots(self, count: int) -> tuple[int, np.ndarray]:
        """How many of the next rows find an empty slot, and each one's slot in turn."""
        size, length = self.storage.max_size, private.length(self.storage)
        start = self.advance(count, size, length if length < size else None)
        slots = np.arange(start, start + count)
        return size - length, slots if start + count <= size else slots % size

    def _slots(self, sampler: Any, partitions: np.ndarray) -> np.ndarray:
        """Where rows go: into empty slots while there are any, then by the eviction rule."""
        runs, count, active = sampler.store.partitions, len(partitions), sampler.active
        capacity = self.storage.max_size // runs.count
        if runs.count == 1:
            room, slots = self._next_slots(count)
        else:
            if len(self._run_writes) != runs.count:
                self._run_writes = np.zeros(runs.count, np.int64)
            turns = self._run_writes[partitions] + np.arange(count) // len(active)
            self._run_writes[active] += count // len(active)
            self.advance(count, 1, 0)
            slots = runs.slots(partitions, turns % capacity)
        if self.evict == "redundant":
            # Past one whole turn of the storage, rows replace those of their own batch.
            lap = min(capacity * len(active), count)
            is_full = np.arange(lap) >= room if runs.count == 1 else turns[:lap] >= capacity
            full = is_full.nonzero()[0]
            slots[full] = self._redundancy(sampler).evict(partitions[full])
            slots = slots if lap == count else np.resize(slots[:lap], count)
            if sampler.shared:  # In case this process is killed while it copies.
                sampler.retire(slots[full])
        return slots

    def _store(
        self, data: Any, jobs: list | None, slots: np.ndarray, single: bool, buffer: Any
    ) -> int | Tensor:
        """Put the rows in the storage, and return their index as TorchRL's writers do."""
        storage, index = self.storage, slots.item(0) if single else torch.from_numpy(slots)
        indexed = private.stores_index(buffer) and (jobs is not None or not is_tensorclass(data))
        if jobs is None or not self._copier.scatter(storage, jobs, slots, index, indexed):
            if indexed:  # As TensorDictRoundRobinWriter stores it.
                copying.put(data := data.copy(), "index", torch.as_tensor(index).clone())
            _set(storage, data, slots, index)
        self.count_generation(index, data)
        return index

    def rewind(self) -> None:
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
        files.write(self.state_dict(), Path(path, FILE))

    def loads(self, path: str | Path) -> None:
        if Path(path, "metadata.json").exists() and not Path(path, FILE).exists():
            super().loads(path)  # What TorchRL's own round-robin writers save.
        else:
            self.load_state_dict(files.read(Path(path, FILE)))


def _set(storage: Storage, data: Any, slots: np.ndarray, index: int | Tensor) -> None:
    """Write through the storage's own `set`, which takes every write for an append."""
    length = len(storage)
    if isinstance(index, int):
        storage.set(index, data)
    else:
        # Of repeated slots the last wins, which a parallel write would leave to chance.
        kept = torch.from_numpy(len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1])
        storage.set(
            *((index, data) if len(kept) == len(slots) else (index[kept], _take(data, kept)))
        )
    if isinstance(storage, TensorStorage):
        private.note_write(storage, index, slots.item(-1), max(length, int(slots.max()) + 1))


def _take(data: Any, index: Any) -> Any:
    if isinstance(data, list):
        return [data[row] for row in index.tolist()]
    if is_tensor_collection(data):
        return data[index]
    return private.tree_map(lambda leaf: leaf[index], data)
