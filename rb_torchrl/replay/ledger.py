"""Keeps a weight store in step with the rows of a storage."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rb_torchrl.replay.redundancy import Redundancy
from rb_torchrl.replay.rows import Field, Rows, stored
from rb_torchrl.replay.sharing import Shareable
from rb_torchrl.replay.similarity import Grouping
from rb_torchrl.replay.store import COLUMNS, Snapshot, WeightStore, empty_snapshot

# The rows that cells are fitted to and judged on.
REVIEW_SAMPLE = 1024
# Keys of rows that count alone start here, far from the ids that users are likely to return.
ALONE = -(2**62)


class Reading(NamedTuple):
    """What has been read from rows, before anything has changed for them."""

    keys: np.ndarray | None


class Ledger(Shareable):
    def __init__(self, store: WeightStore, grouping: Grouping) -> None:
        self.store, self.grouping = store, grouping
        self.redundancy: Redundancy | None = None
        self.next_review = np.zeros(store.partitions, np.int64)

    def partitions_of(self, slots: np.ndarray) -> np.ndarray:
        count = self.store.partitions
        return np.zeros(len(slots), np.int64) if count == 1 else slots % count

    def select(self, data: Any) -> list[Field]:
        return self.grouping.select(data)

    def read(self, rows: Rows, partitions: np.ndarray) -> Reading:
        return Reading(self.grouping.keys(rows, partitions))

    def _read_stored(self, storage: Any, slots: np.ndarray) -> list[tuple[np.ndarray, Reading]]:
        readings, start = [], 0
        for rows in stored(storage, slots, self.select):
            own = slots[start : start + len(rows.index)]
            readings.append((own, self.read(rows, self.partitions_of(own))))
            start += len(own)
        return readings

    def record_stored(self, storage: Any, slots: np.ndarray) -> None:
        """Note that the rows in `slots` are new."""
        for own, reading in self._read_stored(storage, slots):
            self.record(own, reading)
        self.review(storage)

    def record(self, slots: np.ndarray, reading: Reading) -> None:
        keys = ALONE + slots if reading.keys is None else reading.keys
        self.store.write(slots, keys, np.zeros(len(slots)))
        if self.redundancy:
            self.redundancy.write(slots, keys)

    def review(self, storage: Any) -> None:
        """Where it is due, judge the cells, and regroup the rows if their keys have changed."""
        store, grouping = self.store, self.grouping
        for partition in ((store.writes >= self.next_review) | grouping.outdated).nonzero()[0]:
            filled, writes = store.filled[partition], store.writes[partition]
            # At most once for each quarter of the rows, so a regrouping costs O(1) a write.
            self.next_review[partition] = writes + max(filled // 4, min(writes, 64), 1)
            if filled and grouping.has_cells(partition):
                # Steps of the golden ratio cannot fall in with a period of the data.
                spread = np.arange(REVIEW_SAMPLE) * 0.6180339887498949 % 1 * filled
                rows = np.unique(spread.astype(np.int64))
                sample = stored(storage, rows * store.partitions + partition, grouping.select)
                grouping.review(sample, partition)
            if filled and grouping.outdated[partition]:
                self._regroup(storage, partition)
            grouping.outdated[partition] = False

    def _regroup(self, storage: Any, partition: int) -> None:
        """Give rows their present keys. Each keeps its priority, count and decay."""
        readings = self._read_stored(storage, self.store.slots(partition))
        keys = [ALONE + own if found.keys is None else found.keys for own, found in readings]
        snapshot = {name: self.store.column(name, partition) for name in COLUMNS}
        snapshot["max_priority"] = torch.as_tensor(self.store.max_priority(partition))
        self.restore(partition, snapshot | {"key": torch.from_numpy(np.concatenate(keys))})

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self.store.restore(partition, snapshot)
        self._rank_by_age(partition)

    def move_to(self, store: WeightStore) -> None:
        """Carry the rows over to another store."""
        old, self.store = self.store, store
        store.writes[:] = old.writes
        if self.redundancy:
            self.redundancy = Redundancy(store.partitions, store.capacity)
        for partition in range(store.partitions):
            self.restore(partition, old.snapshot(partition))

    def copy(self) -> Self:
        """A copy that shares nothing but the user's own similarity function."""
        return copy.deepcopy(self, {id(self.grouping.similarity): self.grouping.similarity})

    def stats(self, partition: int) -> dict[str, float]:
        store = self.store
        chances, decay = store.probabilities(partition), store.column("decay", partition)
        rows = len(chances)
        keys = np.sort(store.column("key", partition).numpy(force=True))
        return {
            "rows": float(rows),
            "groups": float(np.count_nonzero(np.diff(keys)) + (rows > 0)),
            "effective_sample_size": 1 / float(chances @ chances) if rows else 0.0,
            "sample_age": float(chances @ store.ages(partition).double()),
            "decay": float(decay.mean()) if rows else 0.0,
            "tau": float(store.rule["tau"][partition] + store.rule["pace"][partition]),
        }

    def clear(self) -> None:
        """Forget every row. The count of writes goes on, so that old stamps stay old."""
        for partition in range(self.store.partitions):
            self.restore(partition, empty_snapshot())
        for array in self.learned().values():
            array[...] = 0

    def learned(self) -> dict[str, np.ndarray]:
        """The arrays, beside the store's, that hold what has been learned from the rows."""
        grouping = self.grouping
        return {
            "next_review": self.next_review,
            "coarse": grouping.coarse,
            "state_cuts": grouping.state_cuts.view(np.float64),
            "action_cuts": grouping.action_cuts.view(np.float64),
        }

    def track_redundancy(self) -> Redundancy:
        if self.redundancy is None:
            self.redundancy = Redundancy(self.store.partitions, self.store.capacity)
            for partition in range(self.store.partitions):
                self._rank_by_age(partition)
        return self.redundancy

    def _rank_by_age(self, partition: int) -> None:
        if self.redundancy:
            self.redundancy.clear(partition)
            order = np.argsort(-self.store.ages(partition).numpy(force=True))
            keys = self.store.column("key", partition).numpy(force=True)
            self.redundancy.write(self.store.slots(partition)[order], keys[order])
