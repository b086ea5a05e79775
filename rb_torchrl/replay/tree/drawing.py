"""Drawing a batch from one partition's trees.

Draws go down together, a level at a time, so that their cache misses overlap.
"""

import numpy as np

from rb_torchrl.jit import inlined, prefetch, routine
from rb_torchrl.replay.store import ALMOST_ONE
from rb_torchrl.replay.tree.sums import (
    Tree,
    decay_of,
    log_priority,
    prefetch_leaf,
    refresh_group,
    top_total,
)
from rb_torchrl.streams import GOLDEN, mix, unit_interval

LANES = 128
# The rows of the scratch arrays.
FRACTION, PREFIX, BUSY, LINK, PENDING, CANDIDATE = 0, 1, 0, 1, 2, 3


@inlined
def _pick(mass: np.ndarray, width: int, fraction: float, prefix: np.ndarray) -> tuple[int, float]:
    """The child in which `fraction` of the total falls, and how far into it. Never an empty one."""
    running = 0.0
    for child in range(width):
        prefix[child] = running
        running += mass[child]
    target = min(fraction, ALMOST_ONE) * running
    chosen, running = 0, 0.0
    for child in range(width - 1):
        running += mass[child]
        chosen += running <= target
    at = np.uint64(chosen)
    return chosen, (target - prefix[at]) / mass[at]


@inlined
def _fork(tree: Tree) -> int:
    """The highest node of the top tree at which there is a choice, or else the only group."""
    position = 0
    while position < tree.head[0].first_leaf:
        live, only = 0, 0
        for child in range(8):
            if tree.top_mass[position, child] > 0:
                live, only = live + 1, child
        if live != 1:
            break
        position = 8 * position + 1 + only
    return position


@routine
def _descend(tree: Tree, rows: np.ndarray, floats: np.ndarray, ints: np.ndarray) -> None:
    """Turn the numbers in `floats[FRACTION]` into rows, drawn by their weights without a floor."""
    fractions, prefix, busy, links = floats[FRACTION], floats[PREFIX], ints[BUSY], ints[LINK]
    first_leaf, level = tree.head[0].first_leaf, _fork(tree)
    for lane in range(len(rows)):
        links[lane] = level
    while level < first_leaf:
        level = 8 * level + 1
        for lane in range(len(rows)):
            node = np.uint64(links[lane])
            child, fractions[lane] = _pick(tree.top_mass[node], 8, fractions[lane], prefix)
            links[lane] = 8 * links[lane] + 1 + child
            if level < first_leaf:
                prefetch(tree.top_mass, links[lane])
            else:
                prefetch(tree.groups, links[lane] - first_leaf)
    count = 0
    for lane in range(len(rows)):
        link = links[lane] = tree.groups[np.uint64(links[lane] - first_leaf)].link
        prefetch(tree.nodes, max(link, 0))
        busy[np.uint64(count)] = lane
        count += link > 0
    while count:
        lanes, count = count, 0
        for entry in range(lanes):
            at = np.uint64(busy[entry])
            below = tree.nodes[np.uint64(links[at])]
            child, fractions[at] = _pick(below.mass, 4, fractions[at], prefix)
            link = links[at] = below.links[np.uint64(child)]
            prefetch(tree.nodes, max(link, 0))
            busy[np.uint64(count)] = at
            count += link > 0
    for lane in range(len(rows)):
        rows[lane] = ~links[lane]
        prefetch(tree.rows, rows[lane])


@inlined
def _row_decay(tree: Tree, row: int) -> float:
    return decay_of(tree, tree.rows[row].group) - tree.rows[row].stamp


@inlined
def _extra_uniform(uniform: float, number: int) -> float:
    return unit_interval(mix(np.uint64(uniform * 2.0**53) + GOLDEN * np.uint64(number + 1)))


@routine
def _descend_with_floor(
    tree: Tree,
    filled: int,
    log_floor: float,
    uniforms: np.ndarray,
    rows: np.ndarray,
    floats: np.ndarray,
    ints: np.ndarray,
) -> None:
    """Propose by weight + floor and accept with max / sum: exact, and at least half pass."""
    log_total = np.log(top_total(tree, 0)) + tree.top[0].scale
    floor_share = 1 / (1 + np.exp(log_total - log_floor - np.log(filled)))
    pending, count, number = ints[PENDING], len(rows), 0
    for lane in range(count):
        pending[lane] = lane
    while count:
        candidates = ints[CANDIDATE, :count]
        for entry in range(count):
            floats[FRACTION, entry] = _extra_uniform(uniforms[pending[entry]], number)
        _descend(tree, candidates, floats, ints)
        count = 0
        for entry in range(len(candidates)):
            lane, row = pending[entry], candidates[entry]
            if _extra_uniform(uniforms[lane], number + 1) < floor_share:
                row = int(min(_extra_uniform(uniforms[lane], number + 2), ALMOST_ONE) * filled)
            gap = abs(log_priority(tree, row) - _row_decay(tree, row) - log_floor)
            rows[lane], pending[count] = row, lane
            count += _extra_uniform(uniforms[lane], number + 3) * (1 + np.exp(-gap)) > 1
        number += 4


@routine
def draw(
    tree: Tree,
    rule: np.record,
    filled: int,
    uniforms: np.ndarray,
    rows: np.ndarray,
    logs: np.ndarray,
    floats: np.ndarray,
    ints: np.ndarray,
) -> None:
    """Fill `rows` with draws, and `logs` with their log Q but for a common term."""
    log_floor, common = np.log(rule.min_weight), 0.0
    for start in range(0, len(rows), LANES):
        stop = min(start + LANES, len(rows))
        if rule.min_weight:
            chunk = uniforms[start:stop]
            _descend_with_floor(tree, filled, log_floor, chunk, rows[start:stop], floats, ints)
        else:
            for i in range(start, stop):
                floats[FRACTION, i - start] = uniforms[i]
            _descend(tree, rows[start:stop], floats, ints)
            if rule.full_importance:
                common = _row_decay(tree, rows[0])
        for i in range(start, stop):
            prefetch(tree.groups, tree.rows[rows[i]].group)
            decay = _row_decay(tree, rows[i]) - common if rule.full_importance else 0.0
            logs[i] = max(log_priority(tree, rows[i]) - decay, log_floor)


@routine
def fade(tree: Tree, rows: np.ndarray) -> None:
    """Count each draw against its group."""
    moves = tree.head[0].tau > 0
    for i in range(len(rows)):
        if i + 16 < len(rows):
            prefetch(tree.rows, rows[i + 16])
            prefetch(tree.groups, tree.rows[rows[i + 8]].group)
            if moves:
                prefetch_leaf(tree, rows[i + 8])
        group = tree.rows[rows[i]].group
        tree.groups[group].count += 1
        if moves:
            refresh_group(tree, group)
