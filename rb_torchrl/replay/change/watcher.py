"""Shows each run's new rows to its detector, a block at a time, and applies what it answers."""

import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rb_torchrl.replay.change import choice
from rb_torchrl.replay.change.interface import Revision, Transitions
from rb_torchrl.replay.change.runs import Change, Run
from rb_torchrl.replay.change.stored import Decays, StoredRun
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.rows.groups import spread_over
from rb_torchrl.replay.stores.base import NEVER, WeightStore

# A row counts as faded once its weight has fallen e-fold.
FADED = 1.0
# The rows that are waited for before a detector is chosen, and the largest block after that.
FIRST_BLOCK, LARGEST_BLOCK = 32, 256
# Up to MOST_JUDGED rows of each write are judged. Past the first ALL_JUDGED rows, a large write
# gets that only if the learner has drawn DRAWS_A_ROW for each, so loading data in bulk stays fast.
MOST_JUDGED, ALL_JUDGED, DRAWS_A_ROW = 4096, 65_536, 8
# Of any write, at least one row in this many is judged.
THINNEST = 64
# For each partition: the last serial and the draws of the last block, the writes at the next
# block and at the next choice of detector, the reader's stride, the count of changes, and the
# writes when the sampler was last emptied.
PROGRESS = np.dtype(
    [
        (name, "i8")
        for name in ("judged", "draws", "due", "next_choice", "stride", "changes", "origin")
    ]
)


class Watcher(Shareable):
    """Processes that share a sampler hand its detector on through a file."""

    derived = ("due",)

    def __init__(self, partitions: int) -> None:
        self.progress = np.zeros(partitions, PROGRESS)
        self._runs = [Run() for _ in range(partitions)]
        self.file: Path | None = None
        # How often the file has been written, and which of those this process holds.
        self.published, self._held = np.zeros(1, np.int64), 0
        self.bind()

    def bind(self) -> None:
        self.due = self.progress["due"]

    @property
    def runs(self) -> list[Run]:
        if self.file and self._held != self.published[0]:
            self._runs, self._held = pickle.loads(self.file.read_bytes()), int(self.published[0])
        return self._runs

    def replace_runs(self, runs: list[Run]) -> None:
        self._runs = runs
        if self.file:
            (partial := self.file.with_suffix(".partial")).write_bytes(pickle.dumps(runs))
            partial.replace(self.file)
            self.published += 1
            self._held = int(self.published[0])

    def clear(self, store: WeightStore) -> None:
        self.replace_runs([Run() for _ in self.progress])
        self.progress[:] = 0
        self.progress["judged"] = self.progress["origin"] = store.writes

    def restart(self, store: WeightStore) -> None:
        """Drop the detectors, which will be rebuilt from the stored rows."""
        for run in self.runs:
            run.detector = None
        self.replace_runs(self.runs)
        self.progress["judged"], self.progress["due"] = store.writes, 0

    def judge(self, due: list[StoredRun], period: int = 1) -> None:
        """Show each of these runs' detectors the rows that have been written since it saw any.

        The next blocks are due at a multiple of `period` rows, so that runs share their reads.
        """
        runs, store = self.runs, due[0].store
        try:
            due = [stored for stored in due if self._is_ready(stored)]
            if due:  # All runs' rows are read together, which costs little more than one run's.
                found = due[0].reader.read(np.concatenate([self._new_slots(s) for s in due]))
                ends = np.bincount(store.partitions.of(found.row), minlength=len(runs)).cumsum()
                for stored in due:
                    own = slice(
                        ends[stored.partition - 1] if stored.partition else 0,
                        ends[stored.partition],
                    )
                    part = Transitions._make(None if v is None else v[own] for v in found)
                    self._show(stored, stored.by_row(part))
                if period > 1:
                    self.due += -self.due % period
        except BaseException:
            for stored in due:  # They may be half changed, and can be rebuilt.
                runs[stored.partition].detector = None
            raise
        self.replace_runs(runs)

    def _is_ready(self, stored: StoredRun) -> bool:
        """Whether a run has a detector, after choosing one if that is due."""
        run, progress = self._runs[stored.partition], self.progress[stored.partition]
        filled, writes, *_ = stored.store.tally.item(stored.partition)
        judged = int(progress["judged"])
        if not run.detector and max(filled, writes - judged) < FIRST_BLOCK:
            progress["due"] = judged + FIRST_BLOCK
            return False
        if not run.detector or writes >= progress["next_choice"]:
            if (stride := stored.reader.find_stride(stored.partition)) != progress["stride"]:
                run.detector = None  # What it has learned was of other pairs of rows.
            progress["stride"], progress["next_choice"] = stride, 2 * writes
            self._choose(run, stored, judged)
        return True

    def _new_slots(self, stored: StoredRun) -> np.ndarray:
        """Those of a run's new rows that are worth judging."""
        store, partition = stored.store, stored.partition
        filled, writes, draws, _ = store.tally.item(partition)
        judged, drawn, *others = self.progress.item(partition)
        newest = max(writes - stored.reader.lag(partition), judged)
        self.progress[partition] = (newest, draws, *others)
        unlimited = writes <= ALL_JUDGED or store.captured  # The host cannot count a graph's draws.
        earned = MOST_JUDGED if unlimited else (draws - drawn) // DRAWS_A_ROW
        count = min(newest - judged, filled)
        chosen = spread_over(
            count, max(min(LARGEST_BLOCK + earned, MOST_JUDGED), count // THINNEST)
        )
        rows = store.rows_with(partition, chosen + (newest - count + 1))
        return store.partitions.slots(partition, rows)

    def _show(self, stored: StoredRun, new: Transitions) -> None:
        partition, detector = stored.partition, self._runs[stored.partition].detector
        assert detector
        for revision in detector.judge(new, stored) if len(new.row) else ():
            self._apply(revision, stored.given, partition, stored.reader.roles.outcome)
        # Small blocks are not worth their cost late in a long run, or where processes take turns.
        writes = stored.store.writes.item(partition)
        patient = self.file or writes > ALL_JUDGED
        self.due[partition] = writes + (LARGEST_BLOCK if patient else detector.block)

    @staticmethod
    def _choose(run: Run, stored: StoredRun, judged: int) -> None:
        """Start the detector that suits the rows, if it is not running, on the trusted ones."""
        roles, serials = stored.reader.roles, stored.serials
        if run.detector and roles.pixels:
            return
        size = 1 if roles.pixels else -(-choice.SAMPLE // math.prod(roles.steps))
        kind = choice.choose(stored.read(spread_over(len(serials), size)))
        if run.detector and kind == run.kind:
            return
        run.kind, run.detector = kind, choice.DETECTORS[kind]()
        earlier = np.flatnonzero((serials <= judged) & (stored.decays() <= FADED))
        earlier = earlier[spread_over(len(earlier), MOST_JUDGED)]
        transitions = stored.read(earlier[np.argsort(serials[earlier], kind="stable")])
        if len(transitions.row):  # Their decays stand, whatever a new detector makes of them.
            run.detector.judge(transitions, stored)

    def _apply(
        self,
        revision: Revision,
        decays: Decays,
        partition: int,
        outcome: Callable[[int], tuple[Any, int | None]],
    ) -> None:
        before = decays.get(partition, revision.rows)
        after = np.where(before < NEVER / 2, revision.decays, before)
        moved = np.flatnonzero(after != before)
        if len(moved):
            decays.set(partition, revision.rows[moved], after[moved])
        changes = self._runs[partition].changes
        faded = int(np.count_nonzero((before <= FADED) & (after > FADED)))
        restored = int(np.count_nonzero((before > FADED) & (after <= FADED)))
        if revision.began is not None:
            origin = int(self.progress["origin"][partition])
            began = max(int(revision.began) - 1 - origin, 0)
            found = int(decays.store.writes[partition]) - origin
            changes.append(Change(began, found, *outcome(int(revision.column)), faded, restored))
            self.progress["changes"][partition] += 1
        elif changes:  # The latest change has turned out deeper, wider or narrower.
            last = changes[-1]
            changes[-1] = last._replace(faded=last.faded + faded, restored=last.restored + restored)

    def mark_change(self, decays: Decays, partition: int, stored: StoredRun | None) -> None:
        """Fade a partition's rows until together they weigh a quarter of a new one."""
        runs, before, writes = self.runs, decays.get(partition), int(decays.store.writes[partition])
        if not len(before):
            return
        faded = Revision(np.arange(len(before)), before + np.log(4 * len(before)), writes + 1)
        self._apply(faded, decays, partition, lambda _: (None, None))
        self.progress["judged"][partition] = writes
        if stored and (detector := runs[partition].detector):
            detector.mark_change(stored)
        else:  # Or it might take the fade for its own, and undo it.
            runs[partition].detector = None
        self.replace_runs(runs)
