"""Which rows are faded, and why. Each row's decay follows from a short list of fades.

Sets of serials are *spans*: a sorted array of edges, from the first up to the second, from the
third up to the fourth, and so on.
"""

from dataclasses import dataclass

import numpy as np

from rb_torchrl.replay.change.continuous.model import places
from rb_torchrl.replay.change.continuous.region import contains
from rb_torchrl.replay.change.interface import StoredRows

# The most past worlds that are kept apart. Beyond that, the two oldest count as one.
MOST_FADES = 8
# How many numbers are read at a time to find the rows in a region.
NUMBERS_READ = 2**19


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
    column: int  # The outcome that showed the change,
    miss: float  # and by how much these rows mispredicted it.
    region: np.ndarray | None


class Fades:
    """The fades in force, and the work of bringing the rows' decays into line with them."""

    def __init__(self) -> None:
        self.standing: list[Fade] = []
        self.first = (
            0  # Rows before this serial may have been faded by others, and are not restored.
        )
        self.cursor = -1  # The next row to be checked against the regions, if any is.

    def unfaded_before(self, serial: int) -> np.ndarray:
        """The spans before a serial that are not faded everywhere."""
        spans = np.array([1, serial])
        for fade in self.standing:
            if fade.region is None:
                spans = without(spans, fade.spans)
        return spans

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

    def apply(self, stored: StoredRows, decays: np.ndarray) -> None:
        """Write into `decays` all that needs no reading of rows, and leave the rest to `sweep`."""
        wanted, local = self._by_age(stored.serials)
        kept = local | (stored.serials < self.first)
        np.maximum(wanted, decays * kept, out=decays)
        self.cursor = 0 if local.any() else -1

    def sweep(self, stored: StoredRows, decays: np.ndarray, width: int) -> None:
        """Read the next few rows, of `width` numbers each, and write their decays."""
        start, stop = self.cursor, self.cursor + max(NUMBERS_READ // width, 1)
        serials, decays = stored.serials[start:stop], decays[start:stop]
        wanted, local = self._by_age(serials)
        rows = stored.read(start + np.flatnonzero(local))
        for fade in self.standing:
            if fade.region is not None:
                inside = within(fade.spans, rows.serial) & contains(fade.region, places(rows))
                at = rows.row[inside] - start
                wanted[at] = np.maximum(wanted[at], fade.decay)
        np.maximum(wanted, decays * (serials < self.first), out=decays)
        self.cursor = stop if stop < len(stored.serials) else -1
