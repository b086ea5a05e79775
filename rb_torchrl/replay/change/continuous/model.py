"""Transitions as numbers of a common size, and small fits to them."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.replay.change.interface import Transitions

# Errors below this share of an outcome's spread do not matter, however certain they are.
TOLERANCE = 0.1
# No value counts as more than this many spreads from the centre, so an outlier weighs little.
LIMIT = 8.0
# An action with at most this many values, all whole, is a choice and not an amount.
MOST_CHOICES = 32
# A goal has at most this many variables, and its distance correlates this much with the reward.
WIDEST_GOAL, LEAST_CORRELATION = 8, 0.2
# An action says less than the state about which rows are alike.
ACTION_WEIGHT = 0.7
FEATURES = 40


def places(rows: Transitions) -> np.ndarray:
    """Where each transition starts: its state, then eight bits that stand for its group."""
    if rows.group is None:
        return rows.state
    hashed = rows.group.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(56)
    return np.hstack([rows.state, np.unpackbits(hashed.astype(np.uint8)[:, None], axis=1)])


def goal_variables(rows: Transitions) -> np.ndarray:
    """The state variables that differ between rows, but that no step moves."""
    held, moving = rows.state.min(0) < rows.state.max(0), rows.next_state.shape[1]
    held[:moving] &= (rows.state[:, :moving] == rows.next_state).all(0)
    return np.flatnonzero(held)


def _log_distance(rows: Transitions, pairs: np.ndarray) -> np.ndarray:
    """How far from its goal each step ends, given which variables pair with the goal's."""
    gaps = rows.next_state[:, pairs[0]] - rows.state[:, pairs[1]]
    return np.log(np.minimum(np.einsum("ij,ij->i", gaps, gaps), 1e30) + 1e-6)


def _goal_pairs(rows: Transitions) -> np.ndarray:
    """The run of variables whose distance from the goal says most about the reward, and the goal.

    A reward that turns on this distance is too sharp to be learned from the two positions alone.
    """
    goal, best, found = goal_variables(rows), LEAST_CORRELATION, np.zeros((2, 0), np.int64)
    if not (0 < len(goal) <= WIDEST_GOAL and rows.reward.size):
        return found
    reward = rows.reward.sum(1, dtype=np.float64)
    for start in range(min(rows.next_state.shape[1], 64) - len(goal) + 1):
        pairs = np.array([start + np.arange(len(goal)), goal])
        if not np.isin(*pairs).any():
            # The reward's size counts too, since its sign may have changed among these rows.
            links = abs(np.corrcoef([_log_distance(rows, pairs), reward, abs(reward)])[0, 1:])
            if (link := np.nan_to_num(links).max()) > best:
                best, found = link, pairs
    return found


def _columns(rows: Transitions, choices: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Place, distance from a goal, action, each choice, change of state, and reward."""
    parts = [places(rows).T]
    if pairs.size:
        parts.append(_log_distance(rows, pairs)[None])
    parts.append(rows.action.T)
    if choices.size:
        parts.append(rows.action.T[choices[0].astype(int)] == choices[1][:, None])
    parts += [rows.next_state.T, rows.reward.T]
    values = np.empty((sum(map(len, parts)), len(rows.row)), np.float32)
    np.concatenate(parts, out=values)
    moving, stop = rows.next_state.shape[1], len(values) - rows.reward.shape[1]
    values[stop - moving : stop] -= values[:moving]
    return values.T  # With each variable in one piece of memory, narrow rows go twice as fast.


def _choices(actions: np.ndarray) -> np.ndarray:
    """The column and the value of each choice, for the actions that are indices."""
    found: list[tuple[float, float]] = []
    for column in np.flatnonzero((actions == np.rint(actions)).all(0)):
        values = np.unique(actions[:, column])
        if 2 < len(values) <= MOST_CHOICES:
            found += [(float(column), value) for value in values]
    return np.array(found, np.float32).reshape(-1, 2).T


class Scale(NamedTuple):
    """Gives each outcome a spread of 1, and the state and the action a length of about 1 each."""

    choices: np.ndarray
    pairs: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    weight: np.ndarray  # One for each cause.

    @classmethod
    def fit(cls, rows: Transitions) -> Self:
        choices, pairs = _choices(rows.action), _goal_pairs(rows)
        values = _columns(rows, choices, pairs).astype(np.float64)
        values = np.sort(np.nan_to_num(values, posinf=0, neginf=0), axis=0)
        tail = 1 + len(values) // 100
        trimmed = values.clip(values[tail], values[-1 - tail])
        # A variable that is nearly always the same has all of its spread in the tails.
        spread = np.where(trimmed[0] < trimmed[-1], trimmed.std(0), values.std(0))
        varies = (values[0] < values[-1]) & (spread > 1e-30)
        outcomes = rows.next_state.shape[1] + rows.reward.shape[1]
        ends = [rows.state.shape[1], places(rows).shape[1]]
        ends.append(ends[-1] + bool(pairs.size))
        parts = np.split(varies[: len(varies) - outcomes], ends)
        weight = np.concatenate([np.full(len(p), max(p.sum(), 1) ** -0.5) for p in parts])
        weight[ends[-1] :] *= ACTION_WEIGHT
        # One that never varied is measured against its own size.
        factor = 1 / np.where(varies, spread, 1e-3 * abs(values[0]) + 1e-6)
        return cls(
            choices, pairs, *(x.astype(np.float32) for x in (trimmed.mean(0), factor, weight))
        )

    def __call__(self, rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """The causes and the outcomes."""
        values = _columns(rows, self.choices, self.pairs)
        values -= self.centre
        values *= self.factor
        np.maximum(np.minimum(values, LIMIT, out=values), -LIMIT, out=values)
        return values[:, : len(self.weight)] * self.weight, values[:, len(self.weight) :]


@lru_cache(maxsize=8)
def _planes(width: int, count: int) -> np.ndarray:
    """Fixed random planes; the last column holds their offsets."""
    return np.random.default_rng(0).normal(size=(count, width + 1)).astype(np.float32) / 2


def features(causes: np.ndarray, planes: int = FEATURES) -> np.ndarray:
    """A constant, the causes, their squares, and their distances from some random planes."""
    width = causes.shape[1]
    squared = causes.T[-FEATURES:]  # The actions come last, and rewards often hold their squares.
    values = np.empty((width + 1 + len(squared) + planes, len(causes)), np.float32)
    values[:width], values[width] = causes.T, 1
    np.square(squared, out=values[width + 1 : -planes])
    np.abs(_planes(width, planes) @ values[: width + 1], out=values[-planes:])
    return values.T


def rise(values: np.ndarray) -> tuple[int, float]:
    """The index from which some values are most clearly higher, and by how many standard errors."""
    if len(values) < 2:
        return 0, 0.0
    before = np.arange(1, len(values))
    shortfall = np.cumsum(values.mean(dtype=np.float64) - values)[:-1]
    scores = shortfall * np.sqrt(len(values) / (before * before[::-1])) / (values.std() + 1e-9)
    return 1 + int(scores.argmax()), float(scores.max())


def ridge(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weights of a ridge regression."""
    gram = (inputs.T @ inputs).astype(np.float64) + 0.3 * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, inputs.T @ targets).astype(np.float32)
