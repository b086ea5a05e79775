"""What one group's outcomes have been in one lane, and the tests that a new outcome enters.

The first CUTS distinct values cut the line. Each has a bin, and so has each gap around them:

    bin      0   1   2   3   4  ...  13   14
           ------|-------|------ ... -|------
               cuts[0] cuts[1]      cuts[6]

So one kind of test serves categories and real numbers, and an outlier is just one more count.
"""

import numpy as np

from rb_torchrl.jit import routine

CUTS = 7
BINS = 2 * CUTS + 1
# Counts are halved when one would pass this, so a histogram follows a slow drift of the policy.
FULL = 255
# What each row's evidence is docked, in nats, so that a slight difference never adds up.
SLACK = 0.15
# With less evidence than this, an outcome that has been seen before may be from before a change.
DOUBTFUL = 3.0

HISTOGRAM = np.dtype(
    [
        ("began", "i8"),  # The first serial that the evidence speaks for.
        ("evidence", "f4"),
        ("cuts", "f4", CUTS),
        ("used", "u1"),  # How many cuts there are.
        ("settled", "u1", BINS),  # The rows up to when the evidence was last 0.
        ("recent", "u1", BINS),  # The rows since.
    ],
    align=True,
)


@routine
def bin_of(histogram: np.record, value: float) -> int:
    found = 0
    for i in range(histogram.used):
        found += (value >= histogram.cuts[i]) + (value > histogram.cuts[i])
    return found


@routine
def clear(histogram: np.record) -> None:
    histogram.used = histogram.evidence = 0
    for i in range(BINS):
        histogram.settled[i] = histogram.recent[i] = 0


@routine
def _cut_at(histogram: np.record, gap: int, value: float) -> None:
    """Give `value` a bin. The gaps are empty for as long as there are cuts to spare."""
    for i in range(histogram.used, gap // 2, -1):
        histogram.cuts[i] = histogram.cuts[i - 1]
        histogram.settled[2 * i + 1] = histogram.settled[2 * i - 1]
        histogram.recent[2 * i + 1] = histogram.recent[2 * i - 1]
    histogram.cuts[gap // 2] = value
    histogram.settled[gap + 1] = histogram.recent[gap + 1] = 0
    histogram.used += 1


@routine
def _total(counts: np.ndarray) -> int:
    total = 0
    for i in range(BINS):
        total += counts[i]
    return total


@routine
def _add(counts: np.ndarray, where: int, rows: int) -> None:
    """Halving rounds up, so an outcome that has been seen is never forgotten."""
    if counts[where] + rows > FULL:
        for i in range(BINS):
            counts[i] -= counts[i] // 2
    counts[where] = min(counts[where] + rows, FULL)


@routine
def weigh_change(histogram: np.record, value: float, serial: int) -> bool:
    """Count a row, and say whether it raised a doubt where there was none.

    The evidence is a CUSUM (Page, 1954) of the log Bayes factor between two accounts: that the
    recent rows have a distribution of their own, and that they share the settled rows'.
    """
    where = bin_of(histogram, value)
    if where % 2 == 0 and histogram.used < CUTS:
        _cut_at(histogram, where, value)
        where += 1
    settled, recent = histogram.settled, histogram.recent
    calm, rows = histogram.evidence == 0, _total(recent)
    shared = (settled[where] + recent[where] + 1 / BINS) / (_total(settled) + rows + 1)
    own = (recent[where] + 1 / BINS + shared) / (rows + 2)
    if settled[where] and histogram.evidence < DOUBTFUL:
        histogram.began = serial + 1
    elif calm:
        histogram.began = serial
    histogram.evidence = max(histogram.evidence + np.log(own / shared) - SLACK, 0.0)
    _add(recent, where, 1)
    if histogram.evidence == 0:
        for i in range(BINS):
            if recent[i]:
                _add(settled, i, np.int64(recent[i]))
                recent[i] = 0
    return calm and histogram.evidence > 0


@routine
def weigh_return(histogram: np.record, value: float, serial: int) -> None:
    """The same CUSUM in reverse, for a histogram that `recent` rows have displaced."""
    where, settled, recent = bin_of(histogram, value), histogram.settled, histogram.recent
    old = (settled[where] + 1 / BINS) / (_total(settled) + 1)
    new = (recent[where] + 1 / BINS) / (_total(recent) + 1)
    ratio = old / new if settled[where] else min(old / new, 1 / BINS)
    if histogram.evidence == 0 or (recent[where] and histogram.evidence < DOUBTFUL):
        histogram.began = serial + (recent[where] > 0)
    histogram.evidence = max(histogram.evidence + np.log(ratio) - SLACK, 0.0)
    if histogram.evidence == 0:
        _add(recent, where, 1)


@routine
def strangeness(histogram: np.record, value: float) -> float:
    """The chance that `value` is in the outer half of its group, if ties are broken at random.

    Its mean is exactly 1/2 if the group's rows could have come in any order. It is -1 if there
    are too few rows for any outcome to stand out.
    """
    where, settled, recent = bin_of(histogram, value), histogram.settled, histogram.recent
    rows = _total(settled) + _total(recent) + 1
    if rows < 3 or (rows == 3 and histogram.used + (where % 2 == 0) == 3):
        return -1.0
    # A bin's depth is the number of rows from it to the nearer end, its own included.
    depth, outer, tied = 0, 0, 0
    for second_pass in range(2):
        below = 0
        for i in range(BINS):
            count = np.int64(settled[i]) + np.int64(recent[i]) + (i == where)
            own = min(below + count, rows - below)
            below += count
            if second_pass:
                outer += count * (own < depth)
                tied += count * (own == depth)
            elif i == where:
                depth = own
    return min(max((rows / 2 - outer) / tied, 0.0), 1.0)
