"""Which rows are faded, and why. Each row's decay follows from a short list of fades.

Sets of serials are *spans*: a sorted array of edges, from the first up to the second, from the
third up to the fourth, and so on.
"""

from dataclasses import dataclass

import numpy as np

from rb_torchrl.replay.change.continuous.model import places
from rb_torchrl.replay.change.continuous.region import contains
from rb_torchrl.replay.change.continuous.samples import History, View, narrow
from rb_torchrl.replay.change.continuous.verdict import Verdict

# Rows are fully faded once their outcomes are wrong by this share of the outcomes' spread.
FULL_MISS = 0.45
# Moderate changes within STAGE_LENGTH transitions of each other are the stages of a drift. Rows of
# k stages ago keep 1 / (1 + STAGE * k) ** 2 of their weight, or in all that of STAGE_ROWS new rows.
STAGE_LENGTH, STAGE, STAGE_ROWS = 1024, 1.3, 64
# The most past worlds that are kept apart. Beyond that, the two oldest count as one.
MOST_FADES = 8
# How many numbers are read at a time to find the rows in a region.
NUMBERS_READ = 2**20


def depth(verdict: Verdict, rows: int, drifting: bool = False) -> float:
    """The decay for some contradicted rows, which is less if they are only slightly wrong."""
    # Fully faded, they together weigh as much as one new row, and each a fiftieth at most.
    full = np.log(max(rows / STAGE_ROWS, (1 + STAGE) ** 2) if drifting else max(rows, 55))
    return float(full * min(verdict.worst_miss / FULL_MISS, 1) ** 2)


def within(spans: np.ndarray, serials: np.ndarray) -> np.ndarray:
    inside = np.zeros(len(serials), bool)
    for edge in spans:
        inside ^= serials >= edge
    return inside


def _combine(first: np.ndarray, second: np.ndarray, rule: np.ufunc) -> np.ndarray:
    edges = np.union1d(first, second)
    inside = rule(within(first, edges), within(second, edges))
    return edges[np.diff(inside, prepend=False)]


def without(spans: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _combine(spans, others, np.greater)


@dataclass(eq=False)
class Fade:
    """The rows of a past world."""

    spans: np.ndarray
    began: int  # The first serial of the world that replaced it.
    decay: float
    column: int  # The outcome that showed the change.
    region: np.ndarray | None
    slight: bool = False  # Whether it took the test for a shift to show it.
    stage: bool = False  # Whether it is a stage of a drift.
    certain: bool = False  # Whether its evidence was overwhelming, or has been found twice.


class Fades:
    """The fades in force, and the work of bringing the rows' decays into line with them."""

    def __init__(self) -> None:
        self.standing: list[Fade] = []
        self.first = 0  # Rows before this serial may be faded by others, and are never restored.
        self.cursor = -1  # The next row to be checked against the regions, if any is.

    def unfaded(self, start: int, stop: int) -> np.ndarray:
        """The spans between two serials that are not faded everywhere."""
        spans = np.array([start, max(start, stop)])
        for fade in self.standing:
            if fade.region is None:
                spans = without(spans, fade.spans)
        return spans

    def is_recent(self, now: int, history: History) -> bool:
        """Whether the latest change came so shortly before serial `now` that it may be a stage."""
        start = now - history.rows_for(STAGE_LENGTH)
        return bool(self.standing) and self.standing[-1].began > start

    def drift_on(self) -> None:
        """Make every fade one stage older.

        Each stage is much like the next, and to drop each in turn would leave the learner a few
        hundred rows. With a long tail it also keeps some of the states that it now avoids.
        """
        for fade in self.standing:
            fade.decay = 2 * float(np.logaddexp(fade.decay / 2, np.log(STAGE)))

    def add(self, fade: Fade) -> None:
        self.standing.append(fade)
        if len(self.standing) > MOST_FADES:
            oldest, second = self.standing.pop(0), self.standing[0]
            second.spans = _combine(oldest.spans, second.spans, np.logical_or)
            second.decay = max(oldest.decay, second.decay)
            if oldest.region is None or second.region is None:
                second.region = None
            else:
                second.region = np.concatenate([oldest.region, second.region])[-64:]

    def _by_age(self, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The decays that hold wherever a row is, and whether it also matters where it is."""
        decays, local = np.zeros(len(serials)), np.zeros(len(serials), bool)
        for fade in self.standing:
            inside = within(fade.spans, serials)
            if fade.region is None:
                np.maximum(decays, fade.decay * inside, out=decays)
            else:
                local |= inside
        return decays, local

    def apply(self, view: View, began: int | None = None, column: int = 0) -> None:
        """Revise the rows' decays. Those that depend on a region are begun here, and then swept."""
        decays, local = self._by_age(view.serials)
        np.maximum(decays, view.decays * (local | (view.serials < self.first)), out=decays)
        self.cursor = 0 if local.any() else -1
        self.sweep(view, decays, began, column)

    def sweep(self, view: View, decays: np.ndarray, began: int | None, column: int) -> None:
        """Read the next few rows to see which regions they are in, and revise all to `decays`."""
        regions = [(fade, fade.region) for fade in self.standing if fade.region is not None]
        if self.cursor >= 0 and regions:
            count = view.history.rows_for(NUMBERS_READ // (8 + regions[0][1].shape[2]))
            start, stop = self.cursor, self.cursor + count
            serials = view.serials[start:stop]
            wanted, local = self._by_age(serials)
            rows = narrow(view.stored.read(start + np.flatnonzero(local)))
            where = places(rows)
            for fade, region in regions:
                at = rows.row[within(fade.spans, rows.serial) & contains(region, where)] - start
                wanted[at] = np.maximum(wanted[at], fade.decay)
            decays[start:stop] = np.maximum(wanted, decays[start:stop] * (serials < self.first))
            self.cursor = stop if stop < len(view.serials) else -1
        view.revise(decays, began, column)
