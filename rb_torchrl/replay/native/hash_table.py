"""A hash table that gives each live 64-bit key a small id, and reuses the ids of dead ones."""

from typing import Any, NamedTuple

import numpy as np

from rb_torchrl.jit import inlined
from rb_torchrl.replay.concurrency.shared_arrays import zeros
from rb_torchrl.replay.native.spans import I4, span_of
from rb_torchrl.streams import GOLDEN

ENTRY = np.dtype([("key", "i8"), ("next", "i4")])
IDS = np.dtype([("issued", "i8"), ("free", "i8")])


class Table(NamedTuple):
    """Spans in kernels, stacked arrays outside. Chains hold id + 1, so zeros are an empty table."""

    buckets: Any
    entries: Any  # by id
    free_ids: Any  # a stack
    ids: Any  # one record: how many ids have been issued, and how many of them are free


def tables(partitions: int, capacity: int) -> Table:
    """An empty table for each partition, stacked."""
    shape = (partitions, capacity)
    return Table(
        zeros(shape, "i4"), zeros(shape, ENTRY), zeros(shape, "i4"), zeros((partitions, 1), IDS)
    )


@inlined
def table_at(places: np.ndarray, first: int) -> Table:
    buckets, entries = span_of(places, first, I4), span_of(places, first + 1, ENTRY)
    return Table(buckets, entries, span_of(places, first + 2, I4), span_of(places, first + 3, IDS))


@inlined
def bucket_of(table: Table, key: int) -> int:
    bits = np.uint64(key)
    high = ((bits ^ (bits >> np.uint64(32))) * GOLDEN) >> np.uint64(32)
    return int(np.int64((high * np.uint64(len(table.buckets))) >> np.uint64(32)))


@inlined
def find(table: Table, key: int) -> int:
    """The key's id, or -1."""
    found = table.buckets[bucket_of(table, key)] - 1
    while found >= 0 and table.entries[found].key != key:
        found = table.entries[found].next - 1
    return found


@inlined
def find_or_add(table: Table, key: int) -> tuple[int, bool]:
    """The key's id, and whether it is new."""
    found, bucket = find(table, key), bucket_of(table, key)
    if found >= 0:
        return found, False
    ids = table.ids[0]
    if ids.free:
        ids.free -= 1
        found = table.free_ids[ids.free]
    else:
        found = ids.issued
        ids.issued += 1
    table.entries[found].key = key
    table.entries[found].next = table.buckets[bucket]
    table.buckets[bucket] = found + 1
    return found, True


@inlined
def discard(table: Table, dead: int) -> None:
    """Forget the key whose id is `dead`."""
    entry = table.entries[dead]
    bucket = bucket_of(table, entry.key)
    before = table.buckets[bucket] - 1
    if before == dead:
        table.buckets[bucket] = entry.next
    else:
        while table.entries[before].next - 1 != dead:
            before = table.entries[before].next - 1
        table.entries[before].next = entry.next
    table.free_ids[table.ids[0].free] = dead
    table.ids[0].free += 1
