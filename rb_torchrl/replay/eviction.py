"""Finds the row that newer rows of its own group have superseded most, in O(log N).

That is the oldest row of the largest group; of equal groups, the one whose oldest row is older.
Each group lists its rows by age, and a binary heap orders the groups.
"""

import numpy as np

from rb_torchrl.jit import kernel, routine
from rb_torchrl.replay.concurrency.shared_arrays import Shareable, zeros
from rb_torchrl.replay.native.hash_table import Table, discard, find_or_add, table_at, tables
from rb_torchrl.replay.native.spans import I4, I8, Span, places, span_of
from rb_torchrl.replay.partitions import join_slot, split_slot
from rb_torchrl.replay.stores.base import WeightStore

# A group's rows form a ring, so its newest is the one before its oldest.
ROW = np.dtype(
    [("serial", "i8"), ("group", "i4"), ("before", "i4"), ("after", "i4"), ("live", "?")]
)
GROUP = np.dtype([("since", "i8"), ("size", "i4"), ("oldest", "i4"), ("position", "i4")])
GROUPS, WRITES = 0, 1


@routine
def _precedes(first: np.record, second: np.record) -> bool:
    return first.size > second.size or (first.size == second.size and first.since < second.since)


@routine
def _sift(groups: Span, heap: Span, count: int, group: int) -> None:
    """Move a group up or down the heap to where it belongs."""
    position = np.int64(groups[group].position)
    while True:
        other = (position - 1) // 2
        if position == 0 or not _precedes(groups[group], groups[heap[other]]):
            other = 2 * position + 1
            if other + 1 < count and _precedes(groups[heap[other + 1]], groups[heap[other]]):
                other += 1
            if other >= count or not _precedes(groups[heap[other]], groups[group]):
                break
        heap[position] = heap[other]
        groups[heap[position]].position = position
        position = other
    heap[position], groups[group].position = group, position


@routine
def _leave(table: Table, rows: Span, groups: Span, heap: Span, tally: Span, at: int) -> None:
    row, index = rows[at], rows[at].group
    row.live = False
    rows[row.before].after, rows[row.after].before = row.after, row.before
    group = groups[index]
    group.size -= 1
    if group.size == 0:
        discard(table, index)
        tally[GROUPS] -= 1
        if group.position == tally[GROUPS]:
            return
        index = heap[tally[GROUPS]]
        groups[index].position = group.position
    elif group.oldest == at:
        group.oldest, group.since = row.after, rows[row.after].serial
    _sift(groups, heap, tally[GROUPS], index)


@routine
def _parts(own: np.ndarray) -> tuple[Span, ...]:
    rows, groups = span_of(own, 4, ROW), span_of(own, 5, GROUP)
    return table_at(own, 0), rows, groups, span_of(own, 6, I4), span_of(own, 7, I8)


@kernel
def _join(state: np.ndarray, slots: np.ndarray, keys: np.ndarray, as_oldest: bool) -> None:
    for slot, key in zip(slots, keys):  # noqa: B905
        at, p = split_slot(slot, len(state))
        table, rows, groups, heap, tally = _parts(state[p])
        if rows[at].live:
            _leave(table, rows, groups, heap, tally, at)
        index, born = find_or_add(table, key)
        row, group = rows[at], groups[index]
        row.live, row.group = True, index
        if not as_oldest:
            row.serial = tally[WRITES]
            tally[WRITES] += 1
        if born:
            group.size, group.oldest, group.position = 0, at, tally[GROUPS]
            tally[GROUPS] += 1
            row.before = at
        newest = rows[group.oldest].before
        row.before, row.after = newest, group.oldest
        rows[newest].after = rows[group.oldest].before = at
        if born or as_oldest:
            group.oldest, group.since = at, row.serial
        group.size += 1
        _sift(groups, heap, tally[GROUPS], index)


@kernel
def _evict(state: np.ndarray, partitions: np.ndarray, slots: np.ndarray) -> None:
    for i, p in enumerate(partitions):
        table, rows, groups, heap, tally = _parts(state[p])
        at = groups[heap[0]].oldest
        _leave(table, rows, groups, heap, tally, at)
        slots[i] = join_slot(at, p, len(state))


class Redundancy(Shareable):
    NAMES = (*Table._fields, "rows", "groups", "heap", "counts")
    derived = ("places",)

    def __init__(self, store: WeightStore) -> None:
        shape = (store.partitions.count, store.capacity)
        vars(self).update(tables(*shape)._asdict())
        self.rows, self.groups, self.heap = (zeros(shape, kind) for kind in (ROW, GROUP, "i4"))
        self.counts = zeros((shape[0], 2), "i8")
        self.bind()
        self.reread(store)

    def bind(self) -> None:
        self.places = places(*(getattr(self, name) for name in self.NAMES))

    def write(self, slots: np.ndarray, keys: np.ndarray) -> None:
        _join(self.places, slots, keys, False)

    def set_keys(self, slots: np.ndarray, keys: np.ndarray) -> None:
        """Move rows to other groups. Each becomes its group's oldest, so go from new to old."""
        _join(self.places, slots, keys, True)

    def evict(self, partitions: np.ndarray) -> np.ndarray:
        """A different slot for each entry of `partitions`. The caller must write them all."""
        _evict(self.places, partitions, slots := np.empty_like(partitions))
        return slots

    def reread(self, store: WeightStore) -> None:
        """Start again from the rows that a store holds."""
        for partition in store.partitions:
            if self.counts[partition, WRITES]:
                for name in self.NAMES:
                    getattr(self, name)[partition] = 0
            if store.filled[partition]:
                order = np.argsort(store.serials(partition), kind="stable")
                keys = store.column("key", partition).numpy(force=True)
                self.write(store.slots(partition)[order], keys[order])
