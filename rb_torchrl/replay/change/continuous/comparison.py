"""New rows against old ones: whether the world has changed, where, and since when."""

from functools import cached_property

import numpy as np

from rb_torchrl.replay.change.continuous.evidence import comparable, stretched, testable
from rb_torchrl.replay.change.continuous.model import (
    TOLERANCE,
    Scale,
    features,
    places,
    ridge,
    rise,
)
from rb_torchrl.replay.change.continuous.process import whitener
from rb_torchrl.replay.change.continuous.region import contains, enclose
from rb_torchrl.replay.change.continuous.samples import FEWEST, MOST, evenly, join, take, thin
from rb_torchrl.replay.change.continuous.shift import FEWEST_ROWS, MOST_ROWS, find_shift
from rb_torchrl.replay.change.continuous.two_worlds import WIDE, weigh
from rb_torchrl.replay.change.continuous.verdict import GROSS, Finding, Verdict, pooled
from rb_torchrl.replay.change.interface import Transitions

# A change is local only if at least this share of the rows lies outside it.
SPARED = 0.2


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


class Comparison:
    """Some new transitions and some old ones, on a common scale.

    A region of None is everywhere, and a result of None means that there were too few rows.
    """

    def __init__(self, new: Transitions, old: Transitions) -> None:
        self.new, self.old = new, old = comparable(new, old)
        self.possible = min(len(new.row), len(old.row)) >= FEWEST
        if not self.possible:
            return
        some_new, some_old = thin(new, MOST), thin(old, 2 * MOST)
        self.scale = stretched(Scale.fit(join(some_new, some_old)), some_new, some_old)
        (self.new_x, self.new_y), (self.old_x, self.old_y) = self.scale(new), self.scale(old)
        self.testable = testable(new, some_old, self.scale)

    @cached_property
    def _metric(self) -> np.ndarray:
        """Stretches what the new rows hold steady, such as their distance from a goal."""
        centred = self.new_x - self.new_x.mean(0, dtype=np.float64)
        scatter = centred.T @ centred
        least = 0.1 * scatter.trace() / max(len(scatter), 1) + 1e-3
        return whitener(scatter + least * np.eye(len(scatter))).T.astype(np.float32)

    def _within(self, region: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        return contains(region, places(self.new)), contains(region, places(self.old))

    def _test(
        self, new: np.ndarray, old: np.ndarray, tolerance: float = TOLERANCE
    ) -> Verdict | None:
        """Test the new rows of a mask against their neighbours among the old rows of another."""
        new, old = np.flatnonzero(new), np.flatnonzero(old)
        if min(len(new), len(old)) < FEWEST:
            return None
        candidates, verdicts = self.old_x[old] @ self._metric, []
        while True:
            picks = evenly(len(new), MOST)
            these, new = new[picks], np.delete(new, picks)
            near = _neighbours(
                self.new_x[these] @ self._metric, candidates, min(MOST, 2 * len(these))
            )
            causes = np.concatenate([self.old_x[old[near]], self.new_x[these]])
            outcomes = np.concatenate([self.old_y[old[near]], self.new_y[these]]) * self.testable
            moving = self.new.next_state.shape[1]
            verdicts.append(weigh(causes, outcomes, len(near), moving, tolerance))
            verdict = pooled(verdicts)
            # A test that settles nothing is repeated on other rows, while there are some.
            old, candidates = np.delete(old, near), np.delete(candidates, near, axis=0)
            if verdict.changed or verdict.quiet or min(len(new), len(old)) < MOST:
                return verdict

    def test(self, region: np.ndarray | None) -> Verdict | None:
        """Whether the world has changed in a given region."""
        if not self.possible:
            return None
        new, old = self._within(region)
        verdict = self._test(new, old)
        if verdict and not verdict.changed and verdict.miss.max() > GROSS and new.sum() > MOST:
            # A change often throws the agent into new states. Only the rows near old ones tell.
            here, there = self.new_x @ self._metric, self.old_x[old] @ self._metric
            gaps = _distances(here, there).min(1) + (here**2).sum(1)
            nearest = self._test(new & (gaps <= np.sort(gaps[new])[MOST - 1]), old)
            return nearest if nearest and nearest.changed else verdict
        return verdict

    @cached_property
    def _overall(self) -> Verdict | None:
        return self.test(None)

    def search_for_shift(self) -> Finding | None:
        """Whether the world has changed slightly, and alike everywhere."""
        if not self.possible or min(len(self.new_x), len(self.old_x)) < FEWEST_ROWS:
            return None
        if self.new_x.shape[1] > WIDE:  # So few rows cannot tell a shift from a model's bias.
            return None
        new = evenly(len(self.new_x), MOST_ROWS)
        near = _neighbours(self.new_x[new] @ self._metric, self.old_x @ self._metric, MOST_ROWS)
        causes = np.concatenate([self.old_x[near], self.new_x[new]])
        outcomes = np.concatenate([self.old_y[near], self.new_y[new]]) * self.testable
        actions = self.new.action.shape[1] + self.scale.choices.shape[1]
        verdict = find_shift(causes, outcomes, len(near), actions)
        if not verdict.quiet and self._overall:
            if self._overall.changed:
                return Finding(self._overall)
            # Where the old rows are grossly wrong, it takes less to show that they are out of date.
            gross = self._overall.miss > GROSS
            doubt = np.where(gross, verdict.doubt / 1.75, verdict.doubt)
            verdict = verdict._replace(doubt=doubt, miss=np.where(gross, GROSS, verdict.miss))
        return Finding(verdict, slight=True)

    def in_units(self, verdict: Verdict, column: int) -> float:
        """A verdict's miss in the outcome's own units, which do not depend on the rows chosen."""
        return float(verdict.miss[column] / self.scale.factor[len(self.scale.weight) + column])

    @cached_property
    def _old_model(self) -> np.ndarray:
        return ridge(features(self.old_x), self.old_y)

    @cached_property
    def _surprises(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each new row is from what the old predict, and the same for some old rows."""
        old = self.old_y - features(self.old_x) @ self._old_model
        new = self.new_y - features(self.new_x) @ self._old_model
        some = evenly(len(old), 2 * MOST)
        distances = _distances(self.old_x[some], self.old_x)
        distances[np.arange(len(some)), some] = np.inf
        # The nearest old row makes up for what the regression is too smooth to follow, if it can.
        correction = old[distances.argmin(1)]
        helps = abs(old[some] - correction).mean(0) < abs(old[some]).mean(0)
        nearest = _distances(self.new_x, self.old_x).argmin(1)
        return (new - helps * old[nearest]) * self.testable, old[some] - helps * correction

    def search(self) -> Finding | None:
        """Whether the world has changed anywhere, and the region in which it has or may have."""
        overall = self._overall
        if overall is None or len(self.new_x) < 4 * FEWEST:
            return overall and Finding(overall)
        surprises, usual = self._surprises
        limit = 4 * abs(usual).mean(0) + 2 * TOLERANCE
        odd = abs(surprises) > limit
        excess = (odd.mean(0) + 0.01) / ((abs(usual) > limit).mean(0) + 0.01)
        column = overall.column if overall.changed else int(excess.argmax())
        if excess[column] < 2.5:
            return Finding(overall)
        where, odd = places(self.new), odd[:, column]
        region = enclose(where, odd)
        new, old = self._within(region)
        if not self._is_local(new, old, surprises[:, column], column):
            return Finding(overall)
        if overall.changed:
            inside = self._test(new, old)
            return Finding(inside if inside and inside.changed else overall, region)
        # A region drawn around odd rows proves nothing about those rows, so test it on others.
        drawn = np.arange(len(odd)) % 2 == 0
        new, old = self._within(enclose(where[drawn], odd[drawn]))
        inside = self._test(new & ~drawn, old)
        if inside is not None and inside.quiet:
            return Finding(overall)
        return Finding(inside or overall, region)

    def search_for_any(self) -> Finding | None:
        """A clear change, or the hint of a local one, or else a shift."""
        found = self.search()
        if not found or found.changed or found.region is not None:
            return found
        return self.search_for_shift() or found

    def _is_local(
        self, new: np.ndarray, old: np.ndarray, surprises: np.ndarray, column: int
    ) -> bool:
        """Whether a change is absent outside a region, and not just smaller there."""
        if min(1 - new.mean(), 1 - old.mean()) < SPARED or not new.any():
            return False
        # A linear trend through all the surprises must not show among those outside.
        inputs = np.c_[self.new_x, np.ones(len(new), np.float32)]
        trend = inputs[~new] @ ridge(inputs, surprises)
        trend -= trend.mean()
        if trend @ surprises[~new] > 0.25 * (trend @ trend) and trend.std() > TOLERANCE / 2:
            return False
        rest = self._test(~new, ~old, TOLERANCE / 4)
        return rest is not None and rest.scores[column] < 1

    def late_start(self, found: Finding) -> int | None:
        """The serial at which a change begins, if that is well after the first of the new rows."""
        inside, column = self._within(found.region)[0], found.verdict.column
        at, score = rise(np.log(self._surprises[0][inside, column] ** 2 + TOLERANCE**2))
        return int(self.new.serial[inside][at]) if score > 5 and 4 * at > inside.sum() else None

    def onset(self, rows: Transitions, column: int, region: np.ndarray | None) -> int | None:
        """The serial from which some rows, oldest first, are more like the new than the old."""
        rows = take(rows, contains(region, places(rows)))
        if len(rows.row) < 2 or not self.possible:
            return None
        causes, outcomes = self.scale(rows)
        inputs, inside = features(causes), self._within(region)[0]
        old_model, new_inputs = self._old_model[:, column], features(self.new_x[inside])
        change = ridge(new_inputs, self.new_y[inside, column] - new_inputs @ old_model)
        as_old = outcomes[:, column] - inputs @ old_model
        as_new = as_old - inputs @ change
        older = np.log((as_new**2 + TOLERANCE**2) / (as_old**2 + TOLERANCE**2))
        # Of onsets that fit about as well, take the latest: an old row that is kept does more harm
        # than a new one that is lost.
        fits = np.cumsum(older[:-1], dtype=np.float64)
        return int(rows.serial[1 + np.flatnonzero(fits >= fits.max() - 2 * older.std())[-1]])
