"""The default's store: one 8-ary sum tree over the rows, in which any decay can rise or fall.

    level 1    [ 9 |  3 | 0 ... ]                       the sum of each eight below
    level 0    [ 1 | 2 | 6 | 0 ... ][ 3 | 0 ... ] ...   each row's weight, over exp(scale)

Eight sums are one cache line. A batch goes down, or up, a level at a time, so that its cache misses
overlap. Every sum is recomputed from its children, never adjusted, so nothing drifts.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.jit import inlined, kernel, routine
from rb_torchrl.replay.concurrency.shared_arrays import zeros
from rb_torchrl.replay.native.spans import F8, I8, U1, Span, places, prefetch, span, span_of
from rb_torchrl.replay.partitions import join_slot, split_slot
from rb_torchrl.replay.stores.base import ALL, RANGE, RULE, SMALLEST_PRIORITY, TALLY, Snapshot
from rb_torchrl.replay.stores.compiled import CompiledStore, count_write, is_bad, priority_at

# `log_priority` is alpha * log(priority + eps).
ROW = np.dtype([(name, "f8") for name in ("priority", "log_priority", "decay", "count")])
# Level `l` begins at `starts[l]` among the sums. The last level, `depth`, is the total alone.
HEAD = np.dtype(
    [(name, "f8") for name in ("scale", "log_floor", "largest")]
    + [("has_barred", "i8"), ("depth", "i8"), ("starts", "i8", 12)]
)
# The arrays whose addresses are in `places`.
HEADS, RULES, TALLIES, ROWS, SUMS, BARRED = range(6)
# How many rows ahead to ask for a cache line, and how many draws go down together.
LOOKAHEAD, LANES = 16, 256


@inlined
def _is_barred(own: np.ndarray, head: np.record, at: int) -> bool:
    return head.has_barred and span_of(own, BARRED, U1)[at] != 0


@inlined
def weight_of(row: np.record, head: np.record) -> float:
    # The decay and the scale may both be huge, so they cancel before the priority is added.
    return np.exp(max(row.log_priority - (row.decay + head.scale), head.log_floor - head.scale))


@routine
def add_up(own: np.ndarray, rows: Span, count: int) -> None:
    """Recompute the sums above some rows of one partition."""
    head, sums = span_of(own, HEADS, HEAD)[0], span_of(own, SUMS, F8)
    for level in range(head.depth):
        below, here, shift = head.starts[level], head.starts[level + 1], 3 * (level + 1)
        width, previous = (here - below) >> 3, -1
        for i in range(min(count, width)):  # A level with few nodes is recomputed whole.
            node = i if width <= count else rows[i] >> shift
            if node != previous:
                at, previous = below + 8 * node, node
                left = (sums[at] + sums[at + 1]) + (sums[at + 2] + sums[at + 3])
                right = (sums[at + 4] + sums[at + 5]) + (sums[at + 6] + sums[at + 7])
                sums[here + node] = left + right


@routine
def _rescale(own: np.ndarray) -> None:
    """Make the heaviest row's weight 1. It is O(N), and needed once in 100 orders of magnitude."""
    head, rows, sums = span_of(own, HEADS, HEAD)[0], span_of(own, ROWS, ROW), span_of(own, SUMS, F8)
    filled, head.scale = span_of(own, TALLIES, TALLY)[0].filled, head.log_floor
    for row in range(filled):
        if not _is_barred(own, head, row):
            head.scale = max(head.scale, rows[row].log_priority - rows[row].decay)
    for row in range(filled):
        sums[row] = 0.0 if _is_barred(own, head, row) else weight_of(rows[row], head)
    add_up(own, span(0, 0, I8), len(sums))


@kernel
def _write(places: np.ndarray, serials: np.ndarray, slots: np.ndarray) -> None:
    start, changed = 0, np.empty(len(slots), np.int64)
    while start < len(slots):  # One turn for each stretch of slots that are in one partition.
        partition = split_slot(slots[start], len(places))[1]
        own, count = places[partition], 0
        head, rule = span_of(own, HEADS, HEAD)[0], span_of(own, RULES, RULE)[0]
        rows, sums = span_of(own, ROWS, ROW), span_of(own, SUMS, F8)
        log_priority = rule.alpha * np.log(head.largest + max(rule.eps, SMALLEST_PRIORITY))
        weight, tally = 0.0, span_of(own, TALLIES, TALLY)[0]
        while start < len(slots):
            at, owner = split_slot(slots[start], len(places))
            if owner != partition:
                break
            row = rows[at]
            row.priority, row.log_priority, row.decay, row.count = head.largest, log_priority, 0, 0
            weight = weight if count else weight_of(row, head)
            sums[at] = 0.0 if _is_barred(own, head, at) else weight
            serials[slots[start]] = count_write(tally, at)
            if not count or at >> 3 != changed[count - 1] >> 3:
                changed[count] = at
                count += 1
            start += 1
        add_up(own, span(changed.ctypes.data, 0, I8), count)


@kernel
def _update(places: np.ndarray, size: int, slots_at: int, priorities_at: int, single: bool) -> int:
    """Apply every priority and return -1, or apply none and return a bad one's position."""
    slots, start, changed = span(slots_at, size, I8), 0, np.empty(size, np.int64)
    for i in range(size):
        at, partition = split_slot(slots[i], len(places))
        tally = span(places[partition, TALLIES, 0], 1, TALLY)[0]
        if is_bad(slots[i], at, priority_at(priorities_at, single, i), tally):
            return i
    while start < size:
        partition = split_slot(slots[start], len(places))[1]
        own, count = places[partition], 0
        head, rule = span_of(own, HEADS, HEAD)[0], span_of(own, RULES, RULE)[0]
        rows, sums = span_of(own, ROWS, ROW), span_of(own, SUMS, F8)
        eps = max(rule.eps, SMALLEST_PRIORITY)
        while start < size:
            at, owner = split_slot(slots[start], len(places))
            if owner != partition:
                break
            ahead = split_slot(slots[min(start + LOOKAHEAD, size - 1)], len(places))[0]
            prefetch(rows, ahead)
            prefetch(sums, ahead)
            if at >= 0:
                row = rows[at]
                row.priority = priority_at(priorities_at, single, start)
                row.log_priority = rule.alpha * np.log(row.priority + eps)
                sums[at] = 0.0 if _is_barred(own, head, at) else weight_of(row, head)
                changed[count] = at
                head.largest, count = max(head.largest, row.priority), count + 1
            start += 1
        add_up(own, span(changed.ctypes.data, 0, I8), count)
    return -1


@inlined
def _pick(sums: Span, at: int, target: float, starts: Span) -> tuple[int, float]:
    """Which of eight sums a target falls in, and how far into it."""
    running, child = 0.0, 0
    for i in range(7):
        running += sums[at + i]
        starts[i + 1] = running
        child += running <= target
    while child and sums[at + child] == 0:  # Rounding has carried the target past the last sum.
        child -= 1
    return child, target - starts[child]


@kernel
def _draw(
    places: np.ndarray,
    partitions: np.ndarray,
    uniforms_at: int,
    count: bool,
    slots: np.ndarray,
    weights: np.ndarray,
) -> None:
    share, uniforms = len(slots) // len(partitions), span(uniforms_at, len(slots), F8)
    # Each draw's target, later its log Q; and then room for `_pick`.
    scratch = np.empty(len(slots) + 8)
    starts = span(scratch.ctypes.data + 8 * len(slots), 8, F8)
    starts[0] = 0
    nodes, targets = span(slots.ctypes.data, 0, I8), span(scratch.ctypes.data, 0, F8)
    for turn in range(len(partitions)):
        own, first, lowest = places[partitions[turn]], turn * share, np.inf
        head, rule = span_of(own, HEADS, HEAD)[0], span_of(own, RULES, RULE)[0]
        rows, sums = span_of(own, ROWS, ROW), span_of(own, SUMS, F8)
        if not 1 / RANGE < sums[head.starts[head.depth]] < RANGE:
            _rescale(own)
        for start in range(first, first + share, LANES):
            lanes = range(start, min(start + LANES, first + share))
            for i in lanes:
                nodes[i], targets[i] = 0, uniforms[i] * sums[head.starts[head.depth]]
            for level in range(head.depth - 1, -1, -1):
                here, below = head.starts[level], head.starts[max(level - 1, 0)]
                for i in lanes:
                    child, targets[i] = _pick(sums, here + 8 * nodes[i], targets[i], starts)
                    nodes[i] = 8 * nodes[i] + child
                    if level:
                        prefetch(sums, below + 8 * nodes[i])
                    else:
                        prefetch(rows, nodes[i])
            for i in lanes:
                row = rows[nodes[i]]
                row.count += count
                log_q = row.log_priority - row.decay * rule.full_importance
                targets[i] = max(log_q, head.log_floor)
                lowest = min(lowest, targets[i])
                nodes[i] = join_slot(nodes[i], partitions[turn], len(places))
        for i in range(first, first + share):
            weight = np.exp((lowest - scratch[i]) * rule.beta)
            weights[i] = max(weight, np.finfo(weights.dtype).tiny)
        span_of(own, TALLIES, TALLY)[0].draws += share * count


@kernel
def _count(places: np.ndarray, size: int, slots_at: int) -> None:
    for i in range(size):
        at, partition = split_slot(span(slots_at, size, I8)[i], len(places))
        span_of(places[partition], ROWS, ROW)[at].count += 1
        span_of(places[partition], TALLIES, TALLY)[0].draws += 1


class FlatStore(CompiledStore):
    draw_kernel, update_kernel = staticmethod(_draw), staticmethod(_update)

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        starts, width = [0], capacity
        while width > 1 or len(starts) == 1:
            width = -(-width // 8)
            starts.append(starts[-1] + 8 * width)
        self.head = zeros((len(rule),), HEAD)
        self.head["largest"], self.head["depth"] = 1.0, len(starts) - 1
        self.head["starts"][:, : len(starts)] = starts
        self.rows = zeros((len(rule), capacity), ROW)
        self.sums = zeros((len(rule), starts[-1] + 8), "f8")
        self.key = zeros(self.serial.shape, "i8")  # Kept for eviction and the user's own groups.
        self.bind()
        self._adopt_floor()

    def bind(self) -> None:
        super().bind()
        records = (array[:, None] for array in (self.head, self.rule, self.tally))
        self.places = places(*records, self.rows, self.sums, self.barred)
        self.records = self.rows
        self.largest, self.has_barred = self.head["largest"], self.head["has_barred"]

    def _adopt_floor(self) -> None:
        with np.errstate(divide="ignore"):
            self.head["log_floor"] = np.log(self.rule["min_weight"])

    def _filled_rows(self, partition: int) -> np.ndarray:
        return self.rows[partition, : self.filled[partition]]

    def write_rows(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        _write(self.places, self.serial, slots)
        if keys is not None:
            self.key[slots] = keys

    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        where = self.partitions.of(slots), self.partitions.rows(slots)
        self.rows["decay"][where] = decays
        self.refresh(slots, self.rows["priority"][where])

    def draws_of(self, slots: np.ndarray) -> np.ndarray:
        return self.rows["count"][self.partitions.of(slots), self.partitions.rows(slots)]

    def count_draws(self, slots: Tensor) -> None:
        _count(self.places, slots.numel(), slots.data_ptr())

    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        self.key[self.span(partition)][rows] = keys

    def assign(self, name: str, values: np.ndarray) -> None:
        changed = np.flatnonzero(self.rule[name] != values)
        self.rule[name] = values
        self._adopt_floor()
        if name in ("alpha", "eps", "min_weight"):
            for partition in changed.tolist():
                self.refresh(self.slots(partition), self._filled_rows(partition)["priority"])

    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        if name in ("key", "serial"):
            return torch.from_numpy(getattr(self, name)[self.span(partition)][rows].copy())
        return torch.from_numpy(self._filled_rows(partition)[name][rows].copy())

    def snapshot(self, partition: int) -> Snapshot:
        return super().snapshot(partition) | {
            "flat_scale": torch.tensor(self.head["scale"][partition])
        }

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        saved = {name: tensor.numpy(force=True) for name, tensor in snapshot.items()}
        if self.filled[partition]:
            self.sums[partition] = 0
        self.restore_serials(partition, saved["serial"])
        self.head["scale"][partition] = saved.get("flat_scale", 0.0)
        self.key[self.span(partition)] = saved["key"]
        for name in ("decay", "count"):
            self._filled_rows(partition)[name] = saved[name]
        self.refresh(self.slots(partition), saved["priority"])
        self.restore_largest(partition, saved)
