"""`EqualRowsDetector`: keeps the worlds that a run has met, and turns verdicts into decays."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.discrete import summaries
from rb_torchrl.replay.change.discrete.review import Review
from rb_torchrl.replay.change.discrete.world import Alarm, World
from rb_torchrl.replay.change.eras import Eras
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

# The present world, and the earlier ones that can return.
WORLDS = 4
# New rows wait until they are this share of all rows, or of those since a group was suspected.
WAITING, WAITING_IN_DOUBT = 1 / 512, 1 / 8
FIRST_BLOCK, CALM_BLOCK, FULL_BLOCK = 32, 8, 256
# A bulk write is shown in part. If that leaves fewer than SPARSE rows a group, the rest are read
# too, until ENOUGH rows have been learned.
SPARSE, ENOUGH = 8, 65_536
# The most states whose other actions are doubted at once.
PLACES = 64


class EqualRowsDetector:
    """Compares each new row's outcome with those of earlier rows of its state and action.

    A group whose outcomes change loses its own older rows. When most groups change at once, a new
    world begins and all older rows fade. Either is undone when the old outcomes return.
    """

    VERSION: ClassVar[int] = 1

    def __init__(self) -> None:
        self._worlds: list[World] = []  # The present one first.
        self._eras, self._review, self._endings = Eras(), Review(), summaries.Endings()
        self._newest = self._learned = 0

    @property
    def block(self) -> int:
        if not self._worlds:
            return FIRST_BLOCK
        calm = 0 if self._review.hurried else self._newest - self._worlds[0].suspected
        usual = min(max(self._newest * WAITING, CALM_BLOCK), FULL_BLOCK)
        return max(int(min(usual, calm * WAITING_IN_DOUBT)), 1)

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        if not len(new.row):
            return []
        new, earlier, review = self._filled_in(new, stored), self._eras, self._review
        self._newest, self._learned = int(new.serial[-1]), self._learned + len(new.row)
        review.earn(len(new.row))
        wide, local = self._learn(new)
        if not (wide or local or review.is_due(self._newest)):
            return []

        before, world = stored.decays(), self._worlds[0]
        decays = before.copy()
        if wide:
            decays = self._eras.decays(earlier, stored.serials, decays, min(wide).began)
            review.end_caution(decays)
            review.has_spread = True  # A world that is left drops its latest changes from record.
        elif novel := [alarm for alarm in local if alarm.novel]:
            review.be_cautious(stored, decays, max(novel).began)
            slipping = [alarm.row for alarm in novel if alarm.slips]
            review.places = (review.places + summaries.places_of(new)[slipping].tolist())[-PLACES:]
        if wide or local:
            review.unread = len(decays) if world.has_changed else 0
        if review.unread:
            review.read_on(stored, decays, world, self._eras, new.state.shape[1])
        if 0 < review.cautious_until <= self._newest:
            review.end_caution(decays)
        rows = np.flatnonzero(decays != before)
        if not (wide or local):
            return [Revision(rows, decays[rows])]
        first = min(wide or local)
        column = summaries.column_of(new, first.row, first.lane)
        return [Revision(rows, decays[rows], first.began, column)]

    def _filled_in(self, new: Transitions, stored: StoredRows) -> Transitions:
        """`new`, or more of the rows that it was picked from if its groups are too many for it."""
        shown, room = len(new.row), ENOUGH - self._learned
        if min(new.serial[-1] - new.serial[0], room) < 2 * shown:
            return new
        if len(np.unique(summaries.keys_of(new, summaries.places_of(new)))) * SPARSE < shown:
            return new
        serials = stored.serials
        rows = np.flatnonzero((serials >= new.serial[0]) & (serials <= new.serial[-1]))
        rows = rows[serials[rows].argsort()]
        count = min(len(rows), room * len(np.unique(new.row)) // shown)
        more = stored.read(rows[np.linspace(0, len(rows) - 1, count, dtype=int)])
        return more if len(more.row) > shown else new

    def _learn(self, new: Transitions) -> tuple[list[Alarm], list[Alarm]]:
        """The changes of the whole world that these rows show, and those of single groups."""
        keys, values = summaries.keys_of(new, summaries.places_of(new)), summaries.values_of(new)
        columns, tested = (keys, values, np.array(new.serial)), np.arange(len(keys))
        if (usual := self._endings.usual(new.ended)) is not None:
            columns, tested = (keys[usual], values[usual], new.serial[usual]), tested[usual]
        self._worlds = self._worlds or [World(0, values.shape[1])]
        wide: list[Alarm] = []
        local: list[Alarm] = []
        start = 0
        while start < len(tested):
            block = [column[start : start + FULL_BLOCK] for column in columns]
            if alarm := self._poll(*block):
                wide.append(alarm._replace(row=tested[start + alarm.row]))
                start += alarm.row + 1
            else:
                alarms = self._worlds[0].test(*block)
                local += [alarm._replace(row=tested[start + alarm.row]) for alarm in alarms]
                start += FULL_BLOCK
        return wide, local

    def _poll(self, keys: np.ndarray, values: np.ndarray, serials: np.ndarray) -> Alarm | None:
        """Go back to an earlier world, or else on to a new one, if the groups vote for it."""
        present = self._worlds[0]
        for world in [*self._worlds[1:], present]:
            if alarm := world.poll(keys, values, serials):
                present.leave(alarm)
                chosen = World(alarm.began, values.shape[1]) if world is present else world
                chosen.left_in = -1
                self._worlds = [chosen, *(w for w in self._worlds if w is not chosen)][:WORLDS]
                present.polls["lead"] = 0
                self._eras = self._eras.then(alarm.began, chosen.name)
                return alarm
        return None

    def mark_change(self, stored: StoredRows) -> None:
        """Start again, and never restore the rows that are stored now."""
        self._worlds, self._eras, self._review = [], Eras.after(stored.serials), Review()

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {
            "progress": np.array([len(self._worlds), self._newest, self._learned], np.int64),
            "eras": self._eras.table.copy(),
            "review": self._review.to_array(),
            "endings": np.array(list(vars(self._endings).values()), float),
        }
        for i, world in enumerate(self._worlds):
            state |= {f"{i}_{name}": array for name, array in world.state_dict().items()}
        return state

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        self = cls()
        worlds, self._newest, self._learned = state["progress"].tolist()
        self._eras, self._review = Eras(state["eras"]), Review.from_array(state["review"])
        self._endings = summaries.Endings(*state["endings"])
        for i in range(worlds):
            own = {name[2:]: array for name, array in state.items() if name.startswith(f"{i}_")}
            self._worlds.append(World.from_state(own))
        return self
