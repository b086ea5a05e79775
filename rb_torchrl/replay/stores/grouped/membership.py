"""Rows joining and leaving their groups' trees.

Invariant: a group of n rows is a 4-ary heap whose first `(n + 1) // 3` positions are nodes and
whose next n are rows. A group of one row has no node. Only rows move, never subtrees.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from rb_torchrl.jit import inlined, routine
from rb_torchrl.replay.native.hash_table import Table, bucket_of, discard, find, find_or_add
from rb_torchrl.replay.native.spans import Span, prefetch
from rb_torchrl.replay.stores.grouped.sums import (
    Tree,
    decay_of,
    enqueue,
    prefetch_leaf,
    refresh_group,
    refresh_row,
)

CHUNK = 32
# With no more groups than this, their records and last nodes stay in the cache.
CACHED_GROUPS = 1024


@inlined
def _place_at(tree: Tree, group: int, position: int) -> int:
    """The place of a heap position. Its offset in its level, in base 4, spells the way down."""
    shift = (63 - leading_zeros(np.int64(3 * position + 1))) & ~1
    offset = position - (0x5555555555555555 & ((1 << shift) - 1))
    place, link = ~group, tree.groups[group].link
    while shift:
        shift -= 2
        place = 4 * link + ((offset >> shift) & 3)
        if shift:
            link = tree.nodes[link].links[place & 3]
    return place


@inlined
def _last_position(size: int) -> int:
    return size + (size + 1) // 3 - 1


@inlined
def _link_at(tree: Tree, place: int) -> int:
    return tree.groups[~place].link if place < 0 else tree.nodes[place >> 2].links[place & 3]


@inlined
def _set_link(tree: Tree, place: int, link: int) -> None:
    if place < 0:
        tree.groups[~place].link = link
    else:
        tree.nodes[place >> 2].links[place & 3] = link


@inlined
def _move(tree: Tree, source: int, target: int) -> None:
    """Move the row at one place to another, without reading it if its mass carries over."""
    row = ~_link_at(tree, source)
    tree.rows[row].place = target
    _set_link(tree, target, ~row)
    if min(source, target) > 0 and tree.nodes[source >> 2].scale == tree.nodes[target >> 2].scale:
        tree.nodes[target >> 2].mass[target & 3] = tree.nodes[source >> 2].mass[source & 3]
        enqueue(tree, target >> 2)
    else:
        refresh_row(tree, row)


@inlined
def _split(tree: Tree, place: int) -> int:
    """Put a new node at a row's place, with that row as its first child."""
    head = tree.head[0]
    index = head.free_node
    if index:
        head.free_node = tree.nodes[index].links[0]
    else:
        head.nodes += 1
        index = head.nodes
    node = tree.nodes[index]
    for child in range(4):
        node.mass[child], node.links[child] = 0.0, 0
    node.place = place
    node.scale = tree.nodes[place >> 2].scale if place > 0 else 0.0
    _move(tree, place, 4 * index)
    _set_link(tree, place, index)
    return index


@inlined
def _grow(tree: Tree, group: int) -> int:
    """Make a place for one more row."""
    size = tree.groups[group].size
    tree.groups[group].size = size + 1
    if size % 3 == 1:  # Every node is full.
        return 4 * _split(tree, _place_at(tree, group, size // 3)) + 1
    return _place_at(tree, group, _last_position(size + 1))


@inlined
def _leave(tree: Tree, table: Table, row: int) -> None:
    group, hole = tree.rows[row].group, tree.rows[row].place
    size = tree.groups[group].size
    tree.groups[group].size = size - 1
    if size == 1:
        tree.groups[group].link = 0
        refresh_group(tree, group)
        discard(table, group)
        return
    last = _place_at(tree, group, _last_position(size))
    if last != hole:
        _move(tree, last, hole)
    node = tree.nodes[last >> 2]
    if last & 3 == 1:  # The node's one other row takes its place.
        _move(tree, last - 1, node.place)
        node.place, node.links[0] = 0, tree.head[0].free_node
        tree.head[0].free_node = last >> 2
    else:
        node.mass[last & 3], node.links[last & 3] = 0.0, 0
        enqueue(tree, last >> 2)


@inlined
def _prefetch_chunk(tree: Tree, table: Table, rows: np.ndarray, keys: np.ndarray) -> None:
    """Walk the pointers that these writes will follow, a step at a time, so the misses overlap."""
    for row in rows:
        prefetch_leaf(tree, row)
    if table.ids[0].issued <= CACHED_GROUPS:
        return
    for i in range(len(rows)):
        prefetch(table.buckets, bucket_of(table, keys[i]))
        prefetch(tree.groups, tree.rows[rows[i]].group)
        prefetch(table.entries, tree.rows[rows[i]].group)
    for step in range(3):
        for i in range(len(rows)):
            old = tree.rows[rows[i]].group
            new = max(table.buckets[bucket_of(table, keys[i])] - 1, 0)
            if step == 0:
                prefetch(tree.groups, new)
                prefetch(table.entries, new)
                prefetch(table.buckets, bucket_of(table, table.entries[old].key))
                prefetch(tree.nodes, max(tree.groups[old].link, 0))
            elif step == 1:
                other = table.entries[new].next - 1
                prefetch(tree.groups, other)
                prefetch(table.entries, other)
                prefetch(table.entries, table.buckets[bucket_of(table, table.entries[old].key)] - 1)
                prefetch(tree.nodes, max(tree.groups[new].link, 0))
                _prefetch_last(tree, old)
            else:
                _prefetch_last(tree, new)


@inlined
def _prefetch_last(tree: Tree, group: int) -> None:
    size = tree.groups[group].size
    if size > 4:
        prefetch(tree.nodes, _place_at(tree, group, _last_position(size)) >> 2)


@inlined
def _vacate(
    tree: Tree, table: Table, rows: np.ndarray, keys: np.ndarray, links: Span, vacancies: Span
) -> None:
    """Take the old rows out, but leave a place open for each new row of the same group.

    A new row that steps into such a place moves no other. `links[2 * i]` is the place that row
    `i` left. A group's `vacancies` is the first such `i` + 1, and `links[2 * i + 1]` the next.
    """
    for key in keys:
        group = find(table, key)
        if group >= 0:
            vacancies[group] += 1
    for i in range(len(rows)):
        prefetch_leaf(tree, rows[min(i + CHUNK, len(rows) - 1)])
        row = tree.rows[rows[i]]
        if row.place and vacancies[row.group]:
            vacancies[row.group] -= 1
        elif row.place:
            _leave(tree, table, rows[i])
            row.place = 0
    for group in range(table.ids[0].issued):
        vacancies[group] = 0
    for i in range(len(rows)):
        row = tree.rows[rows[i]]
        if row.place:
            links[2 * i], links[2 * i + 1] = row.place, vacancies[row.group]
            vacancies[row.group], row.place = i + 1, 0


@routine
def write(
    tree: Tree,
    table: Table,
    rows: np.ndarray,
    keys: np.ndarray,
    links: Span,
    vacancies: Span,
) -> None:
    """Put rows in the groups of their keys, in order.

    `links` and `vacancies` are each room for two numbers a row. `vacancies` is zeros, and stays so.
    """
    added, ascending = 0, True
    for i in range(len(rows)):
        added += tree.rows[rows[i]].place == 0
        ascending &= i == 0 or rows[i] > rows[i - 1]
    in_bulk = ascending and added < len(rows) and 2 * table.ids[0].issued < len(rows)
    if in_bulk:
        _vacate(tree, table, rows, keys, links, vacancies)
    for i in range(len(rows)):
        row = tree.rows[rows[i]]
        if not in_bulk:
            if i % CHUNK == 0 and len(rows) > 1:
                _prefetch_chunk(tree, table, rows[i : i + CHUNK], keys[i : i + CHUNK])
            if row.place:
                _leave(tree, table, rows[i])
        index, born = find_or_add(table, keys[i])
        group = tree.groups[index]
        if born:
            group.count, group.offset = 0, 0.0
        row.priority, row.group = tree.head[0].max_priority, index
        row.stamp, row.count_stamp = decay_of(tree, index), group.count
        if in_bulk and vacancies[index]:
            entry = 2 * (vacancies[index] - 1)
            row.place, vacancies[index] = links[entry], links[entry + 1]
        else:
            row.place = _grow(tree, index)
        _set_link(tree, row.place, ~rows[i])
        refresh_row(tree, rows[i])


@routine
def rank(tree: Tree, row: int) -> int:
    """When a row must join its group, among the others, for the same tree to be built again."""
    position, width, place = 0, 1, tree.rows[row].place
    while place > 0:
        if position or place & 3:  # A first child was its parent's position, before a split.
            position += width * ((place & 3) + 1)
            width *= 4
        place = tree.nodes[place >> 2].place
    return position
