"""The test for a change: do new rows and old ones need a model each?

Two Gaussian processes predict each row from all the others. One is told which rows are new, and
the other is not. New states are no harder for the second, which learns them from the other new
rows. It does worse only where the same cause has come to have another outcome.
"""

from typing import NamedTuple

import numpy as np

# Knowing which rows are new must cut the log error by MARGIN, with CONFIDENCE standard errors to
# spare. The margin covers what age says about a row merely because the models are imperfect.
MARGIN, CONFIDENCE = 0.06, 3.0
# An outcome that moves in steps, as a sparse reward does, is one that smooth models follow badly.
# There the old rows must also predict the new this many times worse than they predict each other.
SURPRISE = 3.0
# The variance of an outcome's noise, as a share of its whole variance, that the models assume.
NOISE = 0.05


class Verdict(NamedTuple):
    """What a test found, for each outcome."""

    gain: np.ndarray  # How much the mean log error falls when the model knows which rows are new.
    doubt: np.ndarray  # The standard error of that.
    miss: np.ndarray  # The mean error of the old rows alone in predicting the new.
    excused: np.ndarray  # How large a miss may be and still prove nothing.

    @property
    def proven(self) -> np.ndarray:
        certain = self.gain - CONFIDENCE * self.doubt > MARGIN
        return certain & (self.miss > self.excused)

    @property
    def column(self) -> int:
        """The outcome with the strongest evidence."""
        return int(np.argmax(self.gain - CONFIDENCE * self.doubt + self.proven))

    @property
    def changed(self) -> bool:
        return bool(self.proven.any())

    @property
    def quiet(self) -> bool:
        """Whether more rows of the same kind would be unlikely to prove a change."""
        return bool((self.gain - self.doubt < MARGIN).all())

    def clears(self, column: int) -> bool:
        """Whether this is evidence that an outcome has not changed, and no other has either."""
        return self.quiet and bool(self.gain[column] + self.doubt[column] < MARGIN)


def pooled(verdicts: list[Verdict]) -> Verdict:
    """The verdict of several tests on different new rows."""
    gain, doubt, miss, excused = np.mean(verdicts, axis=0)
    return Verdict(gain, doubt / np.sqrt(len(verdicts)), miss, excused)


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The inverse of the Cholesky factor. Going by halves is several times as fast as `inv`."""
    half = len(covariance) // 2
    if half <= 16:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    result = np.zeros_like(covariance)
    first = result[:half, :half] = whitener(covariance[:half, :half])
    across = covariance[half:, :half] @ first.T
    second = result[half:, half:] = whitener(covariance[half:, half:] - across @ across.T)
    result[half:, :half] = -second @ (across @ first)
    return result


def _held_out_errors(white: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Each row's error when it is predicted from all the others, in closed form."""
    return white.T @ (white @ outcomes) / np.einsum("ij,ij->j", white, white)[:, None]


def weigh(causes: np.ndarray, outcomes: np.ndarray, old: int, tolerance: float) -> Verdict:
    """Test scaled rows, of which the first `old` are old. Errors under `tolerance` count little."""
    x, y = (values - values.mean(0, dtype=np.float64) for values in (causes, outcomes))
    linear = x @ x.T
    lengths = linear.diagonal()
    apart = np.sqrt(np.maximum(lengths[:, None] + lengths - 2 * linear, 0))
    falloff = np.exp(-apart)
    # An outcome is linear in the causes, but its slopes and offset vary with them (Matérn 3/2).
    one_world = (1 + 2 * apart) * falloff**2 * (1 + linear) + 3 * linear + 1
    one_world[np.diag_indices(len(x))] += NOISE
    # A change adds a smooth function to the new rows' outcomes, and takes it from the old rows'.
    change = linear + 0.3 + (1 + apart) * falloff
    change[:old, old:] *= -1
    change[old:, :old] *= -1

    white = whitener(one_world)
    blind, told = _held_out_errors(white, y), _held_out_errors(whitener(one_world + change), y)
    # On a log scale no single row can decide, and with this floor neither can luck in tiny errors.
    floor = tolerance**2 + 0.5 * abs(told).mean(0) ** 2
    gains = 0.5 * np.log((blind**2 + floor) / (told**2 + floor))
    old_only = white[:old, :old]
    misses = y[old:] - one_world[old:, :old] @ (old_only.T @ (old_only @ y[:old]))
    usual = abs(_held_out_errors(old_only, y[:old])).mean(0)
    stepped = (np.diff(np.sort(y[:old], axis=0), axis=0) == 0).mean(0) > 0.5
    doubt = gains.std(0) / np.sqrt(len(x))
    return Verdict(gains.mean(0), doubt, abs(misses).mean(0), SURPRISE * usual * stepped)
