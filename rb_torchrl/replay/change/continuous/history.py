"""Samples of the stored rows."""

import numpy as np

from rb_torchrl.replay.change.interface import StoredRows, Transitions

# How many of the newest rows can be found without a search.
RECENT = 2048


def take(rows: Transitions, which: np.ndarray | slice) -> Transitions:
    return Transitions(*(part[which] if isinstance(part, np.ndarray) else part for part in rows))  # type: ignore[arg-type]


def join(first: Transitions, second: Transitions) -> Transitions:
    pairs = zip(first, second, strict=True)
    return Transitions(
        *(np.concatenate(p) if isinstance(p[0], np.ndarray) else p[0] for p in pairs)
    )  # type: ignore[arg-type]


def evenly(total: int, most: int) -> np.ndarray:
    """Up to `most` indices, spread over `range(total)` but out of step with any period in it."""
    if total <= most:
        return np.arange(total)
    edges = np.arange(most + 1) * total // most
    return edges[:-1] + (np.arange(most) * 0.6180339887 % 1 * np.diff(edges)).astype(np.int64)


def thin(rows: Transitions, most: int) -> Transitions:
    return take(rows, evenly(len(rows.row), most))


def _fingerprints(states: np.ndarray) -> np.ndarray:
    odd = np.arange(1, 2 * states.shape[1], 2, dtype=np.uint64) ** np.uint64(11)
    return (np.ascontiguousarray(states).view(np.uint32) * odd).sum(1).view(np.int64)


class History:
    """Knows where the newest rows are, and leaves out those that say nothing about the world.

    These are the last step of an episode, which may hold its score or the next one's first state,
    and the step after it that some vector environments spend on the reset.
    """

    def __init__(self) -> None:
        self.recent = np.zeros((2, 0), np.int64)  # Rows, above their serials.
        self.last_states = np.zeros(0, np.int64)  # Fingerprints of where episodes just ended.
        self.counts = np.zeros(3, np.int64)  # Of rows, transitions, and ends of episodes.

    @property
    def newest(self) -> int:
        return int(self.recent[1, -1])

    def admit(self, new: Transitions) -> Transitions:
        """Note some new transitions, and return those that can be judged."""
        ends = np.count_nonzero(new.ended)
        self.counts += 1 + np.count_nonzero(new.serial[1:] != new.serial[:-1]), len(new.row), ends
        width = new.next_state.shape[1]
        if width and (ends or len(self.last_states)):
            last = np.append(self.last_states, _fingerprints(new.next_state[new.ended]))
            self.last_states = last[-2 * RECENT :]
            starts = _fingerprints(new.state[:, :width])
            last = np.sort(last)
            resets = last[np.searchsorted(last[:-1], starts)] == starts
            # Where many steps start at an episode's last state, that state is just a common one.
            if resets.any() and self._ends_are_rare():
                self.last_states = self.last_states[~np.isin(self.last_states, starts[resets])]
                new = take(new, ~resets)
        new = self._without_ends(new)
        first = np.ones(len(new.row), bool)
        first[1:] = new.serial[1:] != new.serial[:-1]
        added = np.array([new.row[first], new.serial[first]])
        self.recent = np.concatenate([self.recent, added], axis=1)[:, -RECENT:]
        return new

    def _ends_are_rare(self) -> bool:
        return bool(2 * self.counts[2] <= self.counts[1])

    def _without_ends(self, rows: Transitions) -> Transitions:
        return take(rows, ~rows.ended) if rows.ended.any() and self._ends_are_rare() else rows

    def rows_for(self, transitions: int) -> int:
        """How many rows hold this many transitions."""
        return -int(-transitions * self.counts[0] // self.counts[1])

    def read(self, stored: StoredRows, rows: np.ndarray, most: int) -> Transitions:
        """About `most` transitions, from all over the rows given."""
        return self._without_ends(stored.read(rows[evenly(len(rows), self.rows_for(most))]))

    def latest(self, stored: StoredRows, since: int = 0) -> np.ndarray:
        """The recent rows from a serial on that are still stored, oldest first."""
        rows, serials = self.recent[:, self.recent[1] >= since]
        return rows[stored.serials[rows] == serials]
