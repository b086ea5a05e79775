"""A cheap watch over every new row. It only raises suspicions, so it may be wrong often."""

import math
from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.replay.change.continuous.model import TOLERANCE, Scale, features, ridge, rise
from rb_torchrl.replay.change.continuous.samples import thin
from rb_torchrl.replay.change.interface import Transitions

# A CUSUM (Page, 1954) in standard deviations. Its threshold grows with the log of the number of
# signs, so that noise sets it off about once in a few hundred blocks at any width.
SLACK, THRESHOLD = 1.0, 2.5
# The usual error is that of about this many blocks.
MEMORY = 24
# It is taken to vary at least this much, or a run of calm blocks would leave the screen jumpy.
LEAST_SPREAD = 0.04
# A bias counts for this much, which evens its noise with that of the links to the actions.
BIAS = 0.7


class Screen(NamedTuple):
    """Suspects a change when a regression's error, on a log scale, rises above its usual level.

    New states raise it too, which is why a suspicion is not yet a change.
    """

    scale: Scale
    weights: np.ndarray
    usual: np.ndarray  # For each sign: its mean over blocks, and its variance.
    evidence: np.ndarray  # For each sign: the CUSUM,
    began: np.ndarray  # and the serial at which it left zero.
    blocks: np.ndarray  # How many blocks `usual` has seen.

    @classmethod
    def fit(cls, rows: Transitions, earlier: Self | None) -> Self:
        """Fit to some rows. The evidence and the usual error of an earlier screen carry on."""
        scale = Scale.fit(thin(rows, 256))
        causes, outcomes = scale(rows)
        weights, width = ridge(features(causes), outcomes), 2 * outcomes.shape[1]
        if earlier:
            return earlier._replace(scale=scale, weights=weights)
        empty = np.zeros((2, width)), np.zeros(width), np.zeros(width, int), np.zeros((), int)
        return cls(scale, weights, *empty)

    def _errors(self, rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """The errors as [outcomes, rows], and the scaled causes."""
        causes, outcomes = self.scale(rows)
        errors = self.weights.T @ features(causes).T
        errors -= outcomes.T
        return errors, causes

    def _signs(self, rows: Transitions) -> np.ndarray:
        """The log of each outcome's mean error, then of its bias or its link to the actions.

        A motor that dies, or a stronger gravity, may hardly raise the first.
        """
        (errors, causes), count = self._errors(rows), len(rows.row)
        actions = causes[:, causes.shape[1] - rows.action.shape[1] :]
        bias = errors.sum(1)
        sums = errors @ actions - np.outer(bias, actions.sum(0) / count)
        links = abs(sums).max(1, initial=0) * np.sqrt(actions.shape[1])
        follows = np.maximum(links, BIAS * abs(bias))
        return np.log(np.concatenate([abs(errors).sum(1), follows]) / count + TOLERANCE)

    def finds_ordinary(self, rows: Transitions) -> bool:
        """Whether some rows are predicted about as well as new ones usually are."""
        mean, variance = self.usual
        return bool((self._signs(rows) - mean < np.minimum(4 * np.sqrt(variance), 0.2)).all())

    def watch(self, rows: Transitions) -> int | None:
        """Take in a block. Returns the sign that has risen, if any has."""
        error = self._signs(rows)
        mean, variance = self.usual
        if not self.blocks:
            mean[:], variance[:] = error, 4 / len(rows.row)
        excess = error - mean
        self.began[self.evidence == 0] = rows.serial[0]
        steps = excess / np.sqrt(variance + LEAST_SPREAD**2) - SLACK
        np.maximum(self.evidence + steps, 0, out=self.evidence)
        self.blocks[...] += 1
        rate = 1 / min(int(self.blocks) + 1, MEMORY)
        mean += rate * excess
        # A change must not hide itself by making large errors look usual.
        variance += rate * (np.minimum(excess**2, 16 * variance + 1e-3) - variance)
        sign = int(self.evidence.argmax())
        if self.evidence[sign] < THRESHOLD + math.log(len(error)):
            return None
        self.evidence[:] = 0
        return sign

    def onset(self, rows: Transitions, sign: int) -> int:
        """The serial from which the errors of some rows, oldest first, are larger than before."""
        errors = self._errors(rows)[0]
        return int(rows.serial[rise(np.log(errors[sign % len(errors)] ** 2 + TOLERANCE**2))[0]])
