"""The calls that Python makes: each handles a whole batch, over stacked partitions.

`places` is `spans.places` of a Tree's arrays, then a Table's, then the rule and the tally.
"""

import numpy as np

from rb_torchrl.jit import inlined, kernel, routine
from rb_torchrl.replay.native.hash_table import Table, table_at
from rb_torchrl.replay.native.spans import F8, I4, I8, Span, prefetch, span, span_of
from rb_torchrl.replay.partitions import join_slot, split_slot
from rb_torchrl.replay.stores.base import RULE, TALLY
from rb_torchrl.replay.stores.compiled import count_write, is_bad, priority_at
from rb_torchrl.replay.stores.grouped import drawing, membership
from rb_torchrl.replay.stores.grouped.sums import (
    LOOKAHEAD,
    Tree,
    prefetch_leaf,
    refresh_row,
    settle,
    tree_at,
)

TABLE = len(Tree._fields)
RULES = TABLE + len(Table._fields)
TALLIES = RULES + 1


@inlined
def _stretch(slots: Span, start: int, partitions: int, rows: Span) -> tuple[int, int]:
    """The partition of `slots[start]`, and how many from there on are in it. Fills their `rows`."""
    partition, count = split_slot(slots[start], partitions)[1], 0
    while start + count < len(slots):
        rows[count], own = split_slot(slots[start + count], partitions)
        if own != partition:
            break
        count += 1
    return partition, count


@kernel
def write(
    places: np.ndarray, serials: np.ndarray, slots: np.ndarray, keys: np.ndarray, new: bool
) -> None:
    """Put slots in the groups of `keys`. Only `new` rows count as writes."""
    scratch, start = np.zeros(3 * len(slots), np.int64), 0
    links = span(scratch.ctypes.data + 8 * len(slots), 2 * len(slots), I4)
    vacancies = span(scratch.ctypes.data + 16 * len(slots), 2 * len(slots), I4)
    while start < len(slots):
        all_slots = span(slots.ctypes.data, len(slots), I8)
        p, count = _stretch(all_slots, start, len(places), span(scratch.ctypes.data, 0, I8))
        tree, table = tree_at(places[p]), table_at(places[p], TABLE)
        membership.write(tree, table, scratch[:count], keys[start:], links, vacancies)
        settle(tree)
        tally = span_of(places[p], TALLIES, TALLY)[0]
        for i in range(count * new):
            serials[all_slots[start + i]] = count_write(tally, scratch[i])
        start += count


@kernel
def draw(
    places: np.ndarray,
    partitions: np.ndarray,
    uniforms: int,
    fade: bool,
    slots: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`uniforms` is the address of a float64 for each slot."""
    share, tiny = len(slots) // len(partitions), np.finfo(weights.dtype).tiny
    scratch = np.empty(drawing.SCRATCH + share)
    lanes, logs = drawing.lanes_at(scratch.ctypes.data), scratch[drawing.SCRATCH :]
    for number, p in enumerate(partitions):
        tree, start = tree_at(places[p]), number * share
        rule, tally = span_of(places[p], RULES, RULE)[0], span_of(places[p], TALLIES, TALLY)[0]
        rows, numbers = slots[start : start + share], span(uniforms + 8 * start, share, F8)
        settle(tree)  # The last draw's fades, if no update has carried them up since.
        drawing.draw(tree, rule, tally.filled, numbers, rows, logs, lanes)
        if fade:
            drawing.fade(tree, rows)
            tally.draws += share
        lowest = np.inf
        for value in logs:
            lowest = min(lowest, value)
        for i in range(share):
            weights[start + i] = max(np.exp((lowest - logs[i]) * rule.beta), tiny)
            rows[i] = join_slot(rows[i], p, len(places))


@routine
def _set_priorities(tree: Tree, rows: np.ndarray, priorities: np.ndarray) -> None:
    for i in range(-2 * LOOKAHEAD, len(rows)):
        if i + 2 * LOOKAHEAD < len(rows):
            prefetch(tree.rows, rows[i + 2 * LOOKAHEAD])
        if 0 <= i + LOOKAHEAD < len(rows):
            prefetch_leaf(tree, max(rows[i + LOOKAHEAD], 0))
        if i >= 0 and rows[i] >= 0:
            tree.rows[rows[i]].priority = priorities[i]
            tree.head[0].max_priority = max(tree.head[0].max_priority, priorities[i])
            refresh_row(tree, rows[i])
    settle(tree)


@kernel
def update(places: np.ndarray, count: int, slots_at: int, priorities_at: int, single: bool) -> int:
    """Apply every priority and return -1, or apply none and return a bad one's position.

    The addresses are of int64 slots, and of priorities in `single` or double precision.
    """
    slots, start = span(slots_at, count, I8), 0
    rows, priorities = np.empty(count, np.int64), np.empty(count)
    for i in range(count):
        priorities[i] = priority_at(priorities_at, single, i)
        row, p = split_slot(slots[i], len(places))
        if is_bad(slots[i], row, priorities[i], span(places[p, TALLIES, 0], 1, TALLY)[0]):
            return i
    while start < count:
        p, length = _stretch(slots, start, len(places), span(rows.ctypes.data, 0, I8))
        _set_priorities(tree_at(places[p]), rows[:length], priorities[start:])
        start += length
    return -1


@kernel
def count_draws(places: np.ndarray, rows: np.ndarray) -> None:
    tree = tree_at(places)
    settle(tree)
    drawing.fade(tree, rows)
    span_of(places, TALLIES, TALLY)[0].draws += len(rows)


@kernel
def ranks(places: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = membership.rank(tree_at(places), row)
