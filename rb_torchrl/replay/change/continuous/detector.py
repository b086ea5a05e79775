"""Which new rows to compare with which old ones, and what to conclude."""

from dataclasses import astuple
from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.continuous.comparison import Comparison
from rb_torchrl.replay.change.continuous.fades import Fade, Fades, depth, within, without
from rb_torchrl.replay.change.continuous.model import Scale
from rb_torchrl.replay.change.continuous.review import Review
from rb_torchrl.replay.change.continuous.samples import (
    FEWEST,
    MOST,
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
from rb_torchrl.replay.change.continuous.schedule import LONGEST_WAIT, Schedule
from rb_torchrl.replay.change.continuous.screen import Screen
from rb_torchrl.replay.change.continuous.threads import one_thread
from rb_torchrl.replay.change.continuous.verdict import CERTAIN, GROSS, LIKELY, Finding
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

LARGEST_BLOCK = 256


def _fewest(rows: Transitions) -> int:
    """How many rows a test needs. With fewer rows than causes, a model can fit anything."""
    return min(max(rows.state.shape[1] + rows.action.shape[1], FEWEST + 2), MOST)


class ModelDetector:
    """Fades the rows that newer ones contradict, and restores them when newer ones agree again.

    Rows are compared when the screen suspects a change, and at audits, which find drifts and the
    changes that the screen missed.
    """

    VERSION: ClassVar[int] = 3

    def __init__(self) -> None:
        self._history, self._fades, self._block = History(), Fades(), FEWEST
        self._start_world(0, 0)

    def _start_world(self, serial: int, age: int) -> None:
        self._plan = Schedule(serial, age, audit_at=max(2 * age, Schedule.audit_at))
        self._screen: Screen | None = None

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
        plan = self._plan
        plan.age += len(block.row)
        if self._fades.cursor >= 0:
            self._fades.sweep(view, view.decays.copy(), None, 0)
        if self._screen and (sign := self._screen.watch(block)) is not None:
            self._raise_suspicion(view, self._screen, sign)
        if plan.suspect and plan.age >= plan.examine_at:
            self._examine(view)
        elif last and plan.age >= plan.audit_at:
            self._audit(view)
        if self._plan.doubted and plan.age >= plan.recheck_at:
            self._recheck(view)
        plan = self._plan  # A new world may have begun.
        if plan.age >= plan.refit_at and not plan.suspect:
            rows = view.read(view.latest(plan.since), 2 * WINDOW)
            if len(rows.row) >= FEWEST:
                self._screen = Screen.fit(rows, self._screen)
            plan.plan_refit()

    def _raise_suspicion(self, view: View, screen: Screen, sign: int) -> None:
        suspected = len(view.latest(int(screen.began[sign])))
        rows = view.read(view.latest(self._plan.since)[-2 * suspected - 1 :], RECENT)
        if len(rows.row) < 2:
            return
        onset = screen.onset(rows, sign)
        # Waiting for half a block lets a short burst of bad rows pass without a fade.
        needed = max(_fewest(rows), self._block // 2)
        count = int((rows.serial >= onset).sum())
        self._plan.raise_suspicion(onset, needed - count, count)

    def _trusted(self, view: View, start: int, stop: int) -> np.ndarray:
        any_faded = bool(self._fades.standing) or self._fades.first > 1
        return view.between(start, stop, unfaded=any_faded)

    def _since(self, view: View, suspect: int, most: int) -> tuple[Transitions, Comparison, int]:
        """Some of the rows since a suspected change, their comparison, and the count of all."""
        rows = view.latest(suspect)
        old = view.read(self._trusted(view, 0, suspect - self._gap), POOL)
        new = view.read(rows, most)
        return new, Comparison(new, old), self._history.transitions_in(len(rows))

    @property
    def _gap(self) -> int:
        """A change may have begun this many rows earlier than suspected, so they are not old."""
        return self._history.rows_for(min(WINDOW, self._plan.age // 8))

    def _onset(self, view: View, suspect: int, comparison: Comparison, found: Finding) -> int:
        count = 2 * (len(view.latest(suspect)) + self._gap)
        around = view.read(view.latest(self._plan.since)[-count:], RECENT)
        return comparison.onset(around, found.verdict.column, found.region) or suspect

    def _examine(self, view: View) -> None:
        """Look for a clear change, soon after the screen has suspected one."""
        plan = self._plan
        new, comparison, count = self._since(view, plan.suspect, WINDOW)
        found = comparison.search()
        if found and found.changed:
            self._change(view, new, found, self._onset(view, plan.suspect, comparison, found))
            return
        if count < MOST or (found and (found.region is not None or found.verdict.excess.max() > 0)):
            plan.plan_wide_audit()
        if 0 < count < WINDOW and not (found and found.verdict.quiet):
            plan.examine_at = plan.age + max(count, FEWEST)
        else:
            plan.end_examination()
        self._review(view, new, thorough=False)

    def _recheck(self, view: View) -> None:
        """Look for a slight change, now that enough rows have followed a suspicion."""
        plan = self._plan
        new, comparison, count = self._since(view, plan.doubted, 2 * WINDOW)
        found = comparison.search_for_shift()
        if found and found.changed:
            self._change(view, new, found, self._onset(view, plan.doubted, comparison, found))
        elif found and not found.verdict.quiet and count < 2 * WINDOW:
            plan.recheck_at = plan.age + WINDOW // 4
        else:
            plan.end_recheck()

    def _audit(self, view: View) -> None:
        """Compare the newest rows with the older half of the trusted ones, and with the faded."""
        plan = self._plan
        plan.plan_audit()
        if self._audit_can_wait(view):
            return
        wide = not plan.audited
        count = min(plan.age // 2, 2 * WINDOW if wide else WINDOW)
        newest = min(self._history.rows_for(count), len(view.serials) // 2)
        new = view.read(view.latest(plan.since)[-max(newest, 1) :], count)
        plan.audited = plan.age
        if len(new.row) < _fewest(new):
            return
        rows = self._trusted(view, 0, int(new.serial[0]))
        serials = view.serials[rows]
        middle = (max(plan.since, serials.min(initial=new.serial[0])) + new.serial[-1]) // 2
        comparison = Comparison(new, view.read(rows[serials < middle], POOL))
        found = comparison.search_for_any()
        if found and found.slight and found.verdict.scores.max() > LIKELY:
            plan.plan_recheck(int(new.serial[0]), count)  # Against rows of a more recent policy.
        found = found and found.with_caution()
        if not (found and found.changed):
            if found and found.region is not None and not wide:
                plan.plan_wide_audit()
            self._review(view, new, thorough=True)
        elif began := comparison.late_start(found):
            # The newest rows hold both worlds, which blurs the verdict.
            sharper = Comparison(take(new, new.serial >= began), comparison.old).search()
            self._change(view, new, sharper if sharper and sharper.changed else found, began)
        else:
            around = join(view.read(rows, RECENT), new)
            began = comparison.onset(around, found.verdict.column, found.region)
            self._change(view, new, found, began or int(middle))

    def _audit_can_wait(self, view: View) -> bool:
        """Whether nothing is faded, an audit was made not long ago, and old rows look like new."""
        if self._fades.standing or not self._screen or self._plan.age > 2 * self._plan.audited:
            return False
        rows = view.read(evenly(len(view.serials), WINDOW), WINDOW)
        rows = take(rows, rows.serial >= self._plan.since)
        return (
            len(rows.row) >= WINDOW // 2
            and self._plan.age > LONGEST_WAIT // 2
            and self._screen.finds_ordinary(rows)
        )

    def _change(self, view: View, new: Transitions, found: Finding, began: int) -> None:
        """Fade the trusted rows from before a change, and restore any that it has made right."""
        fades, (verdict, region, slight) = self._fades, found
        new = take(new, new.serial >= min(began, new.serial[-1]))
        review, spans = Review(view, fades, new), fades.unfaded(view.oldest, began)
        if review.has_only_left():
            self._plan.suspect = self._plan.doubted = 0
            fades.apply(view)
            return
        rows = int(within(spans, view.serials).sum())
        restored = [
            fade for fade in fades.standing.copy() if review.restores(fade, just_changed=True)
        ]
        if region is None and restored and all(fade.region is not None for fade in restored):
            region = restored[-1].region  # A local change has been reversed.
        for fade in restored:
            if fade.region is None or region is not None:
                spans = without(spans, fade.spans)
        moderate = not restored and verdict.worst_miss < GROSS
        if stage := moderate and fades.is_recent(began, self._history):
            fades.drift_on()
        decay, certain = depth(verdict, rows, stage), bool(verdict.scores.max() > CERTAIN)
        fades.add(Fade(spans, began, decay, verdict.column, region, slight, stage, certain))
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
        counters = [*astuple(self._plan), self._block]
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
        *counters, self._block, self._fades.first, self._fades.cursor = state["counters"].tolist()
        self._plan = Schedule(*counters)
        vars(self._history).update(part("history"))
        if screen := part("screen"):
            arrays, split = [screen[str(i)] for i in range(len(screen))], len(Scale._fields)
            self._screen = Screen(Scale(*arrays[:split]), *arrays[split:])
        while fade := part(f"fade{len(self._fades.standing)}"):
            spans, region = fade.pop("spans"), fade.pop("region", None)
            numbers = {name: value.item() for name, value in fade.items()}
            self._fades.standing.append(Fade(spans, region=region, **numbers))
        return self
