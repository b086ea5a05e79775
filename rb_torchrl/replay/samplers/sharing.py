"""How a sampler is copied, is shared between processes, and outlives one that dies."""

import copy
import warnings
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np
from torchrl.data import (
    ListStorage,
    Storage,
)

from rb_torchrl.replay import private
from rb_torchrl.replay.concurrency import locks
from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.samplers.writes import WritePath, width_of
from rb_torchrl.replay.stores.base import COLUMNS


class SharedPath(WritePath):
    """All of a sampler's changing state is in `Shareable` attributes."""

    def parts(self) -> dict[str, Shareable]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Shareable)}

    @whole
    def share_memory_(self) -> Self:
        """Make this one sampler for all processes started from now on. Spawning does it itself."""
        if self.store.partitions.count > 1 or getattr(self, "streams", None):
            raise RuntimeError("a partitioned sampler serves one process; share a plain one")
        with self.lock:
            if not self.shared:
                _check_shareable(self.storage())
                for part in self.parts().values():
                    part.share_memory_()
                self.folder = locks.shared_folder(self)
                self._write_guard = locks.ProcessLock(self.folder / "buffer.lock")
                locks.lock_for_processes(self, self.folder / "sampler.lock")
                self._watch_for_deaths()
            if (storage := self.storage()) is not None:
                self._share_storage(storage)
        return self

    def _share_storage(self, storage: Storage) -> None:
        _check_shareable(storage)
        private.share_rows(storage)
        self._order_work(storage)
        for buffer in self._buffers(storage):
            private.survive_deaths(buffer, self._write_guard, self.lock)

    def _watch_for_deaths(self) -> None:
        own = weakref.proxy(self)
        self.lock.recover = lambda: own.repair()
        self._write_guard.recover = lambda: own.retire_unfinished_rows()

    def repair(self) -> None:
        """Rebuild what follows from the rows' columns, after a process died while changing it."""
        saved = self.store.snapshot(0)
        self.store.restore(0, {name: saved[name] for name in (*COLUMNS, "max_priority")})

    def retire_unfinished_rows(self) -> None:
        """After a process died in the buffer: the rows from the newest on to the cursor."""
        with self.lock:
            filled, writes, _, newest = self.store.tally[0].item()
            for buffer in self._buffers():
                storage, writer = buffer.storage, buffer.writer
                cursor = private.cursor_of(writer)
                if cursor is not None and getattr(writer, "evict", "fifo") == "fifo":
                    width = width_of(storage)
                    count = (cursor * width - newest - bool(writes)) % storage.max_size
                    slots = (newest + bool(writes) + np.arange(count)) % storage.max_size
                    private.set_length(storage, max(filled, int(slots.max(initial=-1)) + 1))
                    self.follow(storage)
                    self.retire(slots)
        warnings.warn(
            "A process died while it was using this replay buffer. Any rows that it had not "
            "finished writing will not be drawn.",
            stacklevel=2,
        )

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            return self.share_memory_().attributes() | {"storage": None, "buffer": None}
        with self.lock:  # A copy made now, since another thread may write while it is pickled.
            alone = dict.fromkeys(("storage", "buffer", "lock", "folder", "_write_guard"))
            return self.attributes() | alone | self.copy_parts()

    def copy_parts(self) -> dict[str, Any]:
        return copy.deepcopy(self.parts())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.detach()
        if self.shared:
            self._watch_for_deaths()
        else:
            locks.lock_for_threads(self)


def _check_shareable(storage: Storage | None) -> None:
    """A shared sampler over private rows would describe rows that other processes lack."""
    if storage is not None and (isinstance(storage, ListStorage) or private.is_compilable(storage)):
        raise RuntimeError(
            f"processes cannot share this {type(storage).__name__}; use a LazyTensorStorage or a "
            "LazyMemmapStorage with compilable=False, or a RayReplayBuffer"
        )
