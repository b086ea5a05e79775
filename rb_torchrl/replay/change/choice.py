"""Which detector suits a run's transitions."""

import numpy as np

from rb_torchrl.replay.change.continuous import ModelDetector
from rb_torchrl.replay.change.discrete import EqualRowsDetector
from rb_torchrl.replay.change.interface import Detector, Transitions
from rb_torchrl.replay.change.pixels import PixelDetector

DETECTORS: dict[str, type[Detector]] = {
    "equal rows": EqualRowsDetector,
    "model": ModelDetector,
    "pixels": PixelDetector,
}
# The transitions that a choice is made from.
SAMPLE = 1024
# Pairs of state and action that are few enough to repeat, though a sample hardly shows it. A model
# can do little with an index, so there equal rows are compared for as long as they can be.
FEW_PAIRS, FEW_PAIRS_OF_INDICES = 2**15, 2**18


def choose(sample: Transitions) -> str:
    """Compare equal rows where states and actions repeat, and otherwise model the outcomes."""
    if sample.image is not None:
        return "pixels"
    if sample.group is not None:
        return "equal rows"
    causes = np.hstack([sample.state, sample.action])
    whole_rows = causes.view(f"V{causes.shape[1] * causes.itemsize}") if causes.size else causes
    distinct = len(np.unique(whole_rows)) / max(len(causes), 1)
    if (causes == causes.round()).all():
        # With 3% of a full sample repeated, there are some 16,000 equally likely rows or fewer.
        repeats = len(causes) < SAMPLE / 2 or distinct < 1 - 0.03 * len(causes) / SAMPLE
        repeats = repeats or _are_few(sample)
    else:
        repeats = len(causes) >= SAMPLE / 4 and distinct < 0.5
    return "equal rows" if repeats else "model"


def _are_few(sample: Transitions) -> bool:
    """Whether whole-number states and actions can take few values, going by their ranges."""
    is_index = np.count_nonzero(sample.state, 1).max() <= 1
    most = FEW_PAIRS_OF_INDICES if is_index else FEW_PAIRS
    return _log_values(sample.state) + _log_values(sample.action) <= np.log(most)


def _log_values(columns: np.ndarray) -> float:
    values = np.ptp(columns.astype(float), 0) + 1
    if np.count_nonzero(columns, 1).max() <= 1:  # An index, or one-hot.
        return float(np.log((values - 1).sum() + 1))
    return float(np.log(values).sum())
