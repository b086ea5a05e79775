"""The cosine similarity on the CPU, where a drawn row is compared only with rows of its own key.

Rows are read where they are stored, a tile at a time, so there is no second copy of them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.change.continuous.threads import one_thread
from rb_torchrl.replay.native.spans import I8, Span, span
from rb_torchrl.replay.rows import reading
from rb_torchrl.replay.rows.layout import Layout, describe, number_at, row_address
from rb_torchrl.replay.stores.overlapping import Draws

# The rows that are compared at once. Not a power of two, whose strides would clash in the cache.
TILE = 240


@kernel
def _directions(arrays: tuple, rows: np.ndarray, columns: np.ndarray) -> None:
    """A column for each row: every field's unit vector, and after it 1 if it has no direction."""
    layout, first = Layout(*arrays), 0
    addresses = np.empty(len(rows), np.int64)
    for field in range(len(layout.specs)):
        size, kind = layout.specs[field].size, layout.specs[field].kind
        vectors, scales = columns[first : first + size + 1], np.zeros(len(rows))
        for i in range(len(rows)):
            addresses[i] = row_address(layout, field, rows[i])
        for number in range(size):
            for i in range(len(rows)):
                vectors[number, i] = number_at(addresses[i], kind, number)
            for i in range(len(rows)):
                scales[i] += vectors[number, i] * vectors[number, i]
        for i in range(len(rows)):
            scales[i] = 1 / np.sqrt(scales[i]) if scales[i] > 0 else 0.0
            vectors[size, i] = 0.0 if scales[i] else 1.0
        for number in range(size):
            for i in range(len(rows)):
                vectors[number, i] = vectors[number, i] * scales[i] if scales[i] else 0.0
        first += size + 1


@kernel
def _compare(
    arrays: tuple, drawn: np.ndarray, repeats: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> None:
    """Set the sums of some rows, which have the same key as the drawn ones."""
    specs, totals = Layout(*arrays).specs, np.zeros(len(rows))
    tile = np.empty((drawn.shape[1], len(rows)))
    _directions(arrays, rows, tile)
    for start in range(0, len(drawn), TILE):
        some, first = drawn[start : start + TILE], 0
        products = np.empty((0, 0)) if len(specs) else np.ones((len(some), len(rows)))
        for field in range(len(specs)):
            stop = first + specs[field].size + 1
            cosines = np.ascontiguousarray(some[:, first:stop]) @ tile[first:stop]
            for d in range(len(some)):
                for i in range(len(rows)):
                    cosine = min(max(cosines[d, i], 0.0), 1.0)
                    cosines[d, i] = cosine * products[d, i] if field else cosine
            products, first = cosines, stop
        for d in range(len(some)):
            repeat = repeats[start + d]
            for i in range(len(rows)):
                totals[i] += repeat * products[d, i]
    for i in range(len(rows)):
        sums[rows[i]] = totals[i]


@inlined
def _last_up_to(rising: Span, key: int) -> np.uint64:
    """A binary search with no branch on the keys, which a processor could not predict."""
    at, left = 0, len(rising)
    while left > 1:
        half = left >> 1
        at, left = at + half * (rising[at + half] <= key), left - half
    return np.uint64(at)


@kernel
def _sum_by_key(
    arrays: tuple,
    keys: np.ndarray,
    drawn: np.ndarray,
    drawn_keys: np.ndarray,
    repeats: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Deals the rows into a tile for each drawn key, and compares a tile once it is full."""
    groups, starts, count = np.empty(len(drawn), I8), np.empty(len(drawn) + 1, I8), 0
    for d in range(len(drawn)):
        if not d or drawn_keys[d] != drawn_keys[d - 1]:
            groups[count], starts[count] = drawn_keys[d], d
            count += 1
        starts[count] = d + 1
    tiles, sizes, ends = np.empty((count, TILE), I8), np.zeros(count, I8), starts[1:]
    for row in range(len(keys)):
        group = _last_up_to(span(groups.ctypes.data, count, I8), keys[row])
        tiles[group, np.uint64(sizes[group])] = row
        sizes[group] += groups[group] == keys[row]
        if sizes[group] == TILE:
            own, sizes[group] = slice(starts[group], ends[group]), 0
            _compare(arrays, drawn[own], repeats[own], tiles[group], sums)
    for last in range(count):
        if sizes[last]:
            own = slice(starts[last], ends[last])
            _compare(arrays, drawn[own], repeats[own], tiles[last, : sizes[last]], sums)


class Cosine:
    """The `Similarity` of a storage's float fields. Keys stand for the other fields."""

    def __init__(self, storage: Any, select: reading.Select) -> None:
        self.storage, self.select = storage, select

    def _floats(self, data: Any) -> list[reading.Field]:
        return [field for field in self.select(data) if field.values.is_floating_point()]

    def _pieces(self, slots: np.ndarray) -> Iterator[tuple[slice, tuple, int]]:
        """Each piece's positions among `slots`, its layout, and the numbers in a direction."""
        start = 0
        for rows in reading.stored(self.storage, slots, self._floats):
            arrays, _alive = describe(rows, "cosine")
            sizes = Layout(*arrays).specs["size"].tolist()
            yield slice(start, start := start + len(rows.index)), arrays, sum(sizes) + len(sizes)

    def vectors(self, slots: np.ndarray) -> np.ndarray:
        pieces = []
        for own, arrays, width in self._pieces(slots):
            pieces.append(np.empty((width, own.stop - own.start)))
            _directions(arrays, np.arange(own.stop - own.start), pieces[-1])
        return np.concatenate(pieces, 1).T

    def summed(self, draws: Draws, slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
        order, sums = draws.keys.argsort(kind="stable"), np.zeros(len(slots))
        drawn = np.ascontiguousarray(draws.vectors[order]), draws.keys[order], draws.repeats[order]
        with one_thread():
            for own, arrays, width in self._pieces(slots):
                if width != draws.vectors.shape[1]:
                    raise ValueError('similarity="cosine" needs rows that all have one shape')
                _sum_by_key(arrays, keys[own], *drawn, sums[own])
        return sums
