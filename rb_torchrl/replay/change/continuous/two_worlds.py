"""The test for a change: do new rows and old ones need a model each?

Two Gaussian processes predict each row from all the others. One is told which rows are new, and
the other is not. New states are no harder for the second, which learns them from the other new
rows. It does worse only where the same cause has come to have another outcome.
"""

import numpy as np

from rb_torchrl.replay.change.continuous.process import covariances, held_out_errors, whitener
from rb_torchrl.replay.change.continuous.verdict import Verdict, moves_in_steps

# Knowing which rows are new must cut the log error by this much. It covers what age says about a
# row merely because the models are imperfect.
MARGIN = 0.06
# With more causes than this the models are worse still, and the margin grows in proportion.
WIDE = 128
# Where an outcome moves in steps, the old rows must also predict the new this many times worse
# than they predict each other.
SURPRISE = 3.0


def weigh(
    causes: np.ndarray, outcomes: np.ndarray, old: int, moving: int, tolerance: float
) -> Verdict:
    """Test scaled rows, of which the first `old` are old. Errors under `tolerance` count little.

    The first `moving` outcomes are the changes in the first causes.
    """
    x, y = (values - values.mean(0, dtype=np.float64) for values in (causes, outcomes))
    margin = np.full(y.shape[1], MARGIN)
    if x.shape[1] > WIDE:
        # Among so many causes, the models would miss how a variable's change depends on itself.
        own, changes = x[:, :moving], y[:, :moving]
        changes -= own * (own * changes).sum(0) / ((own**2).sum(0) + 1e-6)
        margin[:moving] *= x.shape[1] / WIDE
    one_world, change = covariances(x)
    # A change adds a smooth function to the new rows' outcomes, and takes it from the old rows'.
    change[:old, old:] *= -1
    change[old:, :old] *= -1

    white = whitener(one_world)
    blind, told = held_out_errors(white, y), held_out_errors(whitener(one_world + change), y)
    # On a log scale no single row can decide, and with this floor neither can luck in tiny errors.
    floor = tolerance**2 + 0.5 * abs(told).mean(0) ** 2
    gains = 0.5 * np.log((blind**2 + floor) / (told**2 + floor))
    old_only = white[:old, :old]
    misses = y[old:] - one_world[old:, :old] @ (old_only.T @ (old_only @ y[:old]))
    usual = abs(held_out_errors(old_only, y[:old])).mean(0)
    excused, doubt = SURPRISE * usual * moves_in_steps(y[:old]), gains.std(0) / np.sqrt(len(x))
    return Verdict(gains.mean(0) - margin, doubt, abs(misses).mean(0), excused)
