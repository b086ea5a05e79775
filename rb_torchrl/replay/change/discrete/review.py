"""Brings the stored rows' decays into line with the changes of single groups."""

from dataclasses import dataclass, field

import numpy as np

from rb_torchrl.replay.change.discrete.summaries import keys_of, places_of
from rb_torchrl.replay.change.discrete.world import World
from rb_torchrl.replay.change.eras import FADE, Eras
from rb_torchrl.replay.change.interface import StoredRows

# Finding a group's rows means reading the storage. One call reads up to MOST_READ rows, in pieces
# of PIECE numbers. Each new row allows READS more, and up to SAVED_READS are kept for later.
MOST_READ, PIECE, READS, SAVED_READS = 2**18, 2**21, 64, 2**22
# A fade leaves at least this many rows' weight, so that one new row never fills a batch.
FEWEST_ROWS = 16
# For this many rows after a group changes, older rows keep just over half of their weight, so the
# few rows that show the change are learned twice as fast. Where moves are noisy, a state's other
# actions sometimes make the move that has changed, and their rows keep less. Both decays are exact
# in float32, so they can be told from those that others have set.
CAUTION_LASTS, CAUTION, SAME_STATE = 1000, 0.625, 5.625


@dataclass
class Review:
    cursor: int = 0  # The next row to read.
    unread: int = 0
    allowance: int = SAVED_READS
    cautious_until: int = 0
    # Whether rows of groups with no change on record may have been faded here, and not by others.
    has_spread: bool = False
    places: list[int] = field(default_factory=list)  # Those whose noisy moves have just changed.

    @property
    def hurried(self) -> bool:
        return self.unread > 0 and self.allowance >= MOST_READ

    def is_due(self, newest: int) -> bool:
        return self.unread > 0 or 0 < self.cautious_until <= newest

    def earn(self, rows: int) -> None:
        self.allowance = min(self.allowance + READS * rows, SAVED_READS)

    def be_cautious(self, stored: StoredRows, decays: np.ndarray, began: int) -> None:
        self.cautious_until = max(self.cautious_until, began + CAUTION_LASTS)
        decays[(decays == 0) & (stored.serials < began)] = CAUTION

    def end_caution(self, decays: np.ndarray) -> None:
        own = decays % FADE
        decays -= own * ((own == CAUTION) | (own == SAME_STATE))
        self.cautious_until, self.places = 0, []

    def read_on(
        self, stored: StoredRows, decays: np.ndarray, world: World, eras: Eras, width: int
    ) -> None:
        """Read the next rows, of `width` numbers each, and write their decays."""
        size = len(decays)
        count = min(self.unread, self.allowance, MOST_READ, size)
        rows = (self.cursor + np.arange(count)) % size
        self.cursor = (self.cursor + count) % size
        self.unread, self.allowance = self.unread - count, self.allowance - count
        rows = rows[eras.trusts(stored.serials[rows])]

        changed, stale, near = np.zeros((3, size), bool)
        step = PIECE // max(width, 1) + 1
        for start in range(0, len(rows), step):
            piece = stored.read(rows[start : start + step])
            places = places_of(piece)
            verdicts = world.verdicts(keys_of(piece, places), piece.serial)
            masks = *verdicts, np.isin(places, self.places)
            for marks, mask in zip((changed, stale, near), masks, strict=True):
                marks[piece.row[mask]] = True  # A row that is a sequence comes several times.
        decays[near & (decays == CAUTION)] = SAME_STATE
        if self.has_spread:
            decays[rows[decays[rows] == FADE]] = 0.0
        self.has_spread |= bool((stale & ~changed).any())
        decays[changed] = 0.0
        faded = np.count_nonzero(stale)
        lacking = FEWEST_ROWS - (size - faded)
        decays[stale] = max(np.log(faded / lacking), 0.0) if faded and lacking > 0 else FADE

    def to_array(self) -> np.ndarray:
        numbers = self.cursor, self.unread, self.allowance, self.cautious_until, self.has_spread
        return np.array([*numbers, *self.places], np.int64)

    @classmethod
    def from_array(cls, array: np.ndarray) -> "Review":
        cursor, unread, allowance, cautious_until, has_spread, *places = array.tolist()
        return cls(cursor, unread, allowance, cautious_until, bool(has_spread), places)
