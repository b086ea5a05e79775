"""What a change detector is given, and what it answers. All of it is NumPy arrays.

A detector serves one run. A *row* is a position in that run's storage, and is reused when the
storage wraps. A *serial* counts the run's writes from 1, and is never reused.
"""

from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np


class Transitions(NamedTuple):
    """Causes and outcomes, one transition for each entry of the first dimension.

    A row that is a sequence gives several transitions, and a row with a number that is not finite
    gives none. The outcomes are numbered as columns: those of `next_state`, then those of `reward`.
    """

    row: np.ndarray  # int64 [n]: the row that each is from
    serial: np.ndarray  # int64 [n]: that row's serial
    state: np.ndarray  # float32 [n, states]
    action: np.ndarray  # float32 [n, actions], as stored: numbers, indices or one-hot
    next_state: np.ndarray  # float32 [n, up to states]: the next values of the first states
    reward: np.ndarray  # float32 [n, rewards]; there may be none
    ended: np.ndarray  # bool [n]: whether the episode ended there
    group: np.ndarray | None = None  # int64 [n]: the user's own groups, if any
    image: np.ndarray | None = None  # [n, ...] as stored, if the state is pixels
    next_image: np.ndarray | None = None


class StoredRows(Protocol):
    """The rows that are in the storage now, the newest included."""

    @property
    def serials(self) -> np.ndarray:
        """Each row's serial. A view, which costs nothing and must not be changed or kept."""

    def decays(self) -> np.ndarray:
        """Each row's decay, in O(N)."""

    def read(self, rows: np.ndarray) -> Transitions:
        """The transitions of some rows, in the order given."""


class Revision(NamedTuple):
    """New decays for some rows, in place of those that they have."""

    rows: np.ndarray  # int64, all different
    decays: np.ndarray  # float64, finite and not negative
    began: int | None = None  # The first serial of a change that is news. None adds no record.
    column: int = 0  # The outcome that showed it; -1 is the image.


class Detector(Protocol):
    """Built with no arguments. Its answers depend on nothing but what it has been shown."""

    VERSION: ClassVar[int]  # A saved state of another version is rebuilt from the rows.

    @property
    def block(self) -> int:
        """How many new rows, from 1 to 256, are worth the next call of `judge`."""

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        """Weigh new transitions, oldest first. There may be thousands, and gaps between serials."""

    def mark_change(self, stored: StoredRows) -> None:
        """The world is known to have changed, and every stored row has just been faded."""

    def state_dict(self) -> dict[str, np.ndarray]:
        """All that it has learned, as arrays of plain numbers whose size does not grow with N."""

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        """A detector that goes on exactly as the saved one would."""
