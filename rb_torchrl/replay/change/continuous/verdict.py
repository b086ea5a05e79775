"""What a test of new rows against old ones has found."""

from typing import NamedTuple

import numpy as np

# A change is proven when the evidence passes a test's margin with this many standard errors.
CONFIDENCE = 3.0
# With these it is worth another look, and beyond doubt.
LIKELY, CERTAIN = 2.0, 5.0
# Old rows that miss new outcomes by this many spreads are grossly wrong, for whatever reason.
GROSS = 1.5


class Verdict(NamedTuple):
    """Each field has one number for each outcome."""

    excess: np.ndarray  # How far the evidence is past the test's margin.
    doubt: np.ndarray  # The standard error of that.
    miss: np.ndarray  # How wrong the old rows are about the new, as a share of the spread.
    excused: np.ndarray  # How large a miss may be and still prove nothing.

    @property
    def scores(self) -> np.ndarray:
        """The excess, in standard errors."""
        return self.excess / (self.doubt + 1e-9)

    @property
    def proven(self) -> np.ndarray:
        return (self.scores > CONFIDENCE) & (self.miss > self.excused)

    @property
    def column(self) -> int:
        """The outcome with the strongest evidence."""
        spare = self.excess - CONFIDENCE * self.doubt
        return int(np.argmax(np.where(self.proven, spare, -np.inf) if self.changed else spare))

    @property
    def changed(self) -> bool:
        return bool(self.proven.any())

    @property
    def worst_miss(self) -> float:
        """The largest miss among the outcomes that have changed."""
        return float(self.miss[self.proven].max())

    @property
    def quiet(self) -> bool:
        """Whether more rows of the same kind would be unlikely to prove a change."""
        return bool(self.scores.max() < 1)

    def clears(self, column: int) -> bool:
        """Whether this is evidence that an outcome has not changed, and no other has either."""
        return self.quiet and bool(self.scores[column] < -1)


class Finding(NamedTuple):
    """A verdict, and where and how it was reached."""

    verdict: Verdict
    region: np.ndarray | None = None  # None is everywhere.
    slight: bool = False  # Whether it is from the test for a shift.

    @property
    def changed(self) -> bool:
        return self.verdict.changed

    def with_caution(self) -> "Finding":
        """The same for old rows from a far worse policy.

        It seldom earned a sparse reward, and its other gait passes more easily for a shift.
        """
        excess, doubt, miss, excused = self.verdict
        doubt = 1.5 * doubt if self.slight else doubt
        return self._replace(verdict=Verdict(excess, doubt, miss, 2 * excused))


def pooled(verdicts: list[Verdict]) -> Verdict:
    """The verdict of several tests on different new rows."""
    excess, doubt, miss, excused = np.mean(verdicts, axis=0)
    return Verdict(excess, doubt / np.sqrt(len(verdicts)), miss, excused)


def moves_in_steps(outcomes: np.ndarray) -> np.ndarray:
    """Which outcomes mostly repeat, as a sparse reward does. Smooth models follow them badly."""
    return (np.diff(np.sort(outcomes, axis=0), axis=0) == 0).mean(0) > 0.5
