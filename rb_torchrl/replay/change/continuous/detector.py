"""When to compare new rows with old ones, and what to conclude."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.continuous.comparison import FEWEST, Comparison, Verdict
from rb_torchrl.replay.change.continuous.fades import Fade, Fades, within, without
from rb_torchrl.replay.change.continuous.history import RECENT, History, evenly, take
from rb_torchrl.replay.change.continuous.model import Scale
from rb_torchrl.replay.change.continuous.screen import Screen
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

LARGEST_BLOCK = 256
# How many new transitions, and how many old ones, a comparison chooses from.
WINDOW, POOL = 512, 1536
# Fully faded rows weigh together as much as this many new ones, so that one row never fills a batch.
LEFT = 24
# Rows are fully faded once their outcomes are wrong by this share of the outcomes' spread.
FULL_SIZE = 0.5
# The most transitions between two audits. This bounds their cost in a steady world.
LONGEST_WAIT = 65_536


class _Decays:
    """The stored rows' decays, with the changes made so far in one call of `judge`."""

    def __init__(self, stored: StoredRows) -> None:
        self.stored = stored
        self.revisions: list[Revision] = []
        self._all: np.ndarray | None = None

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.all()[rows]

    def all(self) -> np.ndarray:
        if self._all is None:
            self._all = self.stored.decays()
        return self._all

    def revise(self, decays: np.ndarray, began: int | None, column: int) -> None:
        rows = np.flatnonzero(abs(decays - self.all()) > 1e-4)
        self._all = decays
        if len(rows):
            self.revisions.append(Revision(rows, decays[rows], began, column))


class ModelDetector:
    """Fades the rows that newer ones contradict, and restores them when newer ones agree again.

    A comparison is made when the screen suspects a change, and at *audits*, which come further
    and further apart while nothing happens. Audits find drifts, and changes that the screen missed.
    """

    VERSION: ClassVar[int] = 1
    _COUNTERS = ("_block", "_since", "_age", "_refit_at", "_audit_at", "_suspect", "_examine_at")

    def __init__(self) -> None:
        self._history, self._fades = History(), Fades()
        self._screen: Screen | None = None
        self._block = FEWEST
        self._suspect = 0  # The serial at which a change may have begun, if there is a suspicion.
        self._examine_at = 0
        self._restored: list[Fade] = []
        self._start_world(0)

    def _start_world(self, serial: int, age: int = 0) -> None:
        self._since = serial  # The first serial of the present world.
        self._age = age  # The transitions seen in it. The times below are ages too.
        self._refit_at = 2 * FEWEST
        self._audit_at = max(2 * age, 4 * FEWEST)
        self._screen, self._suspect = None, 0

    @property
    def block(self) -> int:
        return self._block

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        count, decays = len(new.row), _Decays(stored)
        if not (count and new.next_state.shape[1] + new.reward.shape[1]):
            return []
        blocks = -(-count // LARGEST_BLOCK)
        with np.errstate(all="ignore"):  # Huge values overflow, and are then clipped.
            for i in range(blocks):
                part = slice(i * count // blocks, (i + 1) * count // blocks)
                self._see(new if blocks == 1 else take(new, part), decays, last=i == blocks - 1)
        # The more rows there are, the less it matters if a change is found a few rows later.
        rows = min(int(self._history.counts[0]) // 256, len(stored.serials) // 16)
        self._block = min(max(rows, self._history.rows_for(FEWEST)), LARGEST_BLOCK)
        return decays.revisions

    def mark_change(self, stored: StoredRows) -> None:
        self._fades = Fades()
        self._fades.first = int(stored.serials.max(initial=0)) + 1
        self._start_world(self._fades.first)

    def _see(self, block: Transitions, decays: _Decays, last: bool) -> None:
        history, stored = self._history, decays.stored
        block = history.admit(block)
        if not len(block.row):
            return
        self._age += len(block.row)
        if self._fades.cursor >= 0:
            self._settle(decays, block, rest_only=True)
        if self._screen and (column := self._screen.watch(block)) is not None:
            self._raise_suspicion(self._screen, column, stored)
        if self._suspect and self._age >= self._examine_at:
            self._examine(decays)
        elif last and self._age >= self._audit_at:
            self._audit(decays)
        if self._age >= self._refit_at and not self._suspect:
            rows = history.read(stored, history.latest(stored, self._since), 2 * WINDOW)
            if len(rows.row) >= FEWEST:
                self._screen = Screen.fit(rows, self._screen)
            self._refit_at = self._age + min(self._age // 2, 4 * RECENT)

    def _newest(self, stored: StoredRows, since: int, transitions: int) -> Transitions:
        rows = self._history.latest(stored, since)[-self._history.rows_for(transitions) :]
        return self._history.read(stored, rows, transitions)

    def _raise_suspicion(self, screen: Screen, column: int, stored: StoredRows) -> None:
        suspected = len(self._history.latest(stored, int(screen.began[column])))
        rows = self._history.latest(stored, self._since)[-2 * suspected - 1 :]
        rows = self._history.read(stored, rows, RECENT)
        if len(rows.row) < 2:
            return
        self._suspect = screen.onset(rows, column)
        # A burst of bad rows that is shorter than this is not worth a fade.
        needed = max(FEWEST + FEWEST // 2, self._block // 2)
        self._examine_at = self._age + needed - int((rows.serial >= self._suspect).sum())

    def _trusted(self, decays: _Decays, before: int) -> np.ndarray:
        """Some rows from before a serial that are not faded."""
        serials = decays.stored.serials
        rows = evenly(len(serials), 2 * POOL)
        rows = np.union1d(
            rows, self._history.latest(decays.stored)[:: 1 + len(serials) // RECENT // 2]
        )
        rows = rows[(serials[rows] > 0) & (serials[rows] < before)]
        rows = rows[decays.of(rows) == 0]
        if len(rows) < POOL // 2 and len(serials) > 2 * POOL:
            rows = np.flatnonzero((serials > 0) & (serials < before) & (decays.all() == 0))
        return rows

    def _examine(self, decays: _Decays) -> None:
        """Compare the rows since the suspected change with the trusted ones before it."""
        history, stored, began = self._history, decays.stored, self._suspect
        rows = history.latest(stored, began)
        new = history.read(stored, rows, WINDOW)
        old = history.read(stored, self._trusted(decays, began), POOL)
        verdict = Comparison(new, old).verdict()
        age = len(rows) * WINDOW // history.rows_for(WINDOW)
        if verdict and verdict.changed:
            self._change(decays, verdict, began, age, new)
        elif age < WINDOW and not (verdict and verdict.agrees and verdict.region is None):
            self._examine_at = self._age + max(age, FEWEST)
        else:
            self._suspect = 0
            self._review(decays, new, began)

    def _audit(self, decays: _Decays) -> None:
        """Compare the newest rows with the older half of the trusted ones, and with the faded."""
        history, stored = self._history, decays.stored
        wait = min(self._age, max(WINDOW, self._age // 8), LONGEST_WAIT)
        self._audit_at = self._age + wait
        new = self._newest(stored, self._since, min(self._age // 2, WINDOW))
        if len(new.row) < FEWEST:
            return
        rows = self._trusted(decays, history.newest)
        serials = stored.serials[rows]
        present = serials[serials >= self._since]
        middle = min(int(np.median(present)) if len(present) else 0, int(new.serial[0]))
        old = history.read(stored, rows[serials < middle], POOL)
        verdict = Comparison(new, old).verdict()
        if verdict and verdict.changed:
            self._change(decays, verdict, middle, min(self._age // 2, WINDOW // 2), new)
        else:
            self._review(decays, new, int(new.serial[0]))

    def _depth(self, verdict: Verdict, rows: int) -> float:
        """The decay for some rows, which is less if they are only slightly wrong."""
        full = max(np.log(max(rows, 1) / LEFT), 4.0)
        return float(full * min(verdict.size[verdict.proven].max() / FULL_SIZE, 1) ** 2)

    def _change(
        self, decays: _Decays, verdict: Verdict, began: int, age: int, new: Transitions
    ) -> None:
        fades, serials = self._fades, decays.stored.serials
        if not fades.standing and fades.cursor < 0:
            fades.first = max(fades.first, int(serials[decays.all() > 0].max(initial=0)) + 1)
        spans, column = fades.unfaded_before(began), verdict.column
        decay = self._depth(verdict, int(within(spans, serials).sum()))
        fade = Fade(spans, began, decay, column, float(verdict.miss[column]), verdict.region)
        self._start_world(began, age)
        self._reconsider(decays.stored, new)
        for past in self._restored:
            fade.spans = without(fade.spans, past.spans)
        fades.add(fade)
        self._settle(decays, new, began, column)

    def _review(self, decays: _Decays, new: Transitions, began: int) -> None:
        if self._fades.standing and self._reconsider(decays.stored, new):
            if self._restored:
                self._settle(decays, new, began, self._restored[0].column)
            else:
                self._settle(decays, new)

    def _reconsider(self, stored: StoredRows, new: Transitions) -> bool:
        """Test each fade against the present world. Returns whether any has changed."""
        history, serials, revised = self._history, stored.serials, False
        self._restored = []
        present = np.flatnonzero((serials >= self._since) & (serials <= history.newest))
        present = history.read(stored, present, 2 * WINDOW)
        for fade in self._fades.standing.copy():
            rows = np.flatnonzero(within(fade.spans, serials))
            if not len(rows):
                self._fades.standing.remove(fade)
                continue
            old = history.read(stored, rows, POOL)
            now = Comparison(new, old).test_in(fade.region)
            if now is None:
                continue
            # Rows also stop conflicting when the agent moves away from them. So they must predict
            # the new rows better than they did, unless the alarm is recent and was simply false.
            recent = fade.began == self._since and self._age <= 2 * WINDOW
            if now.agrees and (recent or now.miss[fade.column] < 0.7 * fade.miss):
                self._fades.standing.remove(fade)
                self._restored.append(fade)
                revised = True
            elif now.changed:
                verdict = Comparison(present, old).verdict()
                if verdict and verdict.changed:
                    fade.decay = max(fade.decay, self._depth(verdict, len(rows)))
                    if fade.began == self._since or verdict.region is None:
                        fade.region = verdict.region
                    revised = True
        return revised

    def _settle(
        self,
        decays: _Decays,
        sample: Transitions,
        began: int | None = None,
        column: int = 0,
        rest_only: bool = False,
    ) -> None:
        """Bring the rows' decays into line with the fades."""
        wanted = decays.all().copy()
        if not rest_only:
            self._fades.apply(decays.stored, wanted)
        if self._fades.cursor >= 0:
            width = (sample.state.shape[1] + 1) * WINDOW // self._history.rows_for(WINDOW)
            self._fades.sweep(decays.stored, wanted, width)
        decays.revise(wanted, began, column)

    def state_dict(self) -> dict[str, np.ndarray]:
        counters = [getattr(self, name) for name in self._COUNTERS]
        state = {"counters": np.array([*counters, self._fades.first, self._fades.cursor])}
        state |= {f"history.{name}": value for name, value in vars(self._history).items()}
        if self._screen:
            arrays = [*self._screen.scale, *self._screen[1:]]
            state |= {f"screen.{i}": array for i, array in enumerate(arrays)}
        for i, fade in enumerate(self._fades.standing):
            state |= {f"fade{i}.{k}": v for k, v in vars(fade).items() if v is not None}
        return {name: np.array(value) for name, value in state.items()}

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        def part(prefix: str) -> dict[str, np.ndarray]:
            names = [name for name in state if name.startswith(f"{prefix}.")]
            return {name.partition(".")[2]: np.array(state[name]) for name in names}

        self = cls()
        *counters, self._fades.first, self._fades.cursor = state["counters"].tolist()
        vars(self).update(zip(cls._COUNTERS, counters, strict=True))
        vars(self._history).update(part("history"))
        if screen := part("screen"):
            arrays, split = [screen[str(i)] for i in range(len(screen))], len(Scale._fields)
            self._screen = Screen(Scale(*arrays[:split]), *arrays[split:])
        while fade := part(f"fade{len(self._fades.standing)}"):
            began, decay, column, miss = (
                fade[k].item() for k in ("began", "decay", "column", "miss")
            )
            self._fades.standing.append(
                Fade(fade["spans"], began, decay, column, miss, fade.get("region"))
            )
        return self
