"""Which world each stretch of a run's writes came from, and so which rows are faded."""

import numpy as np

# The decay of a contradicted row. Ten million of them weigh a fiftieth of one new row.
FADE = 20.0
# Rows from before this many changes stay faded.
REMEMBERED = 64


class Eras:
    """Era `i` begins at serial `starts[i]` and is of world `worlds[i]`. The last is the present."""

    def __init__(self, table: np.ndarray | None = None) -> None:
        self.table = np.zeros((2, 1), np.int64) if table is None else np.array(table, np.int64)
        self.starts, self.worlds = self.table

    @classmethod
    def after(cls, serials: np.ndarray) -> "Eras":
        """Eras in which these serials belong to no world, so that nothing restores them."""
        return cls(np.array([[serials.max(initial=0) + 1], [0]]))

    def then(self, start: int, world: int) -> "Eras":
        """These eras, with all rows from `start` on given to `world`."""
        table = np.c_[self.table[:, self.starts < start], [start, world]]
        return Eras(table[:, -REMEMBERED:])

    def trusts(self, serials: np.ndarray) -> np.ndarray:
        """Whether each serial is from the present world."""
        present = np.r_[False, self.worlds == self.worlds[-1]]
        return present[self.starts.searchsorted(serials, "right")]

    def decays(
        self, earlier: "Eras", serials: np.ndarray, decays: np.ndarray, began: int
    ) -> np.ndarray:
        """What some decays become when `earlier` gives way to these eras, from serial `began` on.

        FADE is added and taken away, so a row that was also faded for another reason stays so.
        """
        trusted = self.trusts(serials)
        revised = decays + FADE * (earlier.trusts(serials).astype(float) - trusted)
        return np.where(serials >= began, FADE * ~trusted, revised.clip(0))
