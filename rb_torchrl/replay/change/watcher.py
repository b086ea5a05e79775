"""Shows each run's new rows to its detector, a block at a time, and applies what it answers."""

import math
import pickle
import zlib
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rb_torchrl.replay.change import choice
from rb_torchrl.replay.change.interface import Detector, Revision
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.rows.groups import spread_over
from rb_torchrl.replay.rows.transitions import StoredTransitions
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
KEPT_CHANGES = 1000
# For each partition: the writes and draws at the last block, and the writes at the next block and
# the next choice of detector.
PROGRESS = np.dtype(
    [(name, "i8") for name in ("judged", "draws", "due", "next_choice", "stride", "changes")]
)


class Change(NamedTuple):
    """One change of the world, or of what is believed about it. Times are counts of rows written.

    Attributes:
        began: The rows that had been written before it began.
        found: The rows that had been written when it was found.
        key: The outcome that showed it. None for `mark_change`.
        variable: The position in that entry, flattened. None for an image.
        faded: The rows whose decay it raised above 1.
        restored: The rows whose decay it lowered to 1 or less.
    """

    began: int
    found: int
    key: Any
    variable: int | None
    faded: int
    restored: int


class Run:
    """What one partition's detector has learned, and the latest changes that it found."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.kind = state["kind"] if state else ""
        self.changes = deque(map(Change._make, state["changes"] if state else ()), KEPT_CHANGES)
        self.detector: Detector | None = None
        kind = choice.DETECTORS.get(self.kind)
        if state and kind and state["version"] == kind.VERSION:
            arrays = {name: part.numpy(force=True).copy() for name, part in state["arrays"].items()}
            if state["checksum"] != _checksum(arrays):
                raise ValueError("the change detector's state is damaged")
            self.detector = kind.from_state(arrays)

    def state_dict(self) -> dict[str, Any]:
        learned = self.detector.state_dict() if self.detector else {}
        arrays = {name: np.array(part, order="C") for name, part in learned.items()}
        return {
            "kind": self.kind if self.detector else "",
            "version": self.detector.VERSION if self.detector else 0,
            "arrays": {name: torch.from_numpy(part) for name, part in arrays.items()},
            "checksum": _checksum(arrays),
            "changes": list(map(tuple, self.changes)),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_from_bytes, (pickle.dumps(self.state_dict()),)


def _run_from_bytes(data: bytes) -> Run:
    # In bytes, so that starting a process does not move each tensor to shared memory.
    return Run(pickle.loads(data))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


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
        self.progress["judged"] = store.writes

    def restart(self, store: WeightStore) -> None:
        """Drop the detectors, which will be rebuilt from the stored rows."""
        for run in self.runs:
            run.detector = None
        self.replace_runs(self.runs)
        self.progress["judged"], self.progress["due"] = store.writes, 0

    def judge(self, store: WeightStore, partition: int, stored: StoredTransitions) -> None:
        """Show a partition's detector the rows that have been written since it last saw any."""
        runs, progress = self.runs, self.progress[partition]
        run, (filled, writes, draws, _) = runs[partition], store.tally[partition].item()
        judged, earned = int(progress["judged"]), (draws - int(progress["draws"])) // DRAWS_A_ROW
        if not run.detector and max(filled, writes - judged) < FIRST_BLOCK:
            progress["due"] = judged + FIRST_BLOCK
            return
        most = MOST_JUDGED if writes <= ALL_JUDGED else min(LARGEST_BLOCK + earned, MOST_JUDGED)
        count = min(writes - judged, filled)
        chosen = spread_over(count, max(most, count // THINNEST))
        new = store.rows_with(partition, chosen + (writes - count + 1))
        progress["judged"], progress["draws"] = writes, draws
        try:
            if not run.detector or writes >= progress["next_choice"]:
                progress["stride"], progress["next_choice"] = stored.find_stride(), 2 * writes
                self._choose(run, stored, judged, int(progress["stride"]))
            assert run.detector
            stored.stride = int(progress["stride"])
            if len((transitions := stored.read(new)).row):
                for revision in run.detector.judge(transitions, stored):
                    self._apply(revision, store, partition, stored.roles.outcome)
        except BaseException:
            run.detector = None  # It may be half changed, and can be rebuilt.
            raise
        # Small blocks are not worth their cost late in a long run, or where processes take turns.
        patient = self.file or writes > ALL_JUDGED
        progress["due"] = writes + (LARGEST_BLOCK if patient else run.detector.block)
        self.replace_runs(runs)

    @staticmethod
    def _choose(run: Run, stored: StoredTransitions, judged: int, stride: int) -> None:
        """Start the detector that suits the rows, if it is not running, on the trusted ones."""
        stored.stride, serials = stride, stored.serials
        if run.detector and stored.roles.pixels:
            return
        size = 1 if stored.roles.pixels else -(-choice.SAMPLE // math.prod(stored.roles.steps))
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
        store: WeightStore,
        partition: int,
        outcome: Callable[[int], tuple[Any, int | None]],
    ) -> None:
        before = store.column("decay", partition, revision.rows).numpy(force=True)
        after = np.where(before < NEVER / 2, revision.decays, before)
        moved = np.flatnonzero(after != before)
        store.set_decay(store.partitions.slots(partition, revision.rows[moved]), after[moved])
        if revision.began is not None:
            faded = np.count_nonzero((before <= FADED) & (after > FADED))
            restored = np.count_nonzero((before > FADED) & (after <= FADED))
            began, found = max(int(revision.began) - 1, 0), int(store.writes[partition])
            change = Change(began, found, *outcome(int(revision.column)), int(faded), int(restored))
            self._runs[partition].changes.append(change)
            self.progress["changes"][partition] += 1

    def mark_change(
        self, store: WeightStore, partition: int, stored: StoredTransitions | None
    ) -> None:
        """Fade a partition's rows until together they weigh a quarter of a new one."""
        runs, decays = self.runs, store.column("decay", partition).numpy(force=True)
        if not len(decays):
            return
        depth = np.log(4 * len(decays))
        faded = Revision(np.arange(len(decays)), decays + depth, int(store.writes[partition]) + 1)
        self._apply(faded, store, partition, lambda _: (None, None))
        self.progress["judged"][partition] = store.writes[partition]
        if stored and (detector := runs[partition].detector):
            stored.stride = int(self.progress["stride"][partition])
            detector.mark_change(stored)
        else:  # Or it might take the fade for its own, and undo it.
            runs[partition].detector = None
        self.replace_runs(runs)
