"""Reduces a transition to the key of its group and one number for each lane.

A lane is one thing that is tested: the reward, the move, or the cause. Several columns become one
number by a fixed random projection, so equal rows get equal numbers and others almost never do.
"""

from functools import cache

import numpy as np

from rb_torchrl.jit import kernel
from rb_torchrl.replay.change.interface import Transitions
from rb_torchrl.streams import GOLDEN, mix

# The cause is a lane only in the user's own groups, whose members may differ in it.
REWARD, MOVE, CAUSE = range(3)
# Episodes that end in this many rows running have ended together, unless endings are common.
TOGETHER, COMMON = 3, 0.25
# The share of rows that end an episode is averaged over about this many.
ENDINGS_HORIZON = 8192


@kernel
def _fold(keys: np.ndarray, columns: np.ndarray) -> None:
    """Hash each row's columns into its key. Zeros add nothing, which makes one-hot rows cheap."""
    bits = columns.view(np.uint32)
    for i in range(len(keys)):
        key = np.uint64(keys[i])
        for j in range(columns.shape[1]):
            if columns[i, j] != 0:
                key = mix(key + (np.uint64(j) << np.uint64(32)) + np.uint64(bits[i, j]))
        keys[i] = np.int64(mix(key + GOLDEN) | np.uint64(1))  # Key 0 marks an empty slot.


@cache
def _direction(width: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 2, width)


def _project(columns: np.ndarray) -> np.ndarray:
    # Not BLAS, whose rounding depends on a row's place in the block.
    return np.einsum("ij,j->i", columns, _direction(columns.shape[1]))


def places_of(rows: Transitions) -> np.ndarray:
    """A hash of each state, or the user's own group."""
    if rows.group is not None:
        return np.array(rows.group, np.int64)
    places = np.zeros(len(rows.row), np.int64)
    _fold(places, np.ascontiguousarray(rows.state))
    return places


def keys_of(rows: Transitions, places: np.ndarray) -> np.ndarray:
    """A hash of each place and action. The user's groups are split by whole actions only."""
    keys, action = places.copy(), rows.action
    if rows.group is not None:
        action = np.where(action == np.rint(action), action, np.float32(0))
    _fold(keys, np.ascontiguousarray(action))
    return keys


def moves_of(rows: Transitions) -> np.ndarray:
    return np.subtract(rows.next_state, rows.state[:, : rows.next_state.shape[1]], dtype=float)


def values_of(rows: Transitions) -> np.ndarray:
    """float32 [n, lanes]"""
    lanes = [_project(rows.reward), _project(moves_of(rows))]
    if rows.group is not None:
        lanes.append(_project(np.hstack([rows.state, rows.action])))
    with np.errstate(over="ignore"):
        return np.array(lanes).T.astype(np.float32, order="C")


def column_of(rows: Transitions, i: int, lane: int) -> int:
    """The outcome column that stands out most in a lane of transition `i`."""
    if lane == REWARD:
        return rows.next_state.shape[1] + int(abs(rows.reward[i]).argmax())
    return int(abs(moves_of(rows)[i]).argmax())


class Endings:
    """Picks out the rows of many environments that end their episodes together.

    Such rows may pay a final score or hold a reset, as may an equal number of rows after them.
    Alone that is noise, but hundreds in a row would pass for a change.
    """

    def __init__(self, rate: float = 0.0, streak: float = 0, resets: float = 0) -> None:
        self.rate, self.streak, self.resets = float(rate), int(streak), int(resets)

    def usual(self, ended: np.ndarray) -> np.ndarray | None:
        """Which of the next rows are worth testing; None if all are."""
        ends, common = int(np.count_nonzero(ended)), self.rate > COMMON
        self.rate += (ends - self.rate * len(ended)) / (ENDINGS_HORIZON + len(ended))
        if common or not (ends or self.resets):
            self.streak = self.resets = 0
            return None
        usual = np.ones(len(ended), bool)
        for i, end in enumerate(ended.tolist()):
            self.streak = (self.streak + 1) * end
            if self.streak >= TOGETHER:
                self.resets += TOGETHER if self.streak == TOGETHER else 1
                usual[i] = False
            elif self.resets and not end:
                self.resets -= 1
                usual[i] = False
        return usual
