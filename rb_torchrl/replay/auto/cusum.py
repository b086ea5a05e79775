"""The test for a change: a two-sided CUSUM on each effect of each watched group."""

import numpy as np

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.auto.outcomes import CAUSES, EFFECTS, LANES
from rb_torchrl.streams import GOLDEN, mix

# One row counts for at most this many deviations, so an outlier alone proves nothing.
CLIP = 3.0
# Deviations of each row that are put down to noise.
SLACK = 0.5
# The evidence needed grows with the log of the rows that a false alarm would cost.
THRESHOLD, THRESHOLD_GROWTH = 4.0, 2.5
# A shift must be material: a group's spread counts as at least this share of all rows' spread.
MATERIAL = 0.05
# How fast the estimate of a shift in the causes follows them, and how much of it is excused.
TRACKING, EXCUSED = 1 / 3, 1.0
# Rows that a group needs before it is tested, and before a large write may skip some.
UNTESTED, UNSKIPPED = 4, 16
# After an alarm, the old rows together weigh this many new ones, plus up to ALONE more if the
# group is most of the buffer, so that a batch is not filled by one new row.
LEFT, ALONE = 1e-3, 16.0
WAYS = 4

# `rows` estimates how many of the group's unfaded rows are stored, as of write number `seen`.
TAG = np.dtype([("key", "i8"), ("seen", "i8"), ("rows", "f8"), ("entry", "i8")])
ENTRY = np.dtype(
    [("count", "f8")]
    + [(name, "f8", LANES) for name in ("mean", "variance", "previous")]
    + [(name, "f8", EFFECTS) for name in ("up", "down")]
    + [("shift", "f8", CAUSES)]
)
TOTAL = np.dtype(
    [(name, "f8") for name in ("writes", "entries", "count", "alarms")]
    + [(name, "f8", LANES) for name in ("mean", "variance")]
)


@inlined
def _find(tags: np.ndarray, key: int, now: int, capacity: int) -> int:
    """The key's tag. A new key takes that of the smallest group in its set."""
    bits = mix(np.uint64(key) + GOLDEN)
    first = np.int64(bits & np.uint64(len(tags) // WAYS - 1)) * WAYS
    for way in range(first, first + WAYS):
        if tags[way].key == key and tags[way].rows > 0:
            return way
    weakest, least = first, np.inf
    for way in range(first, first + WAYS):
        rows = tags[way].rows * (now - tags[way].seen < capacity)
        if rows < least:
            weakest, least = way, rows
    tags[weakest].key, tags[weakest].rows = key, 0.0
    return weakest


@kernel
def choose(
    tags: np.ndarray,
    totals: np.ndarray,
    keys: np.ndarray,
    partitions: np.ndarray,
    capacity: int,
    stride: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count each row to its group. Returns the rows to test, their tags and the rows before.

    A group's first row is skipped, so that rows which are all different cost little.
    """
    chosen, ways = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    before, count = np.empty(len(keys)), 0
    for i in range(len(keys)):
        total, own = totals[partitions[i]], tags[partitions[i]]
        total.writes += 1
        now = np.int64(total.writes)
        way = _find(own, keys[i], now, capacity)
        tag = own[way]
        # Without knowing which rows were overwritten, take the group's fair share.
        rows = tag.rows / (1 + (now - tag.seen) / capacity) if now > capacity else tag.rows
        if rows == 0:
            tag.entry = -abs(tag.entry)  # What its entry holds is of another group.
        elif stride == 1 or rows < UNSKIPPED or mix(np.uint64(now)) % np.uint64(stride) == 0:
            chosen[count], ways[count], before[count] = i, way, rows
            count += 1
        tag.rows, tag.seen = rows + 1, now
    return chosen[:count], ways[:count], before[:count]


@inlined
def _evidence(entry: np.record, total: np.record, sketch: np.ndarray) -> float:
    """Add a row to the sums, and return the largest."""
    excuse = 0.0
    for cause in range(CAUSES):
        deviation = _deviation(entry, total, sketch, EFFECTS + cause)
        entry.shift[cause] += TRACKING * (deviation - entry.shift[cause])
        excuse = max(excuse, abs(entry.shift[cause]))
    largest = 0.0
    for lane in range(EFFECTS):
        # Effects may move as far as their causes have: that is a new policy, not a new world.
        deviation, allowed = _deviation(entry, total, sketch, lane), EXCUSED * excuse
        rise, fall = min(deviation - allowed, CLIP), min(-deviation - allowed, CLIP)
        entry.up[lane] = max(entry.up[lane] + max(rise, -CLIP) - SLACK, 0.0)
        entry.down[lane] = max(entry.down[lane] + max(fall, -CLIP) - SLACK, 0.0)
        largest = max(largest, entry.up[lane], entry.down[lane])
    return largest


@inlined
def _deviation(entry: np.record, total: np.record, sketch: np.ndarray, lane: int) -> float:
    # The last term keeps rounding in float32 rows from passing for a change.
    floor = MATERIAL**2 * total.variance[lane] + 1e-12 * total.mean[lane] ** 2 + 1e-200
    return (sketch[lane] - entry.mean[lane]) / np.sqrt(entry.variance[lane] + floor)


@inlined
def _learn(entry: np.record, sketch: np.ndarray) -> None:
    """The variance is from successive differences, so a drift does not pass for noise."""
    if entry.count == 0:
        for lane in range(LANES):
            entry.mean[lane], entry.previous[lane], entry.variance[lane] = 0.0, sketch[lane], 0.0
        for lane in range(EFFECTS):
            entry.up[lane] = entry.down[lane] = entry.shift[lane] = 0.0
    entry.count += 1
    share, share_of_steps = 1 / entry.count, 1 / max(entry.count - 1, 1)
    for lane in range(LANES):
        step = sketch[lane] - entry.previous[lane]
        entry.variance[lane] += (step * step / 2 - entry.variance[lane]) * share_of_steps
        entry.mean[lane] += (sketch[lane] - entry.mean[lane]) * share
        entry.previous[lane] = sketch[lane]


@kernel
def test(
    tags: np.ndarray,
    entries: np.ndarray,
    totals: np.ndarray,
    keys: np.ndarray,
    partitions: np.ndarray,
    capacity: int,
    chosen: tuple[np.ndarray, np.ndarray, np.ndarray],
    sketches: np.ndarray,
) -> np.ndarray:
    """For each row, the decay that it adds to the rows of its group that came before it."""
    fades = np.zeros(len(keys))
    for number, i in enumerate(chosen[0]):
        total, tag = totals[partitions[i]], tags[partitions[i], chosen[1][number]]
        if tag.key != keys[i]:  # A later row of this write has taken the tag.
            continue
        if tag.entry == 0:
            total.entries += 1
            tag.entry = -np.int64(total.entries)
        entry, sketch = entries[partitions[i], abs(tag.entry) - 1], sketches[number]
        if tag.entry < 0:
            tag.entry, entry.count = -tag.entry, 0.0
        total.count += 1
        for lane in range(LANES):
            gap = sketch[lane] - total.mean[lane]
            total.mean[lane] += gap / total.count
            square = gap * (sketch[lane] - total.mean[lane])
            total.variance[lane] += (square - total.variance[lane]) / total.count
        if entry.count >= UNTESTED:
            rows = max(min(chosen[2][number], tag.rows), 1.0)
            if _evidence(entry, total, sketch) > THRESHOLD + THRESHOLD_GROWTH * np.log(rows):
                left = LEFT + ALONE * min(rows / min(total.writes, capacity), 1.0) ** 3
                fades[i] = max(np.log(rows / left), 0.0)
                tag.rows = max(tag.rows - rows, 1.0) + min(left, rows)
                total.alarms += 1
                entry.count = 0.0
        _learn(entry, sketch)
    return fades
