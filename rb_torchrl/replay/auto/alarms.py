"""Which rows are tested, when the evidence is enough, and how much is then faded."""

import numpy as np

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.auto import cusum
from rb_torchrl.replay.layout import Layout
from rb_torchrl.streams import GOLDEN, mix, unit_interval

# The evidence needed grows with the log of the rows that a false alarm would cost.
THRESHOLD, THRESHOLD_GROWTH = 4.0, 2.5
# The rows that a group needs before it is tested.
UNTESTED = 4
# After an alarm, the old rows together weigh as much as LEFT new ones, plus up to ALONE more if
# the group is most of the buffer, so that a batch is not filled by one new row.
LEFT, ALONE = 1e-3, 16.0
# A change in one cell casts doubt on the rest: all rows gain SPREAD times the cell's share.
SPREAD = 2.0
# A row this far out votes that the change is everywhere, and any other votes against.
SURPRISE, SWEEP_THRESHOLD, SWEEP_UNTESTED = 2.0, 8.0, 8
# The share of votes for, after such a change; and the least that is expected without one.
CHANGED_RATE, LEAST_RATE = 0.8, 0.15
# The usual rate is kept apart for cells of 8 rows or more, 16 or more, and so on.
SIZES = 6
# However all rows are faded, together they keep the weight of this many new ones.
SWEEP_LEFT = 32.0
# Once this many rows have been seen, only some of a large write's are.
ALL_TESTED, LARGE_WRITE, LONGEST_STRIDE = 65_536, 256, 32
WAYS = 4

# `rows` estimates the weight of the group's stored rows, in new rows, as of write number `seen`.
# `entry` counts from 1, and is negative while what it holds is not of this group.
TAG = np.dtype([("key", "i8"), ("seen", "f8"), ("rows", "f8"), ("entry", "i8")])
TOTAL = np.dtype(
    [(name, "f8") for name in ("writes", "entries", "alarms", "sweep_evidence")]
    + [(name, "f8", SIZES) for name in ("votes", "votes_for")]
    + cusum.MOMENTS
)


@inlined
def _find(tags: np.ndarray, key: int, now: float, capacity: int) -> int:
    """The key's tag. A new key takes that of the smallest group in its set."""
    bits = mix(np.uint64(key) + GOLDEN)
    first = int(np.int64(bits & np.uint64(len(tags) // WAYS - 1))) * WAYS
    weakest, least = first, np.inf
    for way in range(first, first + WAYS):
        if tags[way].key == key and tags[way].rows > 0:
            return way
        rows = tags[way].rows * (now - tags[way].seen < capacity)
        if rows < least:
            weakest, least = way, rows
    tags[weakest].key, tags[weakest].rows = key, 0.0
    return weakest


@inlined
def _entry_of(tag: np.record, entries: np.ndarray, total: np.record) -> np.record:
    if tag.entry == 0:
        total.entries += 1
        tag.entry = -np.int64(total.entries)
    if tag.entry < 0:
        tag.entry = -tag.entry
        entries[tag.entry - 1].count = 0.0
    return entries[tag.entry - 1]


@inlined
def _weight(tags: np.ndarray, stored: float) -> float:
    weight = 0.0
    for tag in tags:
        weight += tag.rows
    return min(weight, stored)


@inlined
def _fade_all(tags: np.ndarray, decay: float, afresh: bool) -> None:
    share = np.exp(-decay)
    for tag in tags:
        tag.rows *= share
        if afresh:
            tag.entry = -abs(tag.entry)


@inlined
def _vote(total: np.record, count: float, surprising: bool) -> None:
    """A CUSUM of log-likelihood ratios against the usual rate, which heavy tails can raise."""
    size = min(int(np.log2(count / SWEEP_UNTESTED)), SIZES - 1)
    usual = min(
        max((total.votes_for[size] + 1) / (total.votes[size] + 2), LEAST_RATE), CHANGED_RATE
    )
    ratio = CHANGED_RATE / usual if surprising else (1 - CHANGED_RATE) / (1 - usual)
    total.sweep_evidence = max(total.sweep_evidence + np.log(ratio), 0.0)
    total.votes[size] += 1
    total.votes_for[size] += surprising


@inlined
def _judge(
    tags: np.ndarray,
    tag: np.record,
    entry: np.record,
    total: np.record,
    sketch: np.ndarray,
    stored: float,
) -> tuple[float, float]:
    """Test a row. Returns the decay for its group's older rows, and for all older rows."""
    # A cell that is already in doubt does not vote again, so a sweep takes many cells.
    votes = entry.count >= SWEEP_UNTESTED and entry.evidence < THRESHOLD
    surprise, coarse = cusum.weigh(entry, total, sketch), cusum.is_coarse(entry)
    if votes and coarse:
        _vote(total, entry.count, surprise > SURPRISE)
    everywhere = total.sweep_evidence > SWEEP_THRESHOLD + np.log(stored)
    if not (everywhere or entry.evidence > THRESHOLD + THRESHOLD_GROWTH * np.log(max(tag.rows, 1))):
        return 0.0, 0.0
    total.alarms, entry.count, common = total.alarms + 1, 0.0, 0.0
    if coarse:
        weight = _weight(tags, stored)
        most = max(np.log(weight / SWEEP_LEFT), 0.0)
        common = most if everywhere else min(SPREAD * tag.rows / weight, most)
        _fade_all(tags, common, everywhere)
    if everywhere:
        total.sweep_evidence = 0.0
        return 0.0, common
    rows = tag.rows
    tag.rows = min(LEFT + ALONE * min(rows / stored, 1.0) ** 3, rows)
    return np.log(rows / tag.rows), common


@kernel
def watch(
    tags: np.ndarray,
    entries: np.ndarray,
    totals: np.ndarray,
    capacity: int,
    arrays: tuple[np.ndarray, ...],
    keys: np.ndarray,
    partitions: np.ndarray,
) -> tuple[np.ndarray, list[tuple[int, float]]]:
    """The decay that each row adds to its group's older rows, and (row, decay) for all of them."""
    layout, sketch, fades = Layout(*arrays), np.empty(cusum.LANES), np.zeros(len(keys))
    sweeps = [(0, 0.0) for _ in range(0)]
    large = min(1 + len(keys) // len(totals) // LARGE_WRITE, LONGEST_STRIDE)
    for i in range(len(keys)):
        total = totals[partitions[i]]
        total.writes += 1
        stride = large if total.writes > ALL_TESTED else 1
        if stride > 1 and unit_interval(mix(np.uint64(np.int64(total.writes)))) * stride > 1:
            continue
        tag = tags[partitions[i], _find(tags[partitions[i]], keys[i], total.writes, capacity)]
        # Without knowing which rows were overwritten, take the group's fair share.
        tag.rows /= 1 + (total.writes > capacity) * (total.writes - tag.seen) / capacity
        tag.seen = total.writes
        if tag.rows == 0:  # A group's first row is skipped, so rows that all differ cost little.
            tag.entry = -abs(tag.entry)
        else:
            entry = _entry_of(tag, entries[partitions[i]], total)
            cusum.sketch_row(layout, i, sketch)
            cusum.learn_overall(total, sketch)
            if entry.count >= UNTESTED:
                stored = min(total.writes, capacity)
                fades[i], common = _judge(tags[partitions[i]], tag, entry, total, sketch, stored)
                if common:
                    sweeps.append((i, common))
            cusum.learn(entry, sketch)
        tag.rows += stride
    return fades, sweeps
