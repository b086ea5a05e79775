"""The test for a change: a two-sided CUSUM on each effect of each watched group."""

import numpy as np

from rb_torchrl.jit import inlined
from rb_torchrl.replay.layout import (
    MOVING_STATE,
    NEXT_STATE,
    REWARD,
    Layout,
    pooled_at,
    row_address,
)

# A row's sketch is its effects (reward, change of state), then its causes (state, action).
EFFECTS, CAUSES = 8, 8
LANES = EFFECTS + CAUSES
# One row counts for at most this many deviations, so an outlier alone proves nothing.
CLIP = 3.0
# Deviations of each row that are put down to noise.
SLACK = 0.5
# A variance from few rows is often too small: from this many, it counts double.
DOUBT = 8.0
# A shift must be material: a group's spread counts as at least this share of all rows' spread.
MATERIAL = 0.05
# How fast the estimate of a shift in the causes follows them, and how much of it is excused.
TRACKING, EXCUSED = 1 / 3, 1.0

MOMENTS = [("count", "f8"), ("centre", "f8", LANES), ("variance", "f8", LANES)]
ENTRY = np.dtype(
    [
        *MOMENTS,
        ("previous", "f8", LANES),
        ("up", "f8", EFFECTS),
        ("down", "f8", EFFECTS),
        ("shift", "f8", CAUSES),
        ("evidence", "f8"),
    ]
)


@inlined
def sketch_row(layout: Layout, i: int, sketch: np.ndarray) -> None:
    """Fold a row into lanes. Up to 7 state variables keep a lane each, whatever their scales."""
    for lane in range(LANES):
        sketch[lane] = 0.0
    for field in range(len(layout.specs)):
        spec, row = layout.specs[field], row_address(layout, field, i)
        for column in range(spec.stop - spec.start):
            value = pooled_at(layout, row, spec.kind, spec.start + column)
            if value == 0:
                continue
            if spec.role == REWARD:
                sketch[0] += value
            if spec.role == NEXT_STATE:
                _fold(sketch, 1, EFFECTS - 1, spec.effect + column, value)
            if spec.role == MOVING_STATE:
                _fold(sketch, 1, EFFECTS - 1, spec.effect + column, -value)
            if spec.role < NEXT_STATE:
                _fold(sketch, EFFECTS, CAUSES, spec.cause + column, value)


@inlined
def _fold(sketch: np.ndarray, first: int, lanes: int, column: int, value: float) -> None:
    # Columns that share a lane get different factors, so that one-hot rows stay distinct.
    lane = np.uint64(first) + np.uint64(column) % np.uint64(lanes)
    sketch[lane] += value * (1 + (column * 40503 & 65535) / 65536)


@inlined
def _deviation(entry: np.record, overall: np.record, sketch: np.ndarray, lane: int) -> float:
    # The second term keeps rounding in float32 rows from passing for a change.
    floor = MATERIAL**2 * overall.variance[lane] + 1e-12 * overall.centre[lane] ** 2 + 1e-200
    variance = entry.variance[lane] * (1 + DOUBT / entry.count)
    return (sketch[lane] - entry.centre[lane]) / np.sqrt(variance + floor)


@inlined
def weigh(entry: np.record, overall: np.record, sketch: np.ndarray) -> float:
    """Add a row to its group's evidence, and return its largest unexcused deviation."""
    excuse = surprise = entry.evidence = 0.0
    for cause in range(CAUSES):
        deviation = _deviation(entry, overall, sketch, EFFECTS + cause)
        entry.shift[cause] += TRACKING * (deviation - entry.shift[cause])
        # Effects may move as far as their causes have: that is a new policy, not a new world.
        excuse = max(excuse, EXCUSED * abs(entry.shift[cause]))
    for lane in range(EFFECTS):
        deviation = _deviation(entry, overall, sketch, lane)
        rise, fall = deviation - excuse, -deviation - excuse
        entry.up[lane] = max(entry.up[lane] + max(min(rise, CLIP), -CLIP) - SLACK, 0.0)
        entry.down[lane] = max(entry.down[lane] + max(min(fall, CLIP), -CLIP) - SLACK, 0.0)
        entry.evidence = max(entry.evidence, entry.up[lane], entry.down[lane])
        surprise = max(surprise, rise, fall)
    return surprise


@inlined
def is_coarse(entry: np.record) -> bool:
    """Whether the group's rows differ in state or action, and so speak for their neighbours."""
    spread = 0.0
    for lane in range(EFFECTS, LANES):
        spread += entry.variance[lane]
    return spread > 0


@inlined
def learn(entry: np.record, sketch: np.ndarray) -> None:
    """The variance is from successive differences, so that a drift does not pass for noise."""
    if entry.count == 0:
        for lane in range(LANES):
            entry.centre[lane], entry.previous[lane], entry.variance[lane] = 0.0, sketch[lane], 0.0
        for lane in range(EFFECTS):
            entry.up[lane] = entry.down[lane] = entry.shift[lane] = entry.evidence = 0.0
    entry.count += 1
    share, share_of_steps = 1 / entry.count, 1 / max(entry.count - 1, 1)
    for lane in range(LANES):
        step = sketch[lane] - entry.previous[lane]
        entry.variance[lane] += (step * step / 2 - entry.variance[lane]) * share_of_steps
        entry.centre[lane] += (sketch[lane] - entry.centre[lane]) * share
        entry.previous[lane] = sketch[lane]


@inlined
def learn_overall(overall: np.record, sketch: np.ndarray) -> None:
    overall.count += 1
    share = 1 / overall.count
    for lane in range(LANES):
        gap = sketch[lane] - overall.centre[lane]
        overall.centre[lane] += gap * share
        square = gap * (sketch[lane] - overall.centre[lane])
        overall.variance[lane] += (square - overall.variance[lane]) * share
