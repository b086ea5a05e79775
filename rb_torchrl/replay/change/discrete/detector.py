"""`EqualRowsDetector`: keeps the worlds that a run has met, and turns verdicts into decays."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.discrete.summaries import Endings, column_of, keys_of, values_of
from rb_torchrl.replay.change.discrete.world import World
from rb_torchrl.replay.change.eras import FADE, Eras
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

# The present world, and the earlier ones that can return.
WORLDS = 4
# Rows wait until they are this share of all rows so far, and no longer than FULL_BLOCK.
WAITING, FIRST_BLOCK, FULL_BLOCK = 1 / 512, 32, 256
# Finding a changed group's rows means reading the storage. One call reads up to MOST_READ rows, in
# pieces of PIECE numbers. Each new row allows READS more, and up to SAVED_READS are kept for later.
MOST_READ, PIECE, READS, SAVED_READS = 2**18, 2**21, 64, 2**22
# A fade leaves at least this many rows' weight, so that one new row never fills a batch.
FEWEST_ROWS = 16


class EqualRowsDetector:
    """Compares each new row's outcome with those of earlier rows of its state and action.

    A group whose outcomes change loses its own older rows. When most groups change at once, a new
    world begins and all older rows fade. Either is undone when the old outcomes return.
    """

    VERSION: ClassVar[int] = 1

    def __init__(self) -> None:
        self._worlds: list[World] = []  # The present one first.
        self._eras, self._endings = Eras(), Endings()
        self._newest = 0
        # The next row to read, how many are still to be read, and how many may be.
        self._cursor, self._unread, self._reads = 0, 0, SAVED_READS

    @property
    def block(self) -> int:
        if not self._worlds:
            return FIRST_BLOCK
        # After a suspicion, the next rows are judged at once.
        calm = self._newest - self._worlds[0].suspected
        hurried = self._unread and self._reads >= MOST_READ
        return 1 if hurried else max(min(int(self._newest * WAITING), calm // 8, FULL_BLOCK), 1)

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        if not len(new.row):
            return []
        keys, values, serials = keys_of(new), values_of(new), np.array(new.serial)
        self._newest = int(serials[-1])
        if not self._worlds:
            self._worlds = [World(0, values.shape[1])]
        tested = np.arange(len(keys))
        if (usual := self._endings.usual(new.ended)) is not None:
            tested, keys, values, serials = (
                tested[usual],
                keys[usual],
                values[usual],
                serials[usual],
            )

        earlier, wide, local, start = self._eras, [], [], 0
        while start < len(keys):
            part = slice(start, start + FULL_BLOCK)
            if found := self._poll(keys[part], values[part], serials[part]):
                row, lane, began = found
                wide.append((began, column_of(new, tested[start + row], lane)))
                start += row + 1
                continue
            for row, lane, began in self._worlds[0].test(keys[part], values[part], serials[part]):
                local.append((began, column_of(new, tested[start + row], lane)))
            start += FULL_BLOCK

        revisions = [self._eras.revise(earlier, stored, *min(wide))] if wide else []
        if local or wide:
            self._unread = len(stored.serials) if len(self._worlds[0].spans) else 0
        self._reads = min(self._reads + READS * len(new.row), SAVED_READS)
        if self._unread or local:
            rows, decays = self._review(stored, new.state.shape[1])
            news = min(local) if local and not wide else (None, 0)
            revisions.append(Revision(rows, decays, *news))
        return revisions

    def _poll(
        self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray
    ) -> tuple[int, int, int] | None:
        """Change worlds if the groups vote for it. Gives the row, the lane and the first serial."""
        present = self._worlds[0]
        for world in [*self._worlds[1:], present]:
            if found := world.poll(keys, values, serials):
                _, lane, began = found
                present.leave(began, lane)
                chosen = World(began, values.shape[1]) if world is present else world
                chosen.left_in = -1
                self._worlds = [chosen, *(w for w in self._worlds if w is not chosen)][:WORLDS]
                for other in self._worlds:
                    other.polls["lead"] = 0
                self._eras = self._eras.then(began, chosen.name)
                return found
        return None

    def _review(self, stored: StoredRows, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Read on through the storage, and give new decays to the rows of changed groups."""
        size = len(stored.serials)
        count = min(self._unread, self._reads, MOST_READ, size)
        rows = (self._cursor + np.arange(count)) % size
        self._cursor = (self._cursor + count) % size
        self._unread, self._reads = self._unread - count, self._reads - count
        rows = rows[self._eras.trusts(stored.serials[rows])]

        judged, stale = np.zeros((2, size), bool)
        step = PIECE // max(width, 1) + 1
        for start in range(0, len(rows), step):
            piece = stored.read(rows[start : start + step])
            changed, out_of_date = self._worlds[0].verdicts(keys_of(piece), piece.serial)
            judged[piece.row[changed]] = stale[piece.row[changed[out_of_date]]] = True
        faded = np.count_nonzero(stale)
        lacking = FEWEST_ROWS - (size - faded)
        fade = max(np.log(faded / lacking), 0.0) if faded and lacking > 0 else FADE
        rows = np.flatnonzero(judged)
        return rows, fade * stale[rows]

    def mark_change(self, stored: StoredRows) -> None:
        """Start again. The stored rows then belong to no world, so nothing restores them."""
        self._worlds, self._unread = [], 0
        self._eras = Eras(np.array([[stored.serials.max(initial=0) + 1], [0]]))

    def state_dict(self) -> dict[str, np.ndarray]:
        progress = len(self._worlds), self._newest, self._cursor, self._unread, self._reads
        state = {
            "progress": np.array(progress, np.int64),
            "eras": self._eras.table.copy(),
            "endings": np.array(list(vars(self._endings).values()), float),
        }
        for i, world in enumerate(self._worlds):
            state |= {f"{i}_{name}": array for name, array in world.state_dict().items()}
        return state

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        self = cls()
        worlds, self._newest, self._cursor, self._unread, self._reads = state["progress"].tolist()
        self._eras, self._endings = Eras(state["eras"]), Endings(*state["endings"])
        for i in range(worlds):
            own = {name[2:]: array for name, array in state.items() if name.startswith(f"{i}_")}
            self._worlds.append(World.from_state(own))
        return self
