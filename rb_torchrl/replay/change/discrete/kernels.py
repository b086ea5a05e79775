"""The loops over new rows: finding their groups, testing each group, and polling all groups."""

import numpy as np

from rb_torchrl.jit import kernel, routine
from rb_torchrl.replay.change.discrete import histograms

# A key lies within this many slots of its hash.
PROBES = 16
# A group has changed when its evidence passes MARGIN + log(doubts since the last change), a doubt
# being evidence that rose past DOUBTFUL and fell back. So a world without noise is judged quickly,
# and a noisy one's false alarms grow only with the log of time.
MARGIN = 8.0
# How many of a group's earlier histograms are tested for a return.
EARLIER = 3
# A group's vote is 1/2 on average if it is unchanged, and 1 if it has changed. So these are the
# mean votes where 60% and 40% of the groups have changed.
MOSTLY_CHANGED, MOSTLY_UNCHANGED = 0.8, 0.7
# The lead that carries a poll. Tossed coins reach it once in e^20 tries.
LEAD = 6.0
# A poll also needs this many voters, and one more for each row whose group has voted, up to
# MOST_VOTERS: an agent that keeps to a few groups says little of the others.
VOTERS, MOST_VOTERS = 96, 256
# A poll starts again after this many rows with no new voter.
PATIENCE = 128

GROUP = np.dtype(
    [
        ("earlier", "i8"),  # The first of its retired histograms, or -1.
        ("voted", "i8", 3),  # For each lane, the last poll that it voted in.
    ]
)
RETIRED = np.dtype(
    [
        ("key", "i8"),
        ("earlier", "i8"),
        ("lane", "i8"),  # The lane that showed the change.
        ("version", "i8"),
    ]
)
POLL = np.dtype(
    [(name, "i8") for name in ("began", "voters", "repeats", "idle")] + [("lead", "f8")]
)
COUNTS = np.dtype([(name, "i8") for name in ("groups", "retired", "doubts", "suspected")])


@routine
def _slot_of(keys: np.ndarray, key: int) -> int:
    """The key's slot, or else an empty one, or else -1."""
    for probe in range(PROBES):
        slot = ((key >> 1) + probe) & (len(keys) - 1)
        if keys[slot] == key or keys[slot] == 0:
            return slot
    return -1


@kernel
def find(table: np.ndarray, keys: np.ndarray, slots: np.ndarray, insert: bool) -> None:
    """Write each key's slot, or -1. With `insert`, a new key takes an empty slot."""
    for i in range(len(keys)):
        slot = _slot_of(table, keys[i])
        if slot >= 0 and insert:
            table[slot] = keys[i]
        slots[i] = slot if slot >= 0 and table[slot] == keys[i] else -1


@routine
def _admit(table: np.ndarray, claims: np.ndarray, key: int) -> int:
    slot = _slot_of(table, key)
    if slot < 0:
        for probe in range(PROBES):
            other = ((key >> 1) + probe) & (len(table) - 1)
            if slot < 0 or claims[other] < claims[slot]:
                slot = other
    return slot


@kernel
def test_groups(
    table: np.ndarray,
    claims: np.ndarray,
    groups: np.ndarray,
    present: np.ndarray,
    retired: np.ndarray,
    past: np.ndarray,
    novelty: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    serials: np.ndarray,
) -> int:
    """Count rows until one takes some evidence past the threshold. Returns its index, or -1."""
    count = counts[0]
    for i in range(len(keys)):
        slot = _admit(table, claims, keys[i])
        group, known = groups[slot], table[slot] == keys[i]
        if not known:
            count.groups += table[slot] == 0
            table[slot], group.earlier = keys[i], -1
        # A group that has come twice outlasts several tablefuls of those that never do.
        claims[slot] = serials[i] + known * 8 * len(table)
        most = 0.0
        for lane in range(values.shape[1]):
            histogram = present[slot, lane]
            if not known:
                histograms.clear(histogram)
            before = histogram.evidence
            histograms.weigh_change(histogram, values[i, lane], serials[i], novelty[lane])
            count.doubts += before >= histograms.DOUBTFUL > histogram.evidence
            if histogram.evidence > before:
                most = max(most, histogram.evidence)
        link = group.earlier
        for _ in range(EARLIER):
            if link < 0 or retired[link].key != keys[i]:
                break
            histogram = past[link, retired[link].lane]
            histograms.weigh_return(histogram, values[i, retired[link].lane], serials[i])
            most, link = max(most, histogram.evidence), retired[link].earlier
        if most > MARGIN / 2:
            threshold = MARGIN + np.log(count.doubts + 1)
            if most > threshold / 2:
                count.suspected = serials[i]
            if most > threshold:
                count.doubts = 0
                return i
    return -1


@kernel
def poll_groups(
    table: np.ndarray,
    groups: np.ndarray,
    present: np.ndarray,
    polls: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    serials: np.ndarray,
    returning: int,
    quorum: int,
) -> int:
    """Let each group vote once in each lane's poll, a CUSUM of votes.

    The question is whether most groups have changed or, in lane `returning` if that is not -1,
    whether most are as the table has them. Returns `row * lanes + lane` if one is carried, or -1.
    """
    lanes = values.shape[1]
    for i in range(len(keys)):
        slot = _slot_of(table, keys[i])
        # A group that has changed on its own is left to its own tests, which know its past.
        if slot < 0 or table[slot] == 0 or groups[slot].earlier >= 0:
            continue
        for lane in range(lanes):
            poll = polls[lane]
            if returning >= 0 and lane != returning:
                continue
            if poll.lead > 0 and groups[slot].voted[lane] == poll.began:
                poll.repeats, poll.idle = poll.repeats + 1, poll.idle + 1
                if poll.idle > PATIENCE:
                    poll.lead = 0.0
                continue
            vote = histograms.strangeness(present[slot, lane], values[i, lane])
            if vote < 0:
                continue
            if poll.lead == 0:
                poll.began, poll.voters, poll.repeats = serials[i], 0, 0
            step = vote - MOSTLY_CHANGED if returning < 0 else MOSTLY_UNCHANGED - vote
            poll.lead, poll.voters, poll.idle = max(poll.lead + step, 0.0), poll.voters + 1, 0
            groups[slot].voted[lane] = poll.began
            if poll.lead > LEAD and poll.voters >= min(VOTERS + poll.repeats, MOST_VOTERS, quorum):
                return i * lanes + lane
    return -1
