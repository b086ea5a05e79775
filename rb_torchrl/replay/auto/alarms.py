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
# When rows of many cells are this surprising one after another, the change is everywhere.
SURPRISE, SWEEP_THRESHOLD, SWEEP_LEFT, SWEEP_UNTESTED = 3.0, 8.0, 32.0, 8
# Once this many rows have been seen, only some of a large write's are.
ALL_TESTED, LARGE_WRITE, LONGEST_STRIDE = 65_536, 256, 32
WAYS = 4
SPREAD = 3.0

# `rows` estimates the weight of the group's stored rows, in new rows, as of write number `seen`.
# `entry` counts from 1, and is negative while what it holds is not of this group.
TAG = np.dtype([("key", "i8"), ("seen", "f8"), ("rows", "f8"), ("entry", "i8")])
TOTAL = np.dtype(
    [(name, "f8") for name in ("writes", "entries", "alarms", "surprises")] + cusum.MOMENTS
)


@inlined
def _find(tags: np.ndarray, key: int, now: float, capacity: int) -> int:
    """The key's tag. A new key takes that of the smallest group in its set."""
    bits = mix(np.uint64(key) + GOLDEN)
    first = np.int64(bits & np.uint64(len(tags) // WAYS - 1)) * WAYS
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
def _weight(tags: np.ndarray, stored: float) -> float:
    weight = 0.0
    for tag in tags:
        weight += tag.rows
    return min(weight, stored)


@inlined
def _fade_all(tags: np.ndarray, decay: float, afresh: bool) -> float:
    share = np.exp(-decay)
    for tag in tags:
        tag.rows *= share
        if afresh:
            tag.entry = -abs(tag.entry)
    return decay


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
        rows = tag.rows / (1 + (total.writes > capacity) * (total.writes - tag.seen) / capacity)
        tag.rows, tag.seen = rows + stride, total.writes
        if rows == 0:  # A group's first row is skipped, so rows that all differ cost little.
            tag.entry = -abs(tag.entry)
            continue
        if tag.entry == 0:
            total.entries += 1
            tag.entry = -np.int64(total.entries)
        entry = entries[partitions[i], abs(tag.entry) - 1]
        if tag.entry < 0:
            tag.entry, entry.count = -tag.entry, 0.0
        cusum.sketch_row(layout, i, sketch)
        cusum.learn_overall(total, sketch)
        if entry.count >= UNTESTED:
            stored = min(total.writes, capacity)
            # A cell that is already in doubt does not vote again, so a sweep takes many cells.
            votes = entry.count >= SWEEP_UNTESTED and entry.evidence < THRESHOLD
            surprise = cusum.weigh(entry, total, sketch)
            if votes and cusum.is_coarse(entry):
                total.surprises = max(total.surprises + (1 if surprise > SURPRISE else -1), 0)
            if total.surprises > SWEEP_THRESHOLD + np.log(stored):
                most = max(np.log(_weight(tags[partitions[i]], stored) / SWEEP_LEFT), 0.0)
                sweeps.append((i, _fade_all(tags[partitions[i]], most, True)))
                total.alarms, total.surprises = total.alarms + 1, 0.0
            elif entry.evidence > THRESHOLD + THRESHOLD_GROWTH * np.log(max(rows, 1.0)):
                if cusum.is_coarse(entry):
                    weight = _weight(tags[partitions[i]], stored)
                    decay = min(SPREAD * rows / weight, np.log(weight / SWEEP_LEFT))
                    if decay > 0:
                        sweeps.append((i, _fade_all(tags[partitions[i]], decay, False)))
                        rows *= np.exp(-decay)
                left = min(LEFT + ALONE * min(rows / stored, 1.0) ** 3, rows)
                fades[i], tag.rows = np.log(rows / left), left + stride
                total.alarms, entry.count = total.alarms + 1, 0.0
        cusum.learn(entry, sketch)
    return fades, sweeps
