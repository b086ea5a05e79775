"""One world as its groups have shown it, with the changes that single groups have had in it."""

from typing import Self

import numpy as np

from rb_torchrl.replay.change.discrete import kernels
from rb_torchrl.replay.change.discrete.histograms import HISTOGRAM
from rb_torchrl.replay.change.discrete.summaries import CAUSE

# The table of groups doubles from the first size to the second, which takes 11 MB.
FEWEST_SLOTS, MOST_SLOTS = 256, 65_536
# How many changes of single groups are remembered.
LOCAL_CHANGES = 8192
# A group has changed when its evidence passes log(e^LEAST + e^MARGIN * doubts so far). So a world
# without noise is judged quickly, and a noisy one's false alarms grow only with the log of time.
LEAST, MARGIN = 11.0, 6.0
# Outcomes prove nothing if the causes have moved too, with this share of their evidence.
EXCUSE = 1 / 3
# A poll needs no more voters than this share of the groups.
QUORUM = 2 / 3

# From serial `start` on, group `key` gave outcomes of this version. It began with version 0.
SPAN = np.dtype([("key", "i8"), ("start", "i8"), ("version", "i8")])
ARRAYS = {
    "table": np.dtype("i8"),  # By slot: the group's key, or 0.
    "claims": np.dtype("i8"),  # By slot: the weakest gives way when there is no room.
    "groups": kernels.GROUP,
    "present": HISTOGRAM,  # By slot and lane.
    "retired": kernels.RETIRED,  # A ring, linked into a list for each group.
    "past": HISTOGRAM,  # By place in that ring, and lane.
    "spans": SPAN,
    "polls": kernels.POLL,
    "counts": kernels.COUNTS,
}


class World:
    def __init__(self, name: int, lanes: int) -> None:
        self.name = name
        self.left_in = -1  # The lane that showed that this world had ended, if it has.
        self.table, self.claims = np.zeros((2, FEWEST_SLOTS), np.int64)
        self.groups = np.zeros(FEWEST_SLOTS, kernels.GROUP)
        self.present = np.zeros((FEWEST_SLOTS, lanes), HISTOGRAM)
        self.retired, self.past = np.zeros(0, kernels.RETIRED), np.zeros((0, lanes), HISTOGRAM)
        self.spans = np.zeros(0, SPAN)
        self.polls, self.counts = np.zeros(lanes, kernels.POLL), np.zeros(1, kernels.COUNTS)

    @property
    def suspected(self) -> int:
        """The last serial at which some group was half way to a change."""
        return self.counts.item(0)[3]

    # All groups together

    def poll(
        self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray
    ) -> tuple[int, int, int] | None:
        """The row, lane and first serial at which this world ends, or returns if it had ended."""
        arrays = self.table, self.groups, self.present, self.polls
        quorum = int(QUORUM * self.counts.item(0)[0])
        found = kernels.poll_groups(*arrays, keys, values, serials, self.left_in, quorum)
        if found < 0:
            return None
        row, lane = divmod(found, len(self.polls))
        began, leads = int(self.polls["began"][lane]), self.polls["lead"].copy()
        self.polls["lead"] = 0
        return None if _excused(leads, lane) else (row, lane, began)

    def leave(self, began: int, lane: int) -> None:
        """Unlearn the rows from `began` on, which were of another world."""
        self.left_in = lane
        for key, start, _ in self.spans[self.spans["start"] >= began][::-1].tolist():
            slot, version = self._slot(key), self._version(key, start - 1)
            for link in self._earlier(slot, key):
                if self.retired["version"][link] == version:
                    self._resume(slot, key, link, start)
        self.spans = self.spans[self.spans["start"] < began]
        self.present["recent"][self.present["began"] >= began] = 0

    # Single groups

    def test(
        self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray
    ) -> list[tuple[int, int, int]]:
        """Learn from rows. Gives the row, lane and first serial of each change of a group."""
        groups, _, doubts, _ = self.counts.item(0)
        while 2 * (groups + len(keys)) > len(self.table) < MOST_SLOTS:
            self._grow()
        threshold = float(np.log(np.exp(LEAST) + np.exp(MARGIN) * (doubts + len(keys) / 2)))
        changes, start = [], 0
        while True:
            arrays = self.table, self.claims, self.groups, self.present, self.retired, self.past
            rest = keys[start:], values[start:], serials[start:]
            found = kernels.test_groups(*arrays, self.counts, *rest, threshold)
            if found < 0:
                return changes
            row, start = start + found, start + found + 1
            if change := self._change(int(keys[row]), int(serials[row])):
                changes.append((row, *change))

    def _change(self, key: int, now: int) -> tuple[int, int] | None:
        """Act on the group's strongest evidence. Gives its lane and first serial."""
        slot = self._slot(key)
        evidence = self.present["evidence"][slot]
        lane = int(evidence.argmax())
        for link in self._earlier(slot, key):
            shown_in = int(self.retired["lane"][link])
            histogram = self.past[link, shown_in]
            if histogram["evidence"] >= evidence[lane]:
                began = int(histogram["began"])
                self._resume(slot, key, link, began)
                return shown_in, began
        if _excused(evidence, lane):
            self.present[slot] = 0
            return None
        began = int(self.present["began"][slot, lane])
        self._retire(slot, key, lane, began, version=now)
        self.present[slot] = 0
        return lane, began

    def _retire(self, slot: int, key: int, lane: int, began: int, version: int) -> None:
        """Set the group's histograms aside, and give its rows from `began` on to `version`."""
        link = int(self.counts["retired"][0]) % LOCAL_CHANGES
        self.counts["retired"] += 1
        if link == len(self.retired):
            self.retired, self.past = _doubled(self.retired), _doubled(self.past)
        self.retired[link] = key, self.groups["earlier"][slot], lane, self._version(key)
        self.past[link] = self.present[slot]
        self.past["evidence"][link] = 0
        self.groups["earlier"][slot] = link
        kept = self.spans[(self.spans["key"] != key) | (self.spans["start"] < began)]
        self.spans = np.append(kept, np.array((key, began, version), SPAN))[-LOCAL_CHANGES:]

    def _resume(self, slot: int, key: int, link: int, began: int) -> None:
        """Swap the group's histograms with retired ones."""
        (_, _, lane, version), returned = self.retired.item(link), self.past[link].copy()
        others = [other for other in self._earlier(slot, key) if other != link]
        self.groups["earlier"][slot] = [*others, -1][0]
        self.retired["earlier"][others] = [*others, -1][1:]
        self.past["evidence"][others] = 0
        self._retire(slot, key, lane, began, version)
        returned["recent"] = returned["evidence"] = 0
        self.present[slot] = returned

    def _earlier(self, slot: int, key: int) -> list[int]:
        links: list[int] = []
        link = self.groups["earlier"][slot] if slot >= 0 else -1
        while link >= 0 and self.retired["key"][link] == key and len(links) < kernels.EARLIER:
            links.append(int(link))
            link = self.retired["earlier"][link]
        return links

    def _version(self, key: int, serial: float = np.inf) -> int:
        versions = self.spans["version"][
            (self.spans["key"] == key) & (self.spans["start"] <= serial)
        ]
        return int(versions[-1]) if len(versions) else 0

    def verdicts(self, keys: np.ndarray, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose groups have changed, and whether each of these is out of date."""
        spans = np.sort(self.spans, order=["key", "start"])
        first = spans["key"].searchsorted(keys)
        rows = np.flatnonzero(np.append(spans["key"], 0)[first] == keys)
        first, last = first[rows], spans["key"].searchsorted(keys[rows], "right") - 1
        # Spans are in order of group and then start, so one number can stand for both.
        stride = max(spans["start"].max(initial=0), serials.max(initial=0)) + 1
        order = spans["key"].searchsorted(spans["key"]) * stride + spans["start"]
        own = order.searchsorted(first * stride + serials[rows], "right") - 1
        return rows, np.where(own < first, 0, spans["version"][own]) != spans["version"][last]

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
        state = {name: getattr(self, name).view(np.int64).copy() for name in ARRAYS}
        return state | {"labels": np.array([self.name, self.left_in])}

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        world = cls(0, 0)
        world.name, world.left_in = state["labels"].tolist()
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
    """Records as rows of integers, which NumPy copies ten times faster."""
    return array.view(np.int64).reshape(len(array), -1)
