"""Drawing a batch from one partition's trees.

Draws go down together, a level at a time, so that their cache misses overlap.
"""

from typing import NamedTuple

import numpy as np

from rb_torchrl.jit import inlined, routine
from rb_torchrl.replay.native.spans import F8, I8, Span, prefetch, span
from rb_torchrl.replay.stores.base import ALMOST_ONE
from rb_torchrl.replay.stores.grouped.sums import (
    Tree,
    decay_of,
    is_barred,
    log_priority,
    prefetch_leaf,
    refresh_group,
    top_total,
)
from rb_torchrl.streams import GOLDEN, mix, unit_interval

LANES = 128
SCRATCH = 6 * LANES


class Lanes(NamedTuple):
    """Room for the draws that are on their way down."""

    fractions: Span  # How far into its node's total each one is.
    prefix: Span
    busy: Span  # The lanes that have yet to reach a row.
    links: Span
    pending: Span  # The draws that have yet to be accepted.
    rows: Span


@inlined
def lanes_at(address: int) -> Lanes:
    """Lanes in SCRATCH eight-byte numbers at an address."""
    step = 8 * LANES
    return Lanes(
        span(address, LANES, F8),
        span(address + step, LANES, F8),
        span(address + 2 * step, LANES, I8),
        span(address + 3 * step, LANES, I8),
        span(address + 4 * step, LANES, I8),
        span(address + 5 * step, LANES, I8),
    )


@inlined
def _pick(mass: np.ndarray, width: int, fraction: float, prefix: Span) -> tuple[int, float]:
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
    return chosen, (target - prefix[chosen]) / mass[chosen & 7]


@inlined
def _fork(tree: Tree) -> int:
    """The highest node of the top tree at which there is a choice, or else the only group."""
    position = 0
    while position < tree.head[0].first_leaf:
        live, only = 0, 0
        for child in range(8):
            if tree.top_mass[position].mass[child] > 0:
                live, only = live + 1, child
        if live != 1:
            break
        position = 8 * position + 1 + only
    return position


@routine
def _descend(tree: Tree, lanes: Lanes, count: int) -> None:
    """Turn the lanes' fractions into rows, drawn by their weights without a floor."""
    fractions, prefix, busy, links = lanes.fractions, lanes.prefix, lanes.busy, lanes.links
    first_leaf, level = tree.head[0].first_leaf, _fork(tree)
    for lane in range(count):
        links[lane] = level
    while level < first_leaf:
        level = 8 * level + 1
        for lane in range(count):
            mass = tree.top_mass[links[lane]].mass
            child, fractions[lane] = _pick(mass, 8, fractions[lane], prefix)
            link = links[lane] = 8 * links[lane] + 1 + child
            if level < first_leaf:
                prefetch(tree.top_mass, link)
            else:
                prefetch(tree.groups, link - first_leaf)
    left = 0
    for lane in range(count):
        link = links[lane] = tree.groups[links[lane] - first_leaf].link
        prefetch(tree.nodes, max(link, 0))
        busy[left] = lane
        left += link > 0
    while left:
        going, left = left, 0
        for entry in range(going):
            lane = busy[entry]
            node = tree.nodes[links[lane]]
            child, fractions[lane] = _pick(node.mass, 4, fractions[lane], prefix)
            link = links[lane] = node.links[child & 3]
            prefetch(tree.nodes, max(link, 0))
            busy[left] = lane
            left += link > 0
    for lane in range(count):
        lanes.rows[lane] = ~links[lane]
        prefetch(tree.rows, ~links[lane])


@inlined
def _row_decay(tree: Tree, row: int) -> float:
    return decay_of(tree, tree.rows[row].group) - tree.rows[row].stamp


@inlined
def _extra_uniform(uniform: float, number: int) -> float:
    return unit_interval(mix(np.uint64(uniform * 2.0**53) + GOLDEN * np.uint64(number + 1)))


@routine
def _descend_with_floor(
    tree: Tree,
    lanes: Lanes,
    filled: int,
    log_floor: float,
    uniforms: Span,
    start: int,
    rows: np.ndarray,
) -> None:
    """Propose by weight + floor and accept with max / sum: exact, and at least half pass."""
    log_total = np.log(top_total(tree, 0)) + tree.top[0].scale
    floor_share = 1 / (1 + np.exp(log_total - log_floor - np.log(filled)))
    pending, count, number = lanes.pending, min(LANES, len(rows) - start), 0
    for lane in range(count):
        pending[lane] = start + lane
    while count:
        for lane in range(count):
            lanes.fractions[lane] = _extra_uniform(uniforms[pending[lane]], number)
        _descend(tree, lanes, count)
        proposed, count = count, 0
        for lane in range(proposed):
            i, row = pending[lane], lanes.rows[lane]
            if _extra_uniform(uniforms[i], number + 1) < floor_share:
                row = int(min(_extra_uniform(uniforms[i], number + 2), ALMOST_ONE) * filled)
            gap = abs(log_priority(tree, row) - _row_decay(tree, row) - log_floor)
            rows[i], pending[count] = row, i
            rejected = _extra_uniform(uniforms[i], number + 3) * (1 + np.exp(-gap)) > 1
            count += rejected or is_barred(tree, row)
        number += 4


@routine
def draw(
    tree: Tree,
    rule: np.record,
    filled: int,
    uniforms: Span,
    rows: np.ndarray,
    logs: np.ndarray,
    lanes: Lanes,
) -> None:
    """Fill `rows` with draws, and `logs` with their log Q but for a common term."""
    log_floor, common = np.log(rule.min_weight), 0.0
    for start in range(0, len(rows), LANES):
        count = min(LANES, len(rows) - start)
        if rule.min_weight:
            _descend_with_floor(tree, lanes, filled, log_floor, uniforms, start, rows)
        else:
            for lane in range(count):
                lanes.fractions[lane] = uniforms[start + lane]
            _descend(tree, lanes, count)
            for lane in range(count):
                rows[start + lane] = lanes.rows[lane]
            if rule.full_importance:
                common = _row_decay(tree, rows[0])
        for i in range(start, start + count):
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
