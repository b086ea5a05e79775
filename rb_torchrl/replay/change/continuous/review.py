"""Testing faded rows against new ones, so that a fade can be deepened, narrowed or taken back."""

import numpy as np

from rb_torchrl.replay.change.continuous.comparison import Comparison
from rb_torchrl.replay.change.continuous.fades import Fade, Fades, depth, within, without
from rb_torchrl.replay.change.continuous.model import TOLERANCE, places
from rb_torchrl.replay.change.continuous.region import contains
from rb_torchrl.replay.change.continuous.samples import MOST, POOL, RECENT, WINDOW, View, join
from rb_torchrl.replay.change.continuous.verdict import LIKELY, Verdict
from rb_torchrl.replay.change.interface import Transitions

# Faded rows are restored if their error on new rows is this share of their successors', or less.
BETTER = 0.6


def _test(comparison: Comparison, fade: Fade) -> Verdict | None:
    """The test that showed a fade's change."""
    if not fade.slight:
        return comparison.test(fade.region)
    found = comparison.search_for_shift()
    return found.verdict if found else None


def _clears(comparison: Comparison, fade: Fade) -> bool:
    verdict = comparison.test(fade.region)
    return verdict is not None and verdict.clears(fade.column)


def _seems_shifted(comparison: Comparison, fade: Fade) -> bool:
    found = comparison.search_for_shift()
    return found is not None and bool(found.verdict.scores[fade.column] > LIKELY)


class Review:
    """Some new rows, and the fades that they bear on. It edits the fades, but not the decays."""

    def __init__(self, view: View, fades: Fades, new: Transitions) -> None:
        self.view, self.fades, self.new = view, fades, new
        self.first, self.last = int(new.serial[0]), int(new.serial[-1])
        self.edited = False
        self._returned = False  # Whether a restored fade had been right for a time.

    def _rows_of(self, fade: Fade) -> np.ndarray:
        """Those that speak for a fade's world. Rows that others have faded are of another."""
        inside = within(fade.spans, self.view.serials)
        own = inside & (self.view.serials >= self.fades.first)
        return np.flatnonzero(own if own.any() else inside)

    def _read(self, start: int, stop: int, most: int = RECENT) -> Transitions:
        return self.view.read(self.view.between(start, stop), most)

    def restores(self, fade: Fade, just_changed: bool = False, thorough: bool = False) -> bool:
        """Deepen, reshape or withdraw a fade. Returns whether its rows are trusted again."""
        rows, self._returned = self._rows_of(fade), False
        if not len(rows):
            self.fades.standing.remove(fade)
            return False
        comparison = Comparison(self.new, self.view.read(rows, POOL))
        verdict = _test(comparison, fade)
        if verdict and verdict.changed:
            self._deepen(fade, verdict, len(rows))
        elif verdict and self._is_refuted(fade, comparison, verdict, just_changed):
            self.fades.standing.remove(fade)
            return True
        if thorough and fade is self.fades.standing[-1] and not fade.slight:
            self._redraw(fade, comparison.old)
        return False

    def _deepen(self, fade: Fade, verdict: Verdict, rows: int) -> None:
        fades, fade.certain = self.fades, True
        drifting = fades.standing[-1].stage and fades.is_recent(self.last, self.view.history)
        if (decay := depth(verdict, rows, drifting)) > fade.decay:
            fade.decay, self.edited = decay, True

    def _is_refuted(
        self, fade: Fade, comparison: Comparison, verdict: Verdict, just_changed: bool
    ) -> bool:
        if fade.slight:  # A shift is alike everywhere, so any rows that do not show it refute it.
            return bool(verdict.scores[fade.column] < 0.5)
        if not verdict.clears(fade.column):
            return False
        if just_changed:
            return True
        if _seems_shifted(comparison, fade):
            return False
        was_false = self._was_false(fade, comparison.old)
        self._returned = not was_false and self._wins(fade, comparison, verdict)
        return (was_false or self._returned or not fade.certain) and not self.has_only_left()

    def _redraw(self, fade: Fade, old: Transitions) -> None:
        """Draw a fade's region again, from all the rows since its change."""
        settled = self.last - fade.began > self.view.history.rows_for(2 * RECENT)
        if fade.region is None and settled:
            return
        found = Comparison(self._read(fade.began, self.last), old).search()
        if found and found.changed and found.region is not fade.region:
            fade.region, self.edited = found.region, True

    def _was_false(self, fade: Fade, old: Transitions) -> bool:
        """Whether the rows that followed an alarm fail to bear it out."""
        earlier = self.fades.unfaded(max(self.fades.first, self.view.oldest), fade.began)
        if len(without(earlier, fade.spans)):
            return False  # Older rows that are trusted bear it out.
        stop = min(fade.began + self.view.history.rows_for(2 * WINDOW), self.last)
        return _clears(Comparison(self._read(fade.began, stop), old), fade)

    def _wins(self, fade: Fade, comparison: Comparison, verdict: Verdict) -> bool:
        """Whether faded rows predict the new ones better than do those that contradicted them.

        Lack of conflict is not enough: it also comes from the agent moving to other states.
        """
        stop = fade.began + self.view.history.rows_for(2 * WINDOW)
        if stop > self.first:
            return False  # Too few rows have followed to stand for their world.
        contest, column = Comparison(self.new, self._read(fade.began, stop)), fade.column
        rival = contest.test(fade.region)
        if rival is None:  # They have never been where the new rows are.
            return bool(verdict.miss[column] < 2 * TOLERANCE)
        if rival.proven[column] or _seems_shifted(contest, fade):
            return True
        if 2 * len(contest.new.row) < len(comparison.new.row):  # Nor where most of them are.
            return bool(verdict.miss[column] < max(BETTER * rival.miss[column], 3 * TOLERANCE))
        if rival.miss[column] < 2 * TOLERANCE:
            return False
        return comparison.in_units(verdict, column) < BETTER * contest.in_units(rival, column)

    def has_only_left(self) -> bool:
        """Whether the agent has walked out of the latest change, which had seemed to be everywhere.

        If so, the fade shrinks to the region that the agent was in.
        """
        if not self.fades.standing or (fade := self.fades.standing[-1]).region is not None:
            return False
        inside = self._read(fade.began, self.first, max(len(self.new.row), MOST))
        old = self.view.read(self._rows_of(fade), POOL)
        found = Comparison(join(inside, self.new), old).search()
        if not (found and found.changed) or (region := found.region) is None:
            return False
        # Given many variables, a tree can part any two stretches of a run.
        simple = np.isfinite(region).any((0, 1)).sum() <= 2
        if not simple or contains(region, places(self.new)).mean() > 0.05:
            return False
        fade.region, self.edited = region, True
        return True

    def interlude(self, restored: Fade) -> Fade | None:
        """A fade for the rows that came between a world and its return, if they contradict it."""
        view = self.view
        old = view.read(self._rows_of(restored), POOL)
        between = view.read(view.between(restored.began, self.first, unfaded=True), RECENT)
        decay, column, region = restored.decay, restored.column, restored.region
        comparison = Comparison(between, old)
        if self._returned:  # They were once proven to, so less evidence will do.
            contradict = not _clears(comparison, restored) or _seems_shifted(comparison, restored)
        else:
            results = comparison.test(region), comparison.search_for_shift()
            contradict = any(result and result.changed for result in results)
        if not contradict:
            return None
        since = self._read(restored.began, self.last)
        began = Comparison(old, between).onset(since, column, region) or self.first
        spans = without(self.fades.unfaded(view.oldest, began), restored.spans)
        return Fade(spans, began, decay, column, region, restored.slight, certain=True)
