"""The one way in: how a sampler hears of rows, and stays in step with its storage.

RecencyWriter      follow -> prepare(new rows) -> [the rows are stored] -> commit
any other writer   [the rows are stored] -> mark_update: follow -> prepare -> commit
"""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import (
    RoundRobinWriter,
    Storage,
    TensorDictRoundRobinWriter,
    TensorStorage,
)

from rb_torchrl.replay import inputs, private
from rb_torchrl.replay.concurrency import locks
from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.devices import CPU, gpu_of
from rb_torchrl.replay.rows import reading
from rb_torchrl.replay.stores.base import NEVER, WeightStore, empty_snapshot
from rb_torchrl.replay.stores.device import DeviceStore
from rb_torchrl.replay.stores.flat import FlatStore


def _nothing() -> None:
    return None


class WritePath(private.SamplerBase):
    """`lock` guards all of a sampler's changing state."""

    store: WeightStore
    lock: Any
    _finished: int  # The storage's count of finished writes, when it last grew.
    _stock_writes: int | None  # Its writer's count of rows, at the last `mark_update`.

    def __init__(
        self, max_capacity: int, max_within_buffer: bool, device: torch.device | str | None
    ) -> None:
        super().__init__(inputs.count("max_capacity", max_capacity))
        self.max_within_buffer = bool(max_within_buffer)
        self.wanted_device = None if device is None else torch.device(device)
        # Once shared: the folder of the files that processes lock, and the buffer's lock there.
        self.folder: Path | None = None
        self._write_guard: Any = None
        self.detach()
        locks.lock_for_threads(self)

    # What a write means. Subclasses override these two.

    def prepare(self, new: reading.NewRows) -> Any:
        """Read what `commit` will need from new rows. It may refuse them, and changes nothing."""

    def commit(self, storage: Storage, slots: np.ndarray, prepared: Any) -> None:
        """Take in rows that are now stored in `slots`. It cannot refuse them."""
        self.store.write(slots, None)

    # Hearing of rows

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """Treat the rows at `index` as newly written."""
        with self.lock:
            storage = self.storage() if storage is None else storage
            if storage is None:
                raise TypeError("mark_update needs storage=, from which it reads the rows")
            if type(index) is int and 0 <= index < private.length(storage):
                slots = self._one_slot
                slots[0], self._stock_writes = index, None
            elif (known := self._just_written(index, storage)) is not None:
                slots = known
            else:
                slots = np.array(inputs.slots(index, storage).numpy(force=True))
                lowest = slots.min(initial=0)
                if lowest < -1 or slots.max(initial=-1) >= private.length(storage):
                    _mend_length(storage, slots)
                slots = slots[slots >= 0] if lowest < 0 else slots
            self.follow(storage, slots)
            self.commit(storage, slots, self.prepare(partial(reading.stored, storage, slots)))

    def _just_written(self, index: Any, storage: Storage) -> np.ndarray | None:
        """An index's slots with no wait, if TorchRL's own writer has just made it on a GPU."""
        before, self._stock_writes = self._stock_writes, None
        if self.shared or not getattr(index, "is_cuda", False):
            return None
        writer, width = private.writer_of(self.buffer()), width_of(storage)
        if type(writer) not in (RoundRobinWriter, TensorDictRoundRobinWriter):
            return None
        # Any other caller's index comes with no rise in the writer's count.
        self._stock_writes = private.write_count(writer)
        if before is None or (self._stock_writes - before) * width != len(index):
            return None
        end = (private.cursor_of(writer) or 0) * width
        return np.arange(end - len(index), end) % storage.max_size

    def add(self, index: Any) -> None:
        """Nothing is left to do: the row has been taken in."""

    extend = add

    def follow(self, storage: Storage, incoming: np.ndarray | None = None) -> int:
        """Take in rows that nobody reported, such as those there first. Returns the length."""
        if self.storage() is not storage:
            self.attach(storage)
        elif self._awaits_device:
            self._choose_store(storage)
        store, length = self.store, private.length(storage)
        if length == store.filled.item(0) or store.partitions.count > 1:
            return length
        if length < store.filled.item(0):
            self.clear()
        unknown = np.arange(store.filled.item(0), length)
        finished, self._finished = self._finished, private.finished_writes(storage)
        if incoming is None or incoming[: len(unknown)].tobytes() != unknown.tobytes():
            self.commit(storage, unknown, self.prepare(partial(reading.stored, storage, unknown)))
            # TorchRL raises a storage's length first. If no write has finished since, beside the
            # incoming one, then these rows are from one that was cut short.
            cut_short = self._finished - finished == (incoming is not None)
            if cut_short and isinstance(storage, TensorStorage) and self._writer_reached(storage):
                self.retire(unknown)
        return length

    def _writer_reached(self, storage: Storage) -> bool:
        """Whether the last rows came from the buffer's writer, and not straight to the storage."""
        cursors = [private.cursor_of(private.writer_of(buffer)) for buffer in self._buffers()]
        length = private.length(storage)
        return length == storage.max_size or length in [
            c and c * width_of(storage) for c in cursors
        ]

    def retire(self, slots: np.ndarray) -> None:
        """Never draw these rows, which may be half written, until they are written again."""
        self.store.set_decay(slots, np.full(len(slots), NEVER))

    @whole
    def clear(self) -> None:
        """Forget every row. The count of writes goes on, so that old serials stay old."""
        with self.lock:
            for partition in self.store.partitions:
                self.store.restore(partition, empty_snapshot())

    # The storage

    def detach(self) -> None:
        """Take the rows to be those of whichever storage is seen next."""
        self.storage: Callable[[], Storage | None] = _nothing
        self.buffer: Callable[[], Any] = _nothing
        self._finished, self._one_slot = -2, np.zeros(1, np.int64)
        # Whether the storage has yet to take its device from its first rows.
        self._awaits_device = False
        self._stock_writes = None

    def check_size(self, storage: Storage) -> int:
        """The slots that the storage needs. One of several dimensions rounds its size up."""
        size, shape = storage.max_size, storage.shape if storage.ndim > 1 else None
        if size - self.max_size >= (1 if shape is None else shape[1:].numel()):
            raise ValueError(
                f"the storage holds up to {size} rows, but the sampler's max_capacity is "
                f"{self.max_size}; give both the same size"
            )
        return max(size, self.max_size)

    @whole
    def attach(self, storage: Storage) -> None:
        """On first seeing a storage."""
        self.check_size(storage)
        private.bring_rows_to_device(storage)
        if self.storage is not _nothing:  # Another storage: these are other rows.
            if any(buffer.storage is self.storage() for buffer in self._buffers()):
                warnings.warn(
                    "This sampler was given a second storage, and forgets the priorities and "
                    "decays of the first. Give each buffer a sampler of its own.",
                    stacklevel=2,
                )
            self.clear()
            self.detach()
        self._choose_store(storage)
        if self.shared:
            self._share_storage(storage)
        self.storage = weakref.ref(storage)
        for buffer in self._buffers():
            self.buffer = weakref.ref(buffer)
            if self.generator is None:  # set_sampler does not pass it on.
                self.generator = private.generator_of(buffer)

    @whole
    def _choose_store(self, storage: Storage) -> None:
        """Make the store suit the storage's size and device."""
        size, store, rows_on = self.check_size(storage), self.store, getattr(storage, "device", CPU)
        self._awaits_device = rows_on == "auto"
        device = gpu_of(self.wanted_device or rows_on) or CPU
        if device != store.device or size > len(store.serial):
            self.replace_store(size // store.partitions.count, store.rule, device)
        self._order_work(storage)

    def _order_work(self, storage: Storage) -> None:
        """A GPU works behind the host, so a lock must order its work, and not just the launches."""
        if gpu := gpu_of(self.store.device) or gpu_of(getattr(storage, "device", None)):
            if self.shared:
                self.lock.gpu = self._write_guard.gpu = gpu
            else:
                self.lock = locks.StreamLock(self.lock, gpu)

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        with self.lock:
            return self.follow(storage) > 0

    def _buffers(self, storage: Storage | None = None) -> list[Any]:
        storage = self.storage() if storage is None else storage
        attached = [] if storage is None else private.buffers_of(storage)
        return [buffer for buffer in attached if private.sampler_of(buffer) is self]

    def new_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> WeightStore:
        if device.type == "cpu":
            return FlatStore(capacity, rule, self.max_within_buffer)
        return DeviceStore(capacity, rule, self.max_within_buffer, device)

    def replace_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> None:
        """Carry the rows over to a store of another size, kind or device."""
        if self.shared:
            raise RuntimeError(
                "the sampler was shared between processes before it had seen this storage; "
                "write one batch to the buffer before starting them"
            )
        if self.store.captured:
            raise RuntimeError(
                "a CUDA graph holds this sampler's memory, which another storage or device would "
                "replace. Build a new sampler, and capture it"
            )
        old, new = self.store, self.new_store(capacity, rule, device)
        for name in ("writes", "draws"):
            new.tally[name] = old.tally[name]
        for partition in old.partitions:
            new.restore(partition, old.snapshot(partition))
        if len(barred := np.flatnonzero(old.barred[0, : old.filled[0]])):
            new.bar(barred, np.ones(len(barred), bool))
        self.store = new

    @property
    def shared(self) -> bool:
        return self.folder is not None

    def _share_storage(self, storage: Storage) -> None:
        """Let the processes that share this sampler share its storage too."""
        raise NotImplementedError


def width_of(storage: Storage) -> int:
    """The slots for each step of time: more than one if the storage has several dimensions."""
    return storage.shape[1:].numel() if storage.ndim > 1 else 1


def _mend_length(storage: Storage, slots: np.ndarray) -> None:
    """Refuse slots outside the storage, unless its writer has just filled them.

    TorchRL's writers move their cursor before the storage grows. An interrupt between the two
    leaves the length behind for good.
    """
    width = width_of(storage)
    just_written = private.last_written(storage) == slots[-1] // width
    if slots.min() < -1 or not (just_written and isinstance(storage, TensorStorage)):
        outside = slots.min() if slots.min() < -1 else slots.max()
        raise IndexError(f"index {outside} is outside the {len(storage)} filled slots")
    private.set_length(storage, min(int(slots.max()) + 1, storage.max_size))
