"""The sums in the top tree and in each group's tree, and how changes are carried up them.

Invariant, after `settle`: a node's `mass[c] * exp(scale)` is the weight below its child `c`, and
its masses total between 1 / RANGE and RANGE, or 0 if it is empty. Every mass is recomputed from
its source, never adjusted, so sums cannot drift and one that underflowed comes back.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rb_torchrl.jit import inlined, routine
from rb_torchrl.replay.concurrency.shared_arrays import zeros
from rb_torchrl.replay.native.spans import I4, U1, prefetch, span_of
from rb_torchrl.replay.stores.base import LARGEST_TAU, RANGE, SMALLEST_PRIORITY

# Scales are multiples of this, so that most nodes share their parent's and need no exp.
SCALE_STEP = 128.0
LOOKAHEAD = 8

# A link points down: a node if positive, ~row if negative. A place points up: 4 * node + child if
# positive, ~group if negative. Node 0 is never used, so 0 means "none" in both.
ROW = np.dtype(
    [("priority", "f8"), ("stamp", "f8"), ("count_stamp", "i8"), ("group", "i4"), ("place", "i4")]
)
GROUP = np.dtype([("count", "i8"), ("offset", "f8"), ("link", "i4"), ("size", "i4")])
# One cache line. A free node has no place, and its first link is the next free node.
NODE = np.dtype(
    [("mass", "f8", 4), ("links", "i4", 4), ("scale", "f8"), ("place", "i4"), ("queued", "i4")]
)
TOP_MASS = np.dtype([("mass", "f8", 8)])
TOP = np.dtype([("scale", "f8"), ("queued", "i4")])
HEAD = np.dtype(
    [(name, "f8") for name in ("alpha", "eps", "tau", "max_priority")]
    + [("has_barred", "i8")]
    + [(name, "i8") for name in ("first_leaf", "nodes", "free_node", "queued", "top_queued")]
)


class Tree(NamedTuple):
    """One partition's spans in kernels, and all partitions' stacked arrays outside.

    The top tree is an 8-ary heap with group `g` at `first_leaf + g`.
    """

    head: Any  # one record
    rows: Any
    groups: Any
    nodes: Any
    queue: Any  # nodes whose totals have changed
    top_mass: Any
    top: Any
    top_queue: Any
    barred: Any


def trees(barred: np.ndarray) -> Tree:
    """An empty tree for each partition, stacked, around the store's own `barred`."""
    partitions, capacity = barred.shape
    first_bottom, width = 0, 8
    while width < capacity:
        first_bottom, width = 8 * first_bottom + 1, 8 * width
    tops = first_bottom + math.ceil(capacity / 8)
    nodes = capacity // 2 + 2  # Groups of two rows need the most.
    head = zeros((partitions, 1), HEAD)
    head["first_leaf"] = 8 * first_bottom + 1
    return Tree(
        head,
        zeros((partitions, capacity), ROW),
        zeros((partitions, capacity), GROUP),
        zeros((partitions, nodes), NODE),
        zeros((partitions, nodes), "i4"),
        zeros((partitions, tops), TOP_MASS),
        zeros((partitions, tops), TOP),
        zeros((partitions, tops + 1), "i4"),
        barred,
    )


@inlined
def tree_at(places: np.ndarray) -> Tree:
    return Tree(
        span_of(places, 0, HEAD),
        span_of(places, 1, ROW),
        span_of(places, 2, GROUP),
        span_of(places, 3, NODE),
        span_of(places, 4, I4),
        span_of(places, 5, TOP_MASS),
        span_of(places, 6, TOP),
        span_of(places, 7, I4),
        span_of(places, 8, U1),
    )


def adopt_rule(tree: Tree, rule: np.ndarray) -> None:
    """Give stacked trees the parts of the rule that their masses depend on."""
    head = tree.head[:, 0]
    head["alpha"] = rule["alpha"]
    head["eps"] = np.maximum(rule["eps"], SMALLEST_PRIORITY)
    head["tau"] = np.minimum(rule["tau"], LARGEST_TAU)


@inlined
def is_barred(tree: Tree, row: int) -> bool:
    return tree.head[0].has_barred and tree.barred[row] != 0


@inlined
def log_priority(tree: Tree, row: int) -> float:
    if is_barred(tree, row):
        return -np.inf
    return tree.head[0].alpha * np.log(tree.rows[row].priority + tree.head[0].eps)


@inlined
def decay_of(tree: Tree, group: int) -> float:
    """A group's decay. It is tau times a count, because a running sum of tau would drift."""
    return tree.groups[group].offset + tree.head[0].tau * tree.groups[group].count


@inlined
def total(mass: np.ndarray) -> float:
    return (mass[0] + mass[1]) + (mass[2] + mass[3])


@inlined
def top_total(tree: Tree, node: int) -> float:
    mass = tree.top_mass[node].mass
    return total(mass) + ((mass[4] + mass[5]) + (mass[6] + mass[7]))


@inlined
def _shifted(mass: float, exponent: float) -> float:
    return mass if exponent == 0 else mass * np.exp(exponent)


@inlined
def enqueue(tree: Tree, node: int) -> None:
    head = tree.head[0]
    tree.queue[head.queued] = node
    head.queued += 1 - tree.nodes[node].queued
    tree.nodes[node].queued = 1


@inlined
def _set_top(tree: Tree, position: int, mass: float) -> None:
    head, parent = tree.head[0], (position - 1) >> 3
    tree.top_mass[parent].mass[(position - 1) & 7] = mass
    tree.top_queue[head.top_queued] = parent
    head.top_queued += 1 - tree.top[parent].queued
    tree.top[parent].queued = 1


@inlined
def refresh_group(tree: Tree, group: int) -> None:
    """Recompute a group's leaf of the top tree."""
    position, link = tree.head[0].first_leaf + group, tree.groups[group].link
    decay, scale = decay_of(tree, group), tree.top[(position - 1) >> 3].scale
    mass = 0.0
    if link > 0:
        mass = _shifted(total(tree.nodes[link].mass), (tree.nodes[link].scale - decay) - scale)
    elif link < 0:
        mass = np.exp(log_priority(tree, ~link) + ((tree.rows[~link].stamp - decay) - scale))
    _set_top(tree, position, mass)


@inlined
def refresh_row(tree: Tree, row: int) -> None:
    """Recompute a row's leaf."""
    place = tree.rows[row].place
    if place < 0:
        refresh_group(tree, ~place)
    else:
        node = tree.nodes[place >> 2]
        node.mass[place & 3] = np.exp(log_priority(tree, row) + (tree.rows[row].stamp - node.scale))
        enqueue(tree, place >> 2)


@inlined
def prefetch_leaf(tree: Tree, row: int) -> None:
    place = tree.rows[row].place
    if place >= 0:
        prefetch(tree.nodes, place >> 2)
    else:
        parent = (tree.head[0].first_leaf + ~place - 1) >> 3
        prefetch(tree.groups, ~place)
        prefetch(tree.top_mass, parent)
        prefetch(tree.top, parent)


@inlined
def _log_mass(tree: Tree, link: int) -> tuple[float, float]:
    """The log of the weight below a link, in two terms: the second may be huge."""
    if link < 0:
        return log_priority(tree, ~link), tree.rows[~link].stamp
    if link == 0 or tree.nodes[link].queued:  # A queued node has yet to report its total.
        return -np.inf, 0.0
    return np.log(total(tree.nodes[link].mass)), tree.nodes[link].scale


@inlined
def _top_log_mass(tree: Tree, position: int) -> tuple[float, float]:
    if position < len(tree.top):
        return np.log(top_total(tree, position)), tree.top[position].scale
    group = position - tree.head[0].first_leaf
    if not 0 <= group < len(tree.groups):
        return -np.inf, 0.0
    small, large = _log_mass(tree, tree.groups[group].link)
    return small, large - decay_of(tree, group)


@routine
def _rescale(tree: Tree, node: int, in_top: bool) -> None:
    """Choose the scale that suits a node's heaviest child, and recompute its masses."""
    peak, scale = -np.inf, 0.0
    for _ in range(2):  # The first pass finds the peak.
        for child in range(8 if in_top else 4):
            if in_top:
                small, large = _top_log_mass(tree, 8 * node + 1 + child)
                tree.top_mass[node].mass[child] = np.exp(small + (large - scale))
            else:
                small, large = _log_mass(tree, tree.nodes[node].links[child])
                tree.nodes[node].mass[child] = np.exp(small + (large - scale))
            peak = max(peak, small + large)
        scale = SCALE_STEP * np.rint(peak / SCALE_STEP) if peak > -np.inf else 0.0
    if in_top:
        tree.top[node].scale = scale
    else:
        tree.nodes[node].scale = scale


@routine
def settle(tree: Tree) -> None:
    """Carry the queued changes up to the root, a level at a time."""
    head = tree.head[0]
    while head.queued:
        # Parents are queued over the entries that have been read.
        count, head.queued = head.queued, 0
        for entry in range(count):
            if entry + 2 * LOOKAHEAD < count:
                prefetch(tree.nodes, tree.queue[entry + 2 * LOOKAHEAD])
                above = tree.nodes[tree.queue[entry + LOOKAHEAD]].place
                prefetch(tree.nodes, max(above, 0) >> 2)
                prefetch(tree.groups, max(~above, 0))
            index = tree.queue[entry]
            node = tree.nodes[index]
            node.queued = 0
            if node.place == 0:
                continue
            if not 1 / RANGE < total(node.mass) < RANGE:
                _rescale(tree, index, False)
            if node.place < 0:
                refresh_group(tree, ~node.place)
            else:
                parent = tree.nodes[node.place >> 2]
                parent.mass[node.place & 3] = _shifted(total(node.mass), node.scale - parent.scale)
                enqueue(tree, node.place >> 2)
    while head.top_queued:
        count, head.top_queued = head.top_queued, 0
        for entry in range(count):
            if entry + LOOKAHEAD < count:
                ahead = tree.top_queue[entry + LOOKAHEAD]
                prefetch(tree.top_mass, ahead)
                prefetch(tree.top_mass, (ahead - 1) >> 3)
            index = tree.top_queue[entry]
            tree.top[index].queued = 0
            if not 1 / RANGE < top_total(tree, index) < RANGE:
                _rescale(tree, index, True)
            if index:
                exponent = tree.top[index].scale - tree.top[(index - 1) >> 3].scale
                _set_top(tree, index, _shifted(top_total(tree, index), exponent))
