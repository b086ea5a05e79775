"""Choosing and reading stored rows."""

from typing import Any

import numpy as np

from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

# How many of the newest rows can be found without a search.
RECENT = 2048
# How many new transitions, and how many old ones, a comparison chooses from.
WINDOW, POOL = 512, 1536
# The most and the fewest rows on each side of one test. Its cost grows with the cube of the first.
MOST, FEWEST = 112, 8
# Of a wider state, only this many variables are watched. A humanoid robot's all fit.
WIDEST = 384


def take(rows: Transitions, which: np.ndarray | slice) -> Transitions:
    parts: list[Any] = [None if part is None else part[which] for part in rows]
    return Transitions(*parts)


def join(*samples: Transitions) -> Transitions:
    columns = zip(*samples, strict=True)
    parts: list[Any] = [None if part[0] is None else np.concatenate(part) for part in columns]
    return Transitions(*parts)


def evenly(total: int, most: int) -> np.ndarray:
    """Up to `most` indices, spread over `range(total)` but out of step with any period in it."""
    if total <= most:
        return np.arange(total)
    edges = np.arange(most + 1) * total // most
    return edges[:-1] + (np.arange(most) * 0.6180339887 % 1 * np.diff(edges)).astype(np.int64)


def thin(rows: Transitions, most: int) -> Transitions:
    return take(rows, evenly(len(rows.row), most))


def narrow(rows: Transitions) -> Transitions:
    """The rows with just the state variables that are watched."""
    if rows.state.shape[1] <= WIDEST:
        return rows
    kept = evenly(rows.state.shape[1], WIDEST)
    moving = kept[kept < rows.next_state.shape[1]]
    return rows._replace(state=rows.state[:, kept], next_state=rows.next_state[:, moving])


def widen(column: int, rows: Transitions) -> int:
    """The number that an outcome of the narrowed rows has in the rows as they came."""
    kept, moving = evenly(rows.state.shape[1], WIDEST), rows.next_state.shape[1]
    return int(np.r_[kept[kept < moving], moving + np.arange(rows.reward.shape[1])][column])


def _fingerprints(states: np.ndarray) -> np.ndarray:
    odd = np.arange(1, 2 * states.shape[1], 2, dtype=np.uint64) ** np.uint64(11)
    return (np.ascontiguousarray(states).view(np.uint32) @ odd).view(np.int64)


class History:
    """Knows where the newest rows are, and leaves out those that say nothing about the world.

    These are the last step of an episode, which may hold its score or the next one's first state,
    and the step after it that some vector environments spend on the reset.
    """

    def __init__(self) -> None:
        self.recent = np.zeros((2, 0), np.int64)  # Rows, above their serials.
        self.last_states = np.zeros(0, np.int64)  # Fingerprints of where episodes have ended.
        self.counts = np.zeros(3, np.int64)  # Of rows, transitions, and ends of episodes.

    def admit(self, new: Transitions) -> Transitions:
        """Note some new transitions, and return those that can be judged."""
        rows = 1 + np.count_nonzero(new.serial[1:] != new.serial[:-1])
        self.counts += np.array([rows, len(new.row), np.count_nonzero(new.ended)])
        several = rows < len(new.row)
        new = self.without_ends(self._without_resets(new))
        added = np.array([new.row, new.serial])
        if several:
            added = added[:, np.diff(new.serial, prepend=0) > 0]
        self.recent = np.concatenate([self.recent, added], axis=1)[:, -RECENT:]
        return new

    @property
    def _has_episodes(self) -> bool:
        """Whether episodes end, but not at most steps, which would leave little else to judge."""
        return bool(0 < 2 * self.counts[2] <= self.counts[1])

    def without_ends(self, rows: Transitions) -> Transitions:
        return take(rows, ~rows.ended) if self._has_episodes and rows.ended.any() else rows

    def _without_resets(self, new: Transitions) -> Transitions:
        width = new.next_state.shape[1]
        if not (width and self._has_episodes):
            return new
        if new.ended.any():
            last = np.append(self.last_states, _fingerprints(new.next_state[new.ended]))
            self.last_states = last[-2 * RECENT :]
        if not len(self.last_states):
            return new
        last, starts = np.sort(self.last_states), _fingerprints(new.state[:, :width])
        resets = last[np.searchsorted(last[:-1], starts)] == starts
        if not resets.any():
            return new
        self.last_states = self.last_states[~np.isin(self.last_states, starts[resets])]
        return take(new, ~resets)

    def rows_for(self, transitions: int) -> int:
        """How many rows hold this many transitions."""
        return -int(-transitions * self.counts[0] // self.counts[1])

    def transitions_in(self, rows: int) -> int:
        return int(rows * self.counts[1] // self.counts[0])


class View:
    """The storage during one call of `judge`, with the revisions made so far in that call."""

    def __init__(self, stored: StoredRows, history: History) -> None:
        self.stored, self.history, self.serials = stored, history, stored.serials
        self.revisions: list[Revision] = []
        self._decays: np.ndarray | None = None

    @property
    def decays(self) -> np.ndarray:
        if self._decays is None:
            self._decays = self.stored.decays()
        return self._decays

    @property
    def oldest(self) -> int:
        return int(self.serials[self.serials > 0].min())

    def revise(self, decays: np.ndarray, began: int | None = None, column: int = 0) -> None:
        """Replace all rows' decays. Differences as small as rounding are ignored."""
        rows = np.flatnonzero(abs(decays - self.decays) > 1e-4)
        self._decays = decays
        if len(rows):
            self.revisions.append(Revision(rows, decays[rows], began, column))

    def read(self, rows: np.ndarray, most: int) -> Transitions:
        """About `most` transitions, from all over the rows given."""
        rows = rows[evenly(len(rows), self.history.rows_for(most))]
        return self.history.without_ends(narrow(self.stored.read(rows)))

    def latest(self, since: int = 0) -> np.ndarray:
        """The recent rows from a serial on that are still stored, oldest first."""
        rows, serials = self.history.recent[:, self.history.recent[1] >= since]
        return rows[self.serials[rows] == serials]

    def between(self, start: int, stop: int, unfaded: bool = False) -> np.ndarray:
        """Enough rows for a comparison with serials in a range, oldest first.

        A large storage is searched only if few of its rows qualify.
        """

        def qualify(rows: np.ndarray | slice) -> np.ndarray:
            found = (self.serials[rows] >= max(start, 1)) & (self.serials[rows] < stop)
            return found & (self.decays[rows] == 0) if unfaded else found

        rows = evenly(len(self.serials), 4 * POOL)
        rows = rows[qualify(rows)]
        if len(rows) < POOL // 2:
            rows = np.flatnonzero(qualify(slice(None)))
        rows = rows[evenly(len(rows), POOL)]
        # The rows just before the newest are the likeliest to resemble them.
        latest = self.latest(start)[::4]
        rows = np.union1d(rows, latest[qualify(latest)])
        return rows[np.argsort(self.serials[rows])]
