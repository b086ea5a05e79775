"""Keeps a weight store in step with the rows of a storage."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rb_torchrl.replay import cosine
from rb_torchrl.replay.auto import Watch, outcomes
from rb_torchrl.replay.dense import DenseStore, Overlap
from rb_torchrl.replay.layout import After, describe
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

    partitions: np.ndarray
    keys: np.ndarray | None  # None if the rows count alone.
    watched_keys: np.ndarray | None  # None if nothing can be learned of a change.
    layout: Any
    alive: Any  # The tensors that the layout points into.


class Ledger(Shareable):
    def __init__(self, store: WeightStore, grouping: Grouping) -> None:
        self.store, self.grouping = store, grouping
        # "cosine" makes no groups, so changes are looked for in those that "auto" would make.
        self.watched = grouping
        if grouping.similarity == "cosine":
            self.watched = Grouping("auto", grouping.in_keys, store.partitions)
        self.watch = Watch(store.partitions, store.capacity)
        self.redundancy: Redundancy | None = None
        self.next_review = np.zeros(store.partitions, np.int64)

    @property
    def auto(self) -> bool:
        return bool(self.store.rule["auto"][0])

    def set_auto(self, auto: bool) -> None:
        if auto and not self.auto:  # The watch has missed rows, and a regrouping shows it them.
            self.watched.outdated |= self.store.filled > 0
        self.store.rule["auto"] = auto

    def partitions_of(self, slots: np.ndarray) -> np.ndarray:
        count = self.store.partitions
        return np.zeros(len(slots), np.int64) if count == 1 else slots % count

    def select(self, data: Any) -> list[Field]:
        compared = self.grouping.select(data)
        return compared + outcomes(data, compared) if self.auto else compared

    def read(self, rows: Rows, partitions: np.ndarray) -> Reading:
        grouping, watched, found = self.grouping, self.watched, rows.fields
        layout, copies = describe(rows, grouping.name) if found else (None, None)
        compared = layout if found and type(found[0].key) is not After else None
        keys = watched_keys = grouping.keys(rows, compared, partitions)
        if not found or type(found[-1].key) is not After:
            watched_keys = None
        elif watched is not grouping and compared:
            layout, copies = describe(rows, watched.name)
            watched_keys = watched.keys(rows, layout, partitions)
        return Reading(partitions, keys, watched_keys, layout, (found, copies))

    def _read_stored(self, storage: Any, slots: np.ndarray) -> Iterator[tuple[np.ndarray, Reading]]:
        start = 0
        for rows in stored(storage, slots, self.select):
            own = slots[start : start + len(rows.index)]
            yield own, self.read(rows, self.partitions_of(own))
            start += len(own)

    def record_stored(self, storage: Any, slots: np.ndarray) -> None:
        """Note that the rows in `slots` are new."""
        for own, reading in self._read_stored(storage, slots):
            self.record(storage, own, reading)
        self.review(storage)

    def _watch(self, reading: Reading) -> tuple[np.ndarray, list[tuple[int, float]]]:
        if reading.watched_keys is None:
            return np.zeros(len(reading.partitions)), []
        return self.watch.see(reading.layout, reading.watched_keys, reading.partitions)

    def record(self, storage: Any, slots: np.ndarray, reading: Reading) -> None:
        store, (fades, sweeps) = self.store, self._watch(reading)
        keys = ALONE + slots if reading.keys is None else reading.keys
        by_key, start = fades if self.watched is self.grouping else np.zeros(len(slots)), 0
        for row, decay in sweeps:
            store.write(slots[start:row], keys[start:row], by_key[start:row])
            store.fade_all(reading.partitions[row], decay)
            start = row
        store.write(slots[start:], keys[start:], by_key[start:])
        if by_key is not fades:
            assert isinstance(store, DenseStore)
            for row in fades.nonzero()[0].tolist():
                store.fade_older(int(slots[row]), fades[row], self.overlap(storage))
        if self.redundancy:
            self.redundancy.write(slots, keys)

    def overlap(self, storage: Any) -> Overlap:
        return partial(cosine.overlap, storage, self.grouping.select)

    def review(self, storage: Any) -> None:
        """Where it is due, judge the cells, and regroup the rows if their keys have changed."""
        store, grouping = self.store, self.watched
        for partition, writes in enumerate(store.writes.tolist()):
            if writes < self.next_review.item(partition) and not grouping.outdated.item(partition):
                continue
            filled = store.filled[partition]
            # At most once for each quarter of the rows, so a regrouping costs O(1) a write.
            self.next_review[partition] = writes + max(filled // 4, min(writes, 64), 1)
            if filled and grouping.coarse[partition].any():
                # Steps of the golden ratio cannot fall in with a period of the data.
                spread = np.arange(REVIEW_SAMPLE) * 0.6180339887498949 % 1 * filled
                rows = np.unique(spread.astype(np.int64))
                slots = rows * store.partitions + partition
                sample = stored(storage, slots, self.grouping.select)
                grouping.review(sample, partition)
            if filled and grouping.outdated[partition]:
                self._regroup(storage, partition)
            grouping.outdated[partition] = False

    def _regroup(self, storage: Any, partition: int) -> None:
        """Give rows their present keys. Each keeps its priority, count and decay."""
        slots = self.store.slots(partition)
        keys, alarms = ALONE + slots, self.watch.totals["alarms"][partition]
        self.watch.forget(partition)
        for own, reading in self._read_stored(storage, slots[self._oldest_first(partition)]):
            if reading.keys is not None:
                keys[own // self.store.partitions] = reading.keys
            self._watch(reading)  # To learn the new groups. These rows' fades have been applied.
        self.watch.totals["alarms"][partition] = alarms
        snapshot = {name: self.store.column(name, partition) for name in COLUMNS}
        snapshot["max_priority"] = torch.as_tensor(self.store.max_priority(partition))
        self.restore(partition, snapshot | {"key": torch.from_numpy(keys)})

    def _oldest_first(self, partition: int) -> np.ndarray:
        return np.argsort(-self.store.ages(partition).numpy(force=True), kind="stable")

    def snapshot(self, partition: int) -> Snapshot:
        return self.store.snapshot(partition) | self.watch.snapshot(partition)

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self.store.restore(partition, snapshot)
        self._rank_by_age(partition)
        if "watch_ways" in snapshot:
            self.watch.restore(partition, snapshot)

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
            "faded": float((decay > 1).double().mean()) if rows else 0.0,
            "tau": float(store.rule["tau"][partition]),
            "changes": float(self.watch.totals["alarms"][partition]),
        }

    def clear(self) -> None:
        """Forget every row. The count of writes goes on, so that old stamps stay old."""
        for partition in range(self.store.partitions):
            self.restore(partition, empty_snapshot())
            self.watch.forget(partition)
        for array in self.learned().values():
            array[...] = 0

    def learned(self) -> dict[str, np.ndarray]:
        """The arrays, beside the store's, that hold what has been learned from the rows."""
        grouping = self.watched
        return {
            "next_review": self.next_review,
            "coarse": grouping.coarse,
            "cuts": grouping.cuts,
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
            order = self._oldest_first(partition)
            keys = self.store.column("key", partition).numpy(force=True)
            self.redundancy.write(self.store.slots(partition)[order], keys[order])
