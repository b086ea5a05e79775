"""When to compare new rows with old ones, and what to conclude."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.continuous.comparison import FEWEST, MOST, Comparison
from rb_torchrl.replay.change.continuous.fades import Fade, Fades, depth, within, without
from rb_torchrl.replay.change.continuous.model import Scale
from rb_torchrl.replay.change.continuous.review import Review
from rb_torchrl.replay.change.continuous.samples import (
    POOL,
    RECENT,
    WINDOW,
    History,
    View,
    evenly,
    join,
    narrow,
    take,
    widen,
)
from rb_torchrl.replay.change.continuous.screen import Screen
from rb_torchrl.replay.change.continuous.threads import one_thread
from rb_torchrl.replay.change.continuous.two_worlds import MARGIN, Verdict
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

LARGEST_BLOCK = 256
# The most transitions between two audits. This bounds their cost in a steady world.
LONGEST_WAIT = 65_536


def _fewest(rows: Transitions) -> int:
    """How many rows a test needs. With fewer rows than causes, a model can fit anything."""
    return min(max(rows.state.shape[1] + rows.action.shape[1], FEWEST + 2), MOST)


class ModelDetector:
    """Fades the rows that newer ones contradict, and restores them when newer ones agree again.

    Rows are compared when the screen suspects a change, and at *audits*, which come further and
    further apart while nothing happens. Audits find drifts, and changes that the screen missed.
    """

    VERSION: ClassVar[int] = 2
    _COUNTERS = (
        "_block",
        "_since",
        "_age",
        "_refit_at",
        "_audit_at",
        "_suspect",
        "_examine_at",
        "_audited",
    )

    def __init__(self) -> None:
        self._history, self._fades, self._block = History(), Fades(), FEWEST
        self._start_world(0, 0)

    def _start_world(self, serial: int, age: int) -> None:
        self._since = serial  # The first serial of the present world.
        self._age = age  # The transitions seen in it. The times below are ages too.
        self._refit_at, self._audit_at = 2 * FEWEST, max(2 * age, 4 * FEWEST)
        self._audited = 0  # When an audit last compared rows; 0 if the next is to be a wide one.
        self._screen: Screen | None = None
        self._suspect = 0  # The serial at which a change may have begun, if one is suspected.
        self._examine_at = 0

    @property
    def block(self) -> int:
        return self._block

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        count, view = len(new.row), View(stored, self._history)
        if not (count and new.next_state.shape[1] + new.reward.shape[1]):
            return []
        if not self._history.counts[0]:
            self._fades.first = int(view.serials[view.decays > 0].max(initial=0)) + 1
        blocks, watched = -(-count // LARGEST_BLOCK), narrow(new)
        with one_thread(), np.errstate(all="ignore"):  # Huge values overflow, and are then clipped.
            for i in range(blocks):
                part = slice(i * count // blocks, (i + 1) * count // blocks)
                self._see(take(watched, part), view, last=i == blocks - 1)
        # The more rows there are, the less it matters if a change is found a few rows later.
        rows = min(int(self._history.counts[0]) // LARGEST_BLOCK, len(view.serials) // 16)
        self._block = min(max(rows, self._history.rows_for(FEWEST)), LARGEST_BLOCK)
        return [found._replace(column=widen(found.column, new)) for found in view.revisions]

    def mark_change(self, stored: StoredRows) -> None:
        self._fades = Fades()
        self._fades.first = int(stored.serials.max(initial=0)) + 1
        self._start_world(self._fades.first, 0)

    def _see(self, block: Transitions, view: View, last: bool) -> None:
        block = self._history.admit(block)
        if not len(block.row):
            return
        self._age += len(block.row)
        if self._fades.cursor >= 0:
            self._fades.sweep(view, view.decays.copy(), None, 0)
        if self._screen and (sign := self._screen.watch(block)) is not None:
            self._raise_suspicion(view, self._screen, sign)
        if self._suspect and self._age >= self._examine_at:
            self._examine(view)
        elif last and self._age >= self._audit_at:
            self._audit(view)
        if self._age >= self._refit_at and not self._suspect:
            rows = view.read(view.latest(self._since), 2 * WINDOW)
            if len(rows.row) >= FEWEST:
                self._screen = Screen.fit(rows, self._screen)
            self._refit_at = self._age + min(self._age // 2, LONGEST_WAIT // 4)

    def _raise_suspicion(self, view: View, screen: Screen, sign: int) -> None:
        suspected = len(view.latest(int(screen.began[sign])))
        rows = view.read(view.latest(self._since)[-2 * suspected - 1 :], RECENT)
        if len(rows.row) < 2:
            return
        onset = screen.onset(rows, sign)
        # Waiting for half a block lets a short burst of bad rows pass without a fade.
        needed = max(_fewest(rows), self._block // 2)
        due = self._age + needed - int((rows.serial >= onset).sum())
        self._examine_at = min(due, self._examine_at) if self._suspect else due
        self._suspect = onset

    def _trusted(self, view: View, start: int, stop: int) -> np.ndarray:
        any_faded = bool(self._fades.standing) or self._fades.first > 1
        return view.between(start, stop, unfaded=any_faded)

    def _examine(self, view: View) -> None:
        """Compare the rows since the suspected change with the trusted ones before it."""
        rows = view.latest(self._suspect)
        count = self._history.transitions_in(len(rows))
        # The change may have begun earlier than suspected, and its rows must not count as old.
        gap = self._history.rows_for(min(WINDOW, self._age // 8))
        old = view.read(self._trusted(view, 0, self._suspect - gap), POOL)
        new = view.read(rows, WINDOW)
        comparison = Comparison(new, old)
        verdict, region = comparison.search()
        if verdict and verdict.changed:
            around = view.read(view.latest(self._since)[-2 * (len(rows) + gap) :], RECENT)
            began = comparison.onset(around, verdict.column, region) or self._suspect
            self._change(view, new, verdict, region, began)
            return
        if region is not None or count < MOST or (verdict and verdict.gain.max() > MARGIN):
            self._plan_wide_audit()
        if 0 < count < WINDOW and not (verdict and verdict.quiet):
            self._examine_at = self._age + max(count, FEWEST)
        else:
            self._suspect, self._refit_at = 0, self._age  # The screen was misled by new states.
        self._review(view, new, thorough=False)

    def _audit(self, view: View) -> None:
        """Compare the newest rows with the older half of the trusted ones, and with the faded."""
        self._audit_at = self._age + min(self._age, max(WINDOW, self._age // 8), LONGEST_WAIT)
        if self._audit_can_wait(view):
            return
        wide = not self._audited
        count = min(self._age // 2, 2 * WINDOW if wide else WINDOW)
        newest = min(self._history.rows_for(count), len(view.serials) // 2)
        new = view.read(view.latest(self._since)[-max(newest, 1) :], count)
        self._audited = self._age
        if len(new.row) < _fewest(new):
            return
        rows = self._trusted(view, 0, int(new.serial[0]))
        serials = view.serials[rows]
        middle = (max(self._since, serials.min(initial=new.serial[0])) + new.serial[-1]) // 2
        comparison = Comparison(new, view.read(rows[serials < middle], POOL))
        verdict, region = comparison.search()
        # These old rows may come from a far worse policy, which seldom earned a sparse reward.
        verdict = verdict and verdict._replace(excused=2 * verdict.excused)
        if not (verdict and verdict.changed):
            if region is not None and not wide:
                self._plan_wide_audit()
            self._review(view, new, thorough=True)
        elif began := comparison.late_start(verdict.column, region):
            # The newest rows hold both worlds, which blurs the verdict.
            later = take(new, new.serial >= began)
            sharper, there = Comparison(later, comparison.old).search()
            if sharper and sharper.changed:
                verdict, region = sharper, there
            self._change(view, new, verdict, region, began)
        else:
            began = comparison.onset(join(view.read(rows, RECENT), new), verdict.column, region)
            self._change(view, new, verdict, region, began or int(middle))

    def _plan_wide_audit(self) -> None:
        """A drift, or a change in a small region, shows only once many more rows have come."""
        if self._audited and self._age > 4 * WINDOW:
            self._audit_at, self._audited = self._age + 2 * WINDOW, 0

    def _audit_can_wait(self, view: View) -> bool:
        """Whether nothing is faded, an audit was made not long ago, and old rows look like new."""
        if self._fades.standing or not self._screen or self._age > 2 * self._audited:
            return False
        rows = view.read(evenly(len(view.serials), WINDOW), WINDOW)
        rows = take(rows, rows.serial >= self._since)
        return (
            len(rows.row) >= WINDOW // 2
            and self._age > LONGEST_WAIT // 2
            and self._screen.finds_ordinary(rows)
        )

    def _change(
        self,
        view: View,
        new: Transitions,
        verdict: Verdict,
        region: np.ndarray | None,
        began: int,
    ) -> None:
        """Fade the trusted rows from before a change, and restore any that it has made right."""
        fades = self._fades
        new = take(new, new.serial >= min(began, new.serial[-1]))
        review, spans = Review(view, fades, new), fades.unfaded(view.oldest, began)
        if review.has_only_left():
            self._suspect = 0
            fades.apply(view)
            return
        decay = depth(verdict, int(within(spans, view.serials).sum()))
        restored = [
            fade for fade in fades.standing.copy() if review.restores(fade, just_changed=True)
        ]
        if region is None and restored and all(fade.region is not None for fade in restored):
            region = restored[-1].region  # A local change has been reversed.
        for fade in restored:
            if fade.region is None or region is not None:
                spans = without(spans, fade.spans)
        fades.add(Fade(spans, began, decay, verdict.column, region))
        fades.apply(view, began, verdict.column)
        self._start_world(began, len(new.row))

    def _review(self, view: View, new: Transitions, thorough: bool) -> None:
        """Test fades against new rows: always the latest, and one picked as if by lot."""
        fades = self._fades
        if not (fades.standing and len(new.row)):
            return
        review = Review(view, fades, new)
        other = np.random.default_rng(review.last).integers(len(fades.standing))
        for fade in dict.fromkeys([fades.standing[-1], fades.standing[other]]):
            if review.restores(fade, thorough=thorough):
                if interlude := review.interlude(fade):
                    fades.add(interlude)
                    self._start_world(interlude.began, len(new.row))
                fades.apply(view, interlude.began if interlude else review.first, fade.column)
                return
        if review.edited:
            fades.apply(view)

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
            began, decay, column = int(fade["began"]), float(fade["decay"]), int(fade["column"])
            self._fades.standing.append(
                Fade(fade["spans"], began, decay, column, fade.get("region"))
            )
        return self
