"""The calls that Python makes: each handles a whole batch, over stacked partitions."""

import numpy as np

from rb_torchrl.jit import kernel, prefetch, routine
from rb_torchrl.replay.table import Table
from rb_torchrl.replay.tree import drawing, membership
from rb_torchrl.replay.tree.sums import LOOKAHEAD, Tree, prefetch_leaf, refresh_row, settle


@kernel
def _tree_of(stack: tuple[np.ndarray, ...], p: int) -> Tree:
    a, b, c, d, e, f, g, h = stack
    return Tree(a[p], b[p], c[p], d[p], e[p], f[p], g[p], h[p])


@routine
def _stretch_end(slots: np.ndarray, start: int, partitions: int) -> int:
    """Where the stretch of slots that are in the same partition as `slots[start]` ends."""
    if partitions == 1:
        return len(slots)
    stop = start + 1
    while stop < len(slots) and slots[stop] % partitions == slots[start] % partitions:
        stop += 1
    return stop


@kernel
def write(
    stack: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    filled: np.ndarray,
    writes: np.ndarray,
    written: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    fades: np.ndarray,
) -> None:
    partitions, start = len(filled), 0
    rows = slots if partitions == 1 else slots // partitions
    while start < len(slots):
        stop, p = _stretch_end(slots, start, partitions), slots[start] % partitions
        tree, table = (
            _tree_of(stack, p),
            Table(tables[0][p], tables[1][p], tables[2][p], tables[3][p]),
        )
        span = slice(start, stop)
        filled[p] += membership.write(tree, table, rows[span], keys[span], fades[span])
        settle(tree)
        for slot in slots[span]:
            writes[p] += 1
            written[slot] = writes[p]
        start = stop


@kernel
def draw(
    stack: tuple[np.ndarray, ...],
    rule: np.ndarray,
    filled: np.ndarray,
    partitions: np.ndarray,
    uniforms: np.ndarray,
    fade: bool,
    slots: np.ndarray,
    weights: np.ndarray,
) -> None:
    share, tiny = len(uniforms) // len(partitions), np.finfo(weights.dtype).tiny
    floats, ints = np.empty((2, drawing.LANES)), np.empty((4, drawing.LANES), np.int64)
    logs = np.empty(share)
    for number, p in enumerate(partitions):
        tree, start = _tree_of(stack, p), number * share
        rows = slots[start : start + share]
        settle(tree)  # Fades wait for the next update, which mostly walks the same paths.
        drawing.draw(
            tree, rule[p], filled[p], uniforms[start : start + share], rows, logs, floats, ints
        )
        if fade:
            drawing.fade(tree, rows)
        lowest = np.inf
        for value in logs:
            lowest = min(lowest, value)
        for i in range(share):
            weights[start + i] = max(np.exp((lowest - logs[i]) * rule[p].beta), tiny)
            rows[i] = rows[i] * len(filled) + p


@routine
def _set_priorities(tree: Tree, rows: np.ndarray, priorities: np.ndarray) -> None:
    for i in range(len(rows)):
        if i + 2 * LOOKAHEAD < len(rows):
            prefetch(tree.rows, rows[i + 2 * LOOKAHEAD])
            prefetch_leaf(tree, rows[i + LOOKAHEAD])
        if rows[i] >= 0:
            tree.rows[rows[i]].priority = priorities[i]
            tree.head[0].max_priority = max(tree.head[0].max_priority, priorities[i])
            refresh_row(tree, rows[i])
    settle(tree)


@kernel
def update(
    stack: tuple[np.ndarray, ...], filled: np.ndarray, slots: np.ndarray, priorities: np.ndarray
) -> int:
    """Apply every priority and return -1, or apply none and return a bad one's position."""
    partitions, start = len(filled), 0
    rows = slots if partitions == 1 else slots // partitions
    for i, slot in enumerate(slots):
        inside = 0 <= rows[i] < filled[slot - rows[i] * partitions]
        if slot != -1 and not (inside and 0 <= priorities[i] < np.inf):
            return i
    while start < len(slots):
        stop = _stretch_end(slots, start, partitions)
        tree = _tree_of(stack, slots[start] % partitions)
        _set_priorities(tree, rows[start:stop], priorities[start:stop])
        start = stop
    return -1


@kernel
def ranks(stack: tuple[np.ndarray, ...], partition: int, filled: int) -> np.ndarray:
    tree, result = _tree_of(stack, partition), np.empty(filled, np.int32)
    for row in range(filled):
        result[row] = membership.rank(tree, row)
    return result
