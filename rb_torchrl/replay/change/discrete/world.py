"""One world as its groups have shown it, with the changes that single groups have had in it."""

from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.replay.change.discrete import kernels
from rb_torchrl.replay.change.discrete.histograms import DOUBTFUL, HISTOGRAM, NOVELTY
from rb_torchrl.replay.change.discrete.summaries import CAUSE, MOVE
from rb_torchrl.replay.change.discrete.versions import REMEMBERED, SPAN, Versions

# The table of groups doubles from the first size to the second, which takes 13 MB.
FEWEST_SLOTS, MOST_SLOTS = 256, 65_536
# The doubts that a world starts with, since its first change is less likely than a second.
FIRST_DOUBTS = 250
# Outcomes prove nothing if the causes have moved too, with this share of their evidence.
EXCUSE = 1 / 3
# A group that changes takes an earlier version if there is this much evidence for it.
FAIR = 2.0
# A histogram of this many rows that does not object to some others is of their version.
CONVINCING = 32
# A version that gave this many rows was no false alarm, and no wrong guess.
LASTING = 8
# This share of the groups speaks for all of them, unless that is only a few.
QUORUM, FEWEST_GROUPS = 2 / 3, 8
# Fewer, so that a world that could be left can also return.
QUORUM_TO_RETURN = 1 / 2

ARRAYS = {
    "table": np.dtype("i8"),  # By slot: the group's key, or 0.
    "claims": np.dtype("i8"),  # By slot: the weakest gives way when there is no room.
    "groups": kernels.GROUP,  # By slot.
    "present": HISTOGRAM,  # By slot and lane.
    "retired": kernels.RETIRED,  # A ring, linked into a list for each group.
    "past": HISTOGRAM,  # By place in that ring, and lane.
    "polls": kernels.POLL,  # By lane.
    "novelty": NOVELTY,  # By lane.
    "counts": kernels.COUNTS,
}


class Alarm(NamedTuple):
    began: int  # The change's first serial.
    row: int  # Which of the rows given completed the evidence.
    lane: int
    novel: bool = False  # Whether a group has outcomes that it never had before,
    slips: bool = False  # and whether they are moves, which were noisy.


class World:
    def __init__(self, name: int, lanes: int) -> None:
        self.name = name
        self.left_in = -1  # The lane that showed that this world had ended, if it has.
        self.versions = Versions()
        self.table, self.claims = np.zeros((2, FEWEST_SLOTS), np.int64)
        self.groups = np.zeros(FEWEST_SLOTS, kernels.GROUP)
        self.present = np.zeros((FEWEST_SLOTS, lanes), HISTOGRAM)
        self.retired, self.past = np.zeros(0, kernels.RETIRED), np.zeros((0, lanes), HISTOGRAM)
        self.polls, self.novelty = np.zeros(lanes, kernels.POLL), np.zeros(lanes, NOVELTY)
        self.counts = np.zeros(1, kernels.COUNTS)
        self.counts["doubts"] = FIRST_DOUBTS

    @property
    def size(self) -> int:
        """The number of groups."""
        return int(self.counts["groups"][0])

    @property
    def has_changed(self) -> bool:
        """Whether any single group ever has."""
        return len(self.retired) > 0

    @property
    def suspected(self) -> int:
        """The last serial at which some group was half way to a change."""
        return int(self.counts["suspected"][0])

    # All groups together

    def poll(self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray) -> Alarm | None:
        """Whether these rows show that this world has ended or, if it had, that it is back."""
        arrays = self.table, self.groups, self.present, self.polls
        quorum = int(self.size * (QUORUM if self.left_in < 0 else QUORUM_TO_RETURN))
        found = kernels.poll_groups(*arrays, keys, values, serials, self.left_in, quorum)
        if found < 0:
            return None
        row, lane = divmod(found, len(self.polls))
        leads = self.polls["lead"].copy()
        self.polls["lead"] = 0
        return None if _excused(leads, lane) else Alarm(int(self.polls["began"][lane]), row, lane)

    def leave(self, alarm: Alarm) -> None:
        """Unlearn the rows since the change began, which were of another world."""
        self.left_in, spans = alarm.lane, self.versions.spans
        for key, start, _ in spans[spans["start"] >= alarm.began][::-1].tolist():
            slot, version = self._slot(key), self.versions.of(key, start - 1)
            if (link := self._link_to(slot, key, version)) is not None:
                self._reinstate(slot, key, link)
        self.versions = Versions(spans[spans["start"] < alarm.began])
        self.present["recent"][self.present["began"] >= alarm.began] = 0
        self.present["evidence"] = 0

    # Single groups

    def test(self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray) -> list[Alarm]:
        """Learn from rows, and say which groups they show to have changed."""
        while 2 * (self.size + len(keys)) > len(self.table) < MOST_SLOTS:
            self._grow()
        alarms: list[Alarm] = []
        start = 0
        while True:
            arrays = self.table, self.claims, self.groups, self.present, self.retired, self.past
            rest = keys[start:], values[start:], serials[start:]
            found = kernels.test_groups(*arrays, self.novelty, self.counts, *rest)
            if found < 0:
                return alarms
            row, start = start + found, start + found + 1
            if alarm := self._change(int(keys[row]), int(serials[row]), row):
                alarms.append(alarm)

    def verdicts(self, keys: np.ndarray, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.versions.verdicts(keys, serials, max(QUORUM * self.size, FEWEST_GROUPS))

    def _change(self, key: int, now: int, row: int) -> Alarm | None:
        """Give a group an earlier version if there is fair evidence for one, or else a new one."""
        slot = self._slot(key)
        present, links = self.present[slot].copy(), self._earlier(slot, key)
        evidence, lanes = present["evidence"], self.retired["lane"][links]
        returns = self.past[links, lanes]
        if links and returns["evidence"].max() >= FAIR:
            best = returns["evidence"].argmax()
            link, lane, began = links[best], int(lanes[best]), int(returns["began"][best])
            version = int(self.retired["version"][link])
            if int(returns["recent"][best].sum()) - int(returns["streak"][best]) >= LASTING:
                self._bring_back(self.versions.companions(key), now)
            self._reinstate(slot, key, link)
            known = present["settled"][lane].sum() >= CONVINCING
            if known and evidence[lane] <= 0:
                version = self.versions.merge(key, version)
            elif known or evidence[lane] >= DOUBTFUL:
                self._retire(slot, key, lane, present)
            self.versions.begin(key, began, version)
            return Alarm(began, row, lane)
        lane, self.present[slot] = int(evidence.argmax()), 0
        if _excused(evidence, lane):
            return None
        began, noisy = int(present["began"][lane]), np.count_nonzero(present["settled"][lane]) > 1
        self._retire(slot, key, lane, present)
        self.versions.begin(key, began, version=now)
        return Alarm(began, row, lane, novel=True, slips=bool(noisy and lane == MOVE))

    def _bring_back(self, groups: list[tuple[int, int]], now: int) -> None:
        """Guess that some groups have these versions again. If not, their next rows say so."""
        for key, version in groups:
            slot = self._slot(key)
            if (link := self._link_to(slot, key, version)) is not None:
                present, lane = self.present[slot].copy(), int(self.retired["lane"][link])
                self._reinstate(slot, key, link)
                # The guess weighs as much as a few rows of another outcome, so one slip leaves it.
                present["recent"] = 0
                present["recent"][:, 0] = LASTING - 2
                self._retire(slot, key, lane, present)
                self.versions.begin(key, now, version)

    def _link_to(self, slot: int, key: int, version: int) -> int | None:
        """Where a group's histograms of an earlier version are, if they have been kept."""
        links = self._earlier(slot, key)
        return next((link for link in links if self.retired["version"][link] == version), None)

    def _retire(self, slot: int, key: int, lane: int, histograms: np.ndarray) -> None:
        """Keep the histograms of the group's present version, to be tested for a return."""
        link = int(self.counts["retired"][0]) % REMEMBERED
        self.counts["retired"] += 1
        if link == len(self.retired):
            self.retired, self.past = _doubled(self.retired), _doubled(self.past)
        self.retired[link] = key, self.groups["earlier"][slot], lane, self.versions.of(key)
        self.past[link], self.groups["earlier"][slot] = histograms, link
        self.past["evidence"][link] = self.past["streak"][link] = 0

    def _reinstate(self, slot: int, key: int, link: int) -> None:
        """Make retired histograms the group's present ones again."""
        others = [other for other in self._earlier(slot, key) if other != link]
        self.groups["earlier"][slot], *following = [*others, -1]
        self.retired["earlier"][others] = following
        self.present[slot] = self.past[link]
        for name in ("recent", "evidence", "second"):
            self.present[name][slot] = 0

    def _earlier(self, slot: int, key: int) -> list[int]:
        """Where the group's retired histograms are, the newest first."""
        links: list[int] = []
        link = self.groups["earlier"][slot] if slot >= 0 else -1
        while link >= 0 and self.retired["key"][link] == key and len(links) < kernels.EARLIER:
            links.append(int(link))
            link = self.retired["earlier"][link]
        return links

    # The table

    def _slot(self, key: int) -> int:
        slots = np.empty(1, np.int64)
        kernels.find(self.table, np.array([key]), slots, False)
        return int(slots[0])

    def _grow(self) -> None:
        old = np.flatnonzero(self.table)
        keys, new = self.table[old], np.empty(len(old), np.int64)
        self.table = np.zeros(2 * len(self.table), np.int64)
        kernels.find(self.table, keys, new, True)
        for name in ("claims", "groups", "present"):
            array = getattr(self, name)
            grown = np.zeros((len(self.table), *array.shape[1:]), array.dtype)
            _words(grown)[new[new >= 0]] = _words(array)[old[new >= 0]]
            setattr(self, name, grown)

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in ARRAYS} | {"spans": self.versions.spans}
        state = {name: array.view(np.int64).copy() for name, array in arrays.items()}
        return state | {"labels": np.array([self.name, self.left_in])}

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        world = cls(0, 0)
        world.name, world.left_in = state["labels"].tolist()
        world.versions = Versions(np.array(state["spans"], np.int64).view(SPAN))
        for name, kind in ARRAYS.items():
            setattr(world, name, np.array(state[name], np.int64).view(kind))
        return world


def _excused(evidence: np.ndarray, lane: int) -> bool:
    return len(evidence) > CAUSE and bool(evidence[CAUSE] >= EXCUSE * evidence[lane])


def _doubled(array: np.ndarray) -> np.ndarray:
    grown = np.zeros((max(2 * len(array), 1), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


def _words(array: np.ndarray) -> np.ndarray:
    """Records as rows of integers, which NumPy copies much faster."""
    return array.view(np.int64).reshape(len(array), -1)
