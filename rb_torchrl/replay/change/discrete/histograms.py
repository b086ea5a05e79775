"""What one group's outcomes have been in one lane, and the tests that a new outcome enters.

The first CUTS distinct values cut the line. Each has a bin, and so has each gap around them. Values
beyond the cuts by more than their whole range have two more:

    bin   0 :  1   2   3   4  ...  12   13  : 14
         ---:------|-------|--- ... -|------:---
                cuts[0] cuts[1]   cuts[5]

So one kind of test serves categories and real numbers, and an outlier is just one more count.
"""

import numpy as np

from rb_torchrl.jit import routine

CUTS = 6
BINS = 2 * CUTS + 3
# Counts are halved when one would pass this, so a histogram follows a slow drift of the policy.
FULL = 127
# What each row's evidence is docked, in nats, so that a slight difference never adds up.
SLACK = 0.15
# More for an outcome that has had this share of the rows, since a policy can make it more common.
COMMON, COMMON_SLACK = 0.15, 0.35
# With less evidence than this, an outcome that has been seen before may be from before a change.
DOUBTFUL = 3.0
# A run of one outcome is kept apart for a while, though the evidence is against it at first.
HOPELESS = -1.0
# How many second outcomes are imagined before any are seen.
TRUST = 2.0

# Of groups with one outcome so far: how many turned out noisy, and how many would if all were.
NOVELTY = np.dtype([("found", "f8"), ("expected", "f8")])
HISTOGRAM = np.dtype(
    [
        ("began", "i8"),  # The first serial that the evidence speaks for.
        ("evidence", "f4"),
        ("cuts", "f4", CUTS),
        ("streak", "u1"),  # Once retired: the rows that the evidence is from.
        ("second", "u1"),  # 1 while a group that had one outcome keeps to a second.
        ("used", "u1"),  # How many cuts there are.
        ("settled", "u1", BINS),  # The rows from before the evidence began.
        ("recent", "u1", BINS),  # The rows since.
    ],
    align=True,
)


@routine
def bin_of(histogram: np.record, value: float) -> int:
    cuts, found = histogram.cuts, 1
    for i in range(histogram.used):
        found += (value >= cuts[i]) + (value > cuts[i])
    if histogram.used == CUTS:
        least, most = cuts[0], cuts[CUTS - 1]
        found += (value - most > most - least) - (least - value > most - least)
    return found


@routine
def clear(histogram: np.record) -> None:
    histogram.used = histogram.second = histogram.evidence = 0
    for i in range(BINS):
        histogram.settled[i] = histogram.recent[i] = 0


@routine
def _cut_at(histogram: np.record, gap: int, value: float) -> None:
    """Give `value` a bin. The gaps are empty for as long as there are cuts to spare."""
    for i in range(histogram.used, gap // 2, -1):
        histogram.cuts[i] = histogram.cuts[i - 1]
        histogram.settled[2 * i + 2] = histogram.settled[2 * i]
        histogram.recent[2 * i + 2] = histogram.recent[2 * i]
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
def _kinds(histogram: np.record) -> int:
    kinds = 0
    for i in range(BINS):
        kinds += (histogram.settled[i] | histogram.recent[i]) > 0
    return kinds


@routine
def _add(counts: np.ndarray, where: int, rows: int) -> None:
    """Halving rounds up, so an outcome that has been seen is never forgotten."""
    if counts[where] + rows > FULL:
        for i in range(BINS):
            counts[i] -= counts[i] // 2
    counts[where] = min(counts[where] + rows, FULL)


@routine
def _settle(histogram: np.record) -> None:
    for i in range(BINS):
        if histogram.recent[i]:
            _add(histogram.settled, i, np.int64(histogram.recent[i]))
            histogram.recent[i] = 0
    histogram.evidence = 0


@routine
def weigh_change(histogram: np.record, value: float, serial: int, novelty: np.record) -> None:
    """Count a row, and add it to the evidence that its group has changed.

    That is a CUSUM (Page, 1954) of the log Bayes factor between two accounts: that the recent rows
    have a distribution of their own, and that they share the settled rows'.
    """
    where, settled, recent = bin_of(histogram, value), histogram.settled, histogram.recent
    if where % 2 and histogram.used < CUTS:
        _cut_at(histogram, where, value)
        where += 1
    if histogram.evidence <= 0 and (recent[where] == 0 or histogram.evidence < HOPELESS):
        _settle(histogram)
    if settled[where] and histogram.evidence < DOUBTFUL:
        histogram.began = serial + 1
    elif histogram.evidence <= 0:
        histogram.began = serial
    kinds = _kinds(histogram)
    rows, seen = _total(settled) + _total(recent), np.int64(settled[where]) + recent[where]
    # A new outcome counts as seen once, or less if groups with one outcome seldom turn out noisy.
    unseen = 1.0
    if histogram.second and (settled[where] or not seen):
        histogram.second, novelty.found = 0, novelty.found + 1
    if kinds == 1:
        unseen = min((novelty.found + TRUST) / (novelty.expected + TRUST), 1.0)
        histogram.second, novelty.expected = not seen, novelty.expected + 1 / (rows + 1)
    common = settled[where] > COMMON * _total(settled)
    shared = (seen if seen else unseen) / (rows + unseen)
    own = (recent[where] + 1 / (kinds + 1) + shared) / (_total(recent) + 2)
    histogram.evidence += np.log(own / shared) - (COMMON_SLACK if common else SLACK)
    _add(recent, where, 1)


@routine
def weigh_return(histogram: np.record, value: float, serial: int) -> None:
    """The same CUSUM in reverse, for a histogram that `recent` rows have displaced."""
    where, settled, recent = bin_of(histogram, value), histogram.settled, histogram.recent
    old = settled[where] / (_total(settled) + 1)
    new = (recent[where] + 1 / (_kinds(histogram) + 1)) / (_total(recent) + 1)
    ratio = old / new if settled[where] else 1 / BINS
    if histogram.evidence == 0 or (recent[where] and histogram.evidence < DOUBTFUL):
        histogram.began = serial + (recent[where] > 0)
    histogram.evidence = max(histogram.evidence + np.log(ratio), 0.0)
    histogram.streak = min(histogram.streak + 1, FULL) * (histogram.evidence > 0)
    _add(recent, where, 1)
    # A few odd rows can never be refuted strongly. It is enough to outnumber them two to one.
    if 3 * histogram.streak >= 2 * _total(recent):
        histogram.evidence = np.inf


@routine
def strangeness(histogram: np.record, value: float) -> float:
    """The chance that `value` is in the outer half of its group, if ties are broken at random.

    Its mean is exactly 1/2 if the group's rows could have come in any order. It is -1 if there
    are too few rows for any outcome to stand out.
    """
    where, settled, recent = bin_of(histogram, value), histogram.settled, histogram.recent
    rows = _total(settled) + _total(recent) + 1
    if rows < 3 or (rows == 3 and histogram.used + where % 2 == 3):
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
