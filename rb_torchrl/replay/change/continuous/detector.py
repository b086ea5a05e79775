"""When to compare new rows with old ones, and what to conclude."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.continuous.comparison import FEWEST, MOST, Comparison
from rb_torchrl.replay.change.continuous.fades import Fade, Fades, within, without
from rb_torchrl.replay.change.continuous.model import TOLERANCE, Scale, places
from rb_torchrl.replay.change.continuous.region import contains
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
    thin,
    widen,
)
from rb_torchrl.replay.change.continuous.screen import Screen
from rb_torchrl.replay.change.continuous.two_worlds import Verdict
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions

LARGEST_BLOCK = 256
# Fully faded rows together weigh as much as this many new ones, so no one row fills a batch.
LEFT = 24
# Rows are fully faded once their outcomes are wrong by this share of the outcomes' spread.
FULL_MISS = 0.4
# The most transitions between two audits. This bounds their cost in a steady world.
LONGEST_WAIT = 65_536


def _fewest(rows: Transitions) -> int:
    """How many rows a test needs. With fewer rows than causes, a model can be made to fit anything."""
    return min(max(rows.state.shape[1] + rows.action.shape[1], FEWEST + 2), MOST)


def _depth(verdict: Verdict, rows: int) -> float:
    """The decay for some rows, which is less if they are only slightly wrong."""
    full = max(np.log(max(rows, 1) / LEFT), 4.0)
    return float(full * min(verdict.miss[verdict.proven].max() / FULL_MISS, 1) ** 2)


class ModelDetector:
    """Fades the rows that newer ones contradict, and restores them when newer ones agree again.

    Rows are compared when the screen suspects a change, and at *audits*, which come further and
    further apart while nothing happens. Audits find drifts, and changes that the screen missed.
    """

    VERSION: ClassVar[int] = 1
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
        self._audited = 0  # When the last audit compared rows.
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
        with np.errstate(all="ignore"):  # Huge values overflow, and are then clipped.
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
        if self._screen and (column := self._screen.watch(block)) is not None:
            self._raise_suspicion(view, self._screen, column)
        if self._suspect and self._age >= self._examine_at:
            self._examine(view)
        elif last and self._age >= self._audit_at:
            self._audit(view)
        if self._age >= self._refit_at and not self._suspect:
            rows = view.read(view.latest(self._since), 2 * WINDOW)
            if len(rows.row) >= FEWEST:
                self._screen = Screen.fit(rows, self._screen)
            self._refit_at = self._age + min(self._age // 2, LONGEST_WAIT // 4)

    def _raise_suspicion(self, view: View, screen: Screen, column: int) -> None:
        suspected = len(view.latest(int(screen.began[column])))
        rows = view.read(view.latest(self._since)[-2 * suspected - 1 :], RECENT)
        if len(rows.row) < 2:
            return
        onset = screen.onset(rows, column)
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
        old = view.read(self._trusted(view, 0, self._suspect), POOL)
        comparison = Comparison(view.read(rows, RECENT), old)
        verdict, region = comparison.search()
        if verdict and verdict.changed:
            around = view.read(view.latest(self._since)[-3 * len(rows) :], RECENT)
            began = comparison.onset(around, verdict.column, region) or self._suspect
            self._change(view, comparison, verdict, region, began)
            return
        # A small region needs many rows before enough of them fall inside it.
        unsettled = verdict is None or not verdict.quiet
        if unsettled and 0 < count < (WINDOW if region is None else RECENT // 2):
            self._examine_at = self._age + max(count, FEWEST)
        else:
            self._suspect, self._refit_at = 0, self._age  # The screen was misled by new states.
        self._review(view, comparison.new, thorough=False)

    def _audit(self, view: View) -> None:
        """Compare the newest rows with the older half of the trusted ones, and with the faded."""
        self._audit_at = self._age + min(self._age, max(WINDOW, self._age // 8), LONGEST_WAIT)
        rows = view.latest(self._since)
        count = min(self._history.rows_for(min(self._age // 2, WINDOW)), len(view.serials) // 2)
        new = view.read(rows[len(rows) - min(count, len(rows)) :], WINDOW)
        if len(new.row) < _fewest(new):
            return
        if self._audit_can_wait(view):
            return
        self._audited = self._age
        rows = self._trusted(view, 0, int(new.serial[0]))
        serials = view.serials[rows]
        middle = (max(self._since, serials.min(initial=new.serial[0])) + new.serial[-1]) // 2
        comparison = Comparison(new, view.read(rows[serials < middle], POOL))
        verdict, region = comparison.search()
        if verdict and verdict.changed:
            if self._screen and self._screen.evidence[verdict.column] > 1 and not self._suspect:
                # The change is so recent that the newest rows hold both worlds.
                self._raise_suspicion(view, self._screen, verdict.column)
                self._audit_at, self._screen.evidence[:] = self._age + len(new.row), 0
                return
            began = comparison.onset(join(view.read(rows, RECENT), new), verdict.column, region)
            self._change(view, comparison, verdict, region, began or int(middle))
            return
        if region is not None and not self._suspect:
            self._suspect, self._examine_at = int(new.serial[0]), self._age + len(new.row)
        self._review(view, new, thorough=True)

    def _audit_can_wait(self, view: View) -> bool:
        """Whether nothing is faded, an audit was made not long ago, and old rows look like new."""
        if self._fades.standing or not self._screen or self._age > 2 * self._audited:
            return False
        rows = view.read(evenly(len(view.serials), WINDOW), WINDOW)
        rows = take(rows, rows.serial >= self._since)
        return (
            len(rows.row) >= WINDOW // 2
            and self._age > 4 * RECENT
            and self._screen.finds_ordinary(rows)
        )

    def _change(
        self,
        view: View,
        comparison: Comparison,
        verdict: Verdict,
        region: np.ndarray | None,
        began: int,
    ) -> None:
        """Fade the trusted rows from before a change, and restore any that it has made right."""
        spans, column = self._fades.unfaded(1, began), verdict.column
        decay = _depth(verdict, int(within(spans, view.serials).sum()))
        new = take(comparison.new, comparison.new.serial >= began)
        if self._has_only_left(view, new):
            self._suspect = 0
            return
        self._start_world(began, len(new.row))
        for fade in self._fades.standing.copy():
            if self._reconsider(view, fade, new, just_changed=True) and (
                fade.region is None or region is not None
            ):
                spans = without(spans, fade.spans)
        self._fades.add(Fade(spans, began, decay, column, region))
        self._fades.apply(view, began, column)

    def _has_only_left(self, view: View, new: Transitions) -> bool:
        """Whether the agent has walked out of a change that seemed to be everywhere.

        If so, the fade shrinks to the region that it was in.
        """
        fade = self._fades.standing[-1] if self._fades.standing else None
        if not (fade and fade.region is None and fade.began == self._since and len(new.row)):
            return False
        inside = view.read(view.between(fade.began, int(new.serial[0])), max(len(new.row), MOST))
        old = view.read(np.flatnonzero(within(fade.spans, view.serials)), POOL)
        verdict, region = Comparison(join(inside, new), old).search()
        if region is None or not (verdict and verdict.changed):
            return False
        # Given many variables, a tree can part any two stretches of a run.
        simple = np.isfinite(region).any((0, 1)).sum() <= 2
        if not simple or contains(region, places(new)).mean() > 0.05:
            return False
        fade.region = region
        self._fades.apply(view)
        return True

    def _review(self, view: View, new: Transitions, thorough: bool) -> None:
        """Test fades against new rows: always the newest fade, and one other in turn."""
        standing = self._fades.standing
        if not standing:
            return
        before = [(fade.decay, id(fade.region)) for fade in standing]
        chosen = {len(standing) - 1, int(self._history.counts[1]) * 7919 % 104_729 % len(standing)}
        for fade in [standing[i] for i in sorted(chosen, reverse=True)]:
            if self._reconsider(view, fade, new, thorough=thorough):
                self._fades.apply(view, self._came_back(view, fade, new), fade.column)
                return
        if before != [(fade.decay, id(fade.region)) for fade in standing]:
            self._fades.apply(view)

    def _reconsider(
        self,
        view: View,
        fade: Fade,
        new: Transitions,
        thorough: bool = False,
        just_changed: bool = False,
    ) -> bool:
        """Deepen, reshape or withdraw a fade. Returns whether its rows are trusted again."""
        rows = np.flatnonzero(within(fade.spans, view.serials))
        if not len(rows):
            self._fades.standing.remove(fade)
            return False
        old = view.read(rows, POOL)
        comparison = Comparison(new, old)
        verdict = comparison.test(fade.region)
        if verdict is None:
            return False
        latest = fade.began == self._since
        if verdict.clears(fade.column) and (
            just_changed or self._is_right_again(view, fade, comparison, verdict)
        ):
            if self._has_only_left(view, new):
                return False
            self._fades.standing.remove(fade)
            return True
        if verdict.changed:
            fade.decay = max(fade.decay, _depth(verdict, len(rows)))
            if thorough and latest:
                # All the rows since the change show best how far it reaches.
                since = view.read(view.between(self._since, int(new.serial[-1])), RECENT)
                verdict, region = Comparison(since, old).search()
                if verdict and verdict.changed:
                    fade.region = region
        return False

    def _is_right_again(
        self, view: View, fade: Fade, comparison: Comparison, verdict: Verdict
    ) -> bool:
        """Whether faded rows are right, or have just stopped conflicting as the agent moved on."""
        new, start = comparison.new, fade.began
        stop = start + self._history.rows_for(2 * WINDOW)
        # An alarm was false if the rows that followed do not bear it out.
        if not len(without(self._fades.unfaded(self._fades.first, start), fade.spans)):
            since = view.read(view.between(start, min(stop, int(new.serial[-1]))), 2 * WINDOW)
            again = Comparison(since, comparison.old).test(fade.region)
            if again and again.clears(fade.column):
                return True
        # They must predict the new rows better than do the rows that contradicted them.
        rivals = view.read(view.between(start, min(stop, int(new.serial[0]))), 2 * WINDOW)
        contest = Comparison(new, rivals)
        rival = contest.test(fade.region)
        column = fade.column
        if rival is None or rival.miss[column] < 2 * TOLERANCE:
            return False
        return comparison.in_units(verdict, column) < 0.9 * contest.in_units(rival, column)

    def _came_back(self, view: View, fade: Fade, new: Transitions) -> int:
        """A world has returned. Fade what came in between, and give the serial of its return."""
        began = int(new.serial[0])
        old = view.read(np.flatnonzero(within(fade.spans, view.serials)), POOL)
        between = view.read(view.between(fade.began, began, unfaded=True), RECENT)
        comparison = Comparison(old, between)
        verdict = Comparison(between, old).test(fade.region)
        if verdict and verdict.changed:
            column, rows = verdict.column, view.between(fade.began, int(new.serial[-1]))
            began = comparison.onset(view.read(rows, RECENT), column, fade.region) or began
            spans = without(self._fades.unfaded(1, began), fade.spans)
            decay = _depth(verdict, int(within(spans, view.serials).sum()))
            self._fades.add(Fade(spans, began, decay, column, fade.region))
            self._start_world(began, len(new.row))
        return began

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
            began, decay, column = (fade[k].item() for k in ("began", "decay", "column"))
            self._fades.standing.append(
                Fade(fade["spans"], began, decay, column, fade.get("region"))
            )
        return self
