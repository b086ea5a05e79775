"""The test for a change: do new rows and their old neighbours need a model each?

Two Gaussian processes predict each row from all the others. One is told which rows are new, and
the other is not. New states are no harder for the second, since it can learn them from the other
new rows. It does worse only where the same cause has come to have another outcome.
"""

from typing import NamedTuple

import numpy as np

from rb_torchrl.replay.change.continuous import region as regions
from rb_torchrl.replay.change.continuous.history import evenly, join, take, thin
from rb_torchrl.replay.change.continuous.model import TOLERANCE, Scale, features, places, ridge
from rb_torchrl.replay.change.interface import Transitions

# The most and the fewest rows on each side. The cost grows with the cube of the first.
MOST, FEWEST = 112, 8
# Knowing a row's age must cut its log error by MARGIN, with CONFIDENCE standard errors to spare.
MARGIN, CONFIDENCE = 0.04, 3.0
# A goal that an episode keeps is one sample, however many rows it has. A change needs this many.
GOALS = 4
# A change is local only if at least this share of the rows lies outside it.
SPARED = 0.2


class Verdict(NamedTuple):
    """What a comparison found, for each outcome."""

    gain: np.ndarray  # How much the mean log error falls when the model knows which rows are new.
    doubt: np.ndarray  # The standard error of that.
    size: np.ndarray  # How far the new outcomes are from the old, in spreads.
    miss: np.ndarray  # The error of the old rows alone in predicting the new, in the rows' units.
    region: np.ndarray | None = None  # Where it holds, if not everywhere.

    @property
    def proven(self) -> np.ndarray:
        return self.gain - CONFIDENCE * self.doubt > MARGIN

    @property
    def column(self) -> int:
        """The outcome with the strongest evidence."""
        return int(np.argmax(self.gain - CONFIDENCE * self.doubt))

    @property
    def changed(self) -> bool:
        return bool(self.proven.any())

    @property
    def agrees(self) -> bool:
        """Whether there is not even a hint of a change."""
        return bool((self.gain - self.doubt < MARGIN).all())


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Squared distances, less a constant for each row of `first`."""
    distances = (-2 * first) @ second.T
    distances += np.einsum("ij,ij->i", second, second)
    return distances


def _neighbours(new: np.ndarray, old: np.ndarray, count: int) -> np.ndarray:
    """The old rows nearest to the new ones: each one's nearest, then its second, and so on."""
    distances, found = _distances(new, old), np.zeros(0, int)
    while len(found) < min(count, len(old)):
        nearest = np.unique(distances.argmin(1))
        distances[:, nearest] = np.inf
        found = np.append(found, nearest[evenly(len(nearest), count - len(found))])
    return found


def _whitener(covariance: np.ndarray) -> np.ndarray:
    """The inverse of the Cholesky factor. By halves, which is three times as fast as `inv`."""
    half = len(covariance) // 2
    if half <= 16:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    result = np.zeros_like(covariance)
    first = result[:half, :half] = _whitener(covariance[:half, :half])
    across = covariance[half:, :half] @ first.T
    second = result[half:, half:] = _whitener(covariance[half:, half:] - across @ across.T)
    result[half:, :half] = -second @ (across @ first)
    return result


def _held_out_errors(whitener: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Each row's error when it is predicted from all the others."""
    return whitener.T @ (whitener @ outcomes) / np.einsum("ij,ij->j", whitener, whitener)[:, None]


def _held(new: Transitions, old: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a number that stands for the variables that no step moves, such as a goal."""
    both, width = join(new, old), new.next_state.shape[1]
    held = np.ones(new.state.shape[1], bool)
    held[:width] = (both.state[:, :width] == both.next_state).all(0)
    goals = (both.state[:, held] * np.sqrt(2.0 + np.flatnonzero(held))).sum(1)
    return goals[: len(new.row)], goals[len(new.row) :]


def _testable(new: Transitions, old: Transitions) -> np.ndarray:
    """Which outcomes can be told apart from the effect of a goal that was not seen before."""
    here, there = _held(new, old)
    testable = np.ones(new.next_state.shape[1] + new.reward.shape[1], bool)
    if len(np.unique(here)) < GOALS and not np.isin(here, there).all():
        # Many old goals show how a goal moves the state, if it does at all.
        testable[new.next_state.shape[1] * (len(np.unique(there)) >= GOALS) :] = False
    return testable


def _shared_groups(new: Transitions, old: Transitions) -> tuple[Transitions, Transitions]:
    """Leave out the user's groups that only one side has, unless groups hardly repeat."""
    if new.group is None or old.group is None or 2 * len(np.unique(old.group)) > len(old.group):
        return new, old
    return take(new, np.isin(new.group, old.group)), take(old, np.isin(old.group, new.group))


class Comparison:
    """Some new transitions and some old ones, on a common scale."""

    def __init__(self, new: Transitions, old: Transitions) -> None:
        self.new, self.old = new, old = _shared_groups(new, old)
        self.possible = min(len(new.row), len(old.row)) >= FEWEST
        if self.possible:
            self.scale = Scale.fit(join(thin(new, MOST), thin(old, 3 * MOST)))
            (self.new_x, self.new_y), (self.old_x, self.old_y) = self.scale(new), self.scale(old)
            self.testable = _testable(new, thin(old, 3 * MOST))

    def test(
        self, new: np.ndarray, old: np.ndarray, tolerance: float = TOLERANCE
    ) -> Verdict | None:
        """Compare some of the new rows with their neighbours among some of the old, by index."""
        if min(len(new), len(old)) < FEWEST:
            return None
        new = new[evenly(len(new), MOST)]
        old = old[_neighbours(self.new_x[new], self.old_x[old], min(MOST, 2 * len(new)))]
        x = np.concatenate([self.old_x[old], self.new_x[new]], dtype=np.float64)
        y = np.concatenate([self.old_y[old], self.new_y[new]], dtype=np.float64)
        x, y, split = x - x.mean(0), y - y.mean(0), len(old)

        # The outcome is linear in the causes, with slopes and an offset that vary (Matérn 3/2).
        linear = x @ x.T
        lengths = linear.diagonal()
        apart = np.sqrt(np.maximum(lengths[:, None] + lengths - 2 * linear, 0))
        falloff = np.exp(-apart)
        one_world = (1 + 2 * apart) * falloff**2 * (1 + linear) + 3 * linear + 1
        one_world[np.diag_indices(len(x))] += 0.05
        difference = linear + 0.3 + (1 + apart) * falloff
        difference[:split, split:] *= -1
        difference[split:, :split] *= -1

        whitener = _whitener(one_world)
        blind = _held_out_errors(whitener, y)
        told = _held_out_errors(_whitener(one_world + difference), y)
        floor = tolerance**2 + NOISE * (told**2).mean(0)
        gains = 0.5 * np.log((blind**2 + floor) / (told**2 + floor)) * self.testable
        old_only = whitener[:split, :split]
        misses = y[split:] - one_world[split:, :split] @ (old_only.T @ (old_only @ y[:split]))
        size = np.sqrt((misses**2).mean(0))
        miss = abs(misses).mean(0) / self.scale.factor[-y.shape[1] :]
        return Verdict(gains.mean(0), gains.std(0) / np.sqrt(len(x)), size, miss)

    def _within(self, region: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Which new rows and which old rows are in a region."""
        if region is None:
            return np.ones(len(self.new_x), bool), np.ones(len(self.old_x), bool)
        return regions.contains(region, places(self.new)), regions.contains(
            region, places(self.old)
        )

    def test_in(self, region: np.ndarray | None) -> Verdict | None:
        """Compare the rows in a region, or all of them. None means that there are too few."""
        return self.test(*map(np.flatnonzero, self._within(region))) if self.possible else None

    def _odd(self) -> np.ndarray:
        """For each new row and outcome, whether it is far from what the old rows predict."""
        old_features = features(self.old_x)
        weights = ridge(old_features, self.old_y)
        old_errors = self.old_y - old_features @ weights
        new_errors = self.new_y - features(self.new_x) @ weights
        # The nearest old row makes up for what the regression is too smooth to follow.
        misses = abs(new_errors - old_errors[_distances(self.new_x, self.old_x).argmin(1)])
        some = evenly(len(old_errors), 2 * MOST)
        distances = _distances(self.old_x[some], self.old_x)
        distances[np.arange(len(some)), some] = np.inf
        usual = abs(old_errors[some] - old_errors[distances.argmin(1)])
        limit = 3 * usual.mean(0) + 2 * TOLERANCE
        odd = (misses > limit) & self.testable
        self.excess = (odd.mean(0) + 0.01) / ((usual > limit).mean(0) + 0.01)
        return odd

    def verdict(self) -> Verdict | None:
        """Whether the world has changed, everywhere or in some region."""
        overall = self.test_in(None)
        if overall is None or len(self.new_x) < 4 * FEWEST:
            return overall
        odd = self._odd()
        column = overall.column if overall.changed else int(self.excess.argmax())
        if self.excess[column] < 2:
            return overall
        where, odd = places(self.new), odd[:, column]
        region = regions.enclose(where, odd)
        new, old = self._within(region)
        if min(1 - new.mean(), 1 - old.mean()) < SPARED or not new.any():
            return overall
        if overall.changed:
            rest = self.test(np.flatnonzero(~new), np.flatnonzero(~old), TOLERANCE / 4)
            if rest is None or rest.gain[column] - rest.doubt[column] > MARGIN:
                return overall
            inside = self.test(np.flatnonzero(new), np.flatnonzero(old))
            return (inside if inside and inside.changed else overall)._replace(region=region)
        # A region drawn around odd rows proves nothing about those rows, so test it on others.
        drawn = np.arange(len(odd)) % 2 == 0
        new, old = self._within(regions.enclose(where[drawn], odd[drawn]))
        inside = self.test(np.flatnonzero(new & ~drawn), np.flatnonzero(old))
        if inside is None:  # Too few rows so far.
            return overall._replace(region=region)
        return overall if inside.agrees else inside._replace(region=region)


NOISE = 0.5
