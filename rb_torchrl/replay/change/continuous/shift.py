"""The test for a slight change: a push that is new, or an action that has another effect.

It looks for just those two, in several times the rows that `two_worlds` can afford, and so finds
changes that are far smaller than a model's own error.

A model removes all that the causes explain, from the outcomes and also from the rows' ages. What
is left of the one is then regressed on what is left of the other (Robinson, 1988). Where only new
rows have been, the causes explain the age, so those rows count for nothing.
"""

import numpy as np

from rb_torchrl.replay.change.continuous.model import TOLERANCE, features, ridge
from rb_torchrl.replay.change.continuous.process import (
    covariances,
    held_out_errors,
    precisions,
    whitener,
)
from rb_torchrl.replay.change.continuous.samples import evenly
from rb_torchrl.replay.change.continuous.verdict import CERTAIN, LIKELY, Verdict, moves_in_steps

# The fewest and the most rows on each side of a test, and the most in its dear model.
FEWEST_ROWS, MOST_ROWS, DEAR_ROWS = 256, 768, 512
# The size of the quick model.
PLANES = 192
# Errors are added up in runs of this many rows, since steps that follow each other are alike.
RUN = 16
# Standard errors count as more: the clearest of many shifts is reported, and no model is perfect.
CAUTION = 1.85


def find_shift(causes: np.ndarray, outcomes: np.ndarray, old: int, actions: int) -> Verdict:
    """Test scaled rows. The first `old` are old, and nearest to the new ones first.

    The last `actions` causes are actions.
    """
    causes, outcomes = causes - causes.mean(0), outcomes - outcomes.mean(0)
    outcomes *= ~moves_in_steps(outcomes[:old])
    action = causes[:, causes.shape[1] - actions :]
    age = np.where(np.arange(len(causes)) < old, np.float32(-0.5), np.float32(0.5))[:, None]
    targets = np.hstack([outcomes, age, age * action / (action.std(0) + 1e-6)])

    inputs = features(causes, PLANES)
    left = targets - inputs @ ridge(inputs, targets)
    verdict = _regress(left, outcomes.shape[1], np.ones_like(age))
    if not LIKELY < verdict.scores.max() < CERTAIN:
        return verdict
    # The quick model can take a new gait for a shift, so a Gaussian process decides.
    some = np.r_[: min(old, DEAR_ROWS), old + evenly(len(causes) - old, DEAR_ROWS)]
    white = whitener(covariances(causes[some].astype(np.float64))[0])
    left = held_out_errors(white, targets[some])
    return _regress(left, outcomes.shape[1], precisions(white))


def _regress(left: np.ndarray, outcomes: int, weights: np.ndarray) -> Verdict:
    """The size of the shift that each outcome's errors follow most clearly."""
    errors, shifts = left[:, :outcomes], left[:, outcomes:]
    # Errors are clipped near their median, or a few collisions would decide.
    limit = 0.75 * np.median(abs(errors), axis=0) + TOLERANCE / 3
    unclipped, errors = (abs(errors) < limit).mean(0), errors.clip(-limit, limit) * weights
    clarity = (errors.T @ shifts) ** 2 / (errors.T**2 @ shifts**2 + 1e-12)
    shifts = shifts[:, clarity.argmax(1)]  # Now one for each outcome.

    terms, count = errors * shifts, len(errors)
    runs = terms[: count - count % RUN].reshape(count // RUN, RUN, -1).sum(1)
    variance = np.maximum(len(runs) * runs.var(0), count * terms.var(0))
    slope = (weights * shifts**2).sum(0) * unclipped + 1e-6
    size = abs(terms.sum(0)) / slope
    return Verdict(size - TOLERANCE, CAUTION * np.sqrt(variance) / slope, size, np.zeros_like(size))
