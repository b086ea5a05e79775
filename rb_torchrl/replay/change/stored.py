"""The stored rows as a detector sees them: one run's, by row, with the decays that it gave."""

from typing import Any

import numpy as np

from rb_torchrl.replay.change.interface import Transitions
from rb_torchrl.replay.rows.episodes import Episodes
from rb_torchrl.replay.rows.transitions import TransitionReader
from rb_torchrl.replay.stores.base import ALL, WeightStore


class Decays:
    """Where a detector's decays go: by default, straight to the store."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store

    def get(self, partition: int, rows: Any = ALL) -> np.ndarray:
        return self.store.column("decay", partition, rows).numpy(force=True)

    def set(self, partition: int, rows: np.ndarray, decays: np.ndarray) -> None:
        self.store.set_decay(self.store.partitions.slots(partition, rows), decays)


class SliceDecays(Decays):
    """A slice is as out of date as its most contradicted row, so its start gets that decay."""

    def __init__(self, store: WeightStore, episodes: Episodes) -> None:
        super().__init__(store)
        self.episodes = episodes

    def get(self, partition: int, rows: Any = ALL) -> np.ndarray:
        return self.episodes.own_decay[: self.store.filled[0]][rows].copy()

    def set(self, partition: int, rows: np.ndarray, decays: np.ndarray) -> None:
        self.episodes.own_decay[rows] = decays
        self.spread()

    def spread(self) -> None:
        decays = self.episodes.slice_decays(self.store.filled.item(0))
        moved = np.flatnonzero(decays != super().get(0))
        super().set(0, moved, decays[moved])


class StoredRun:
    """The `StoredRows` of the detectors' interface. With `keyed`, keys are the user's groups."""

    def __init__(
        self, reader: TransitionReader, given: Decays, partition: int, keyed: bool
    ) -> None:
        self.reader, self.given, self.partition, self.keyed = reader, given, partition, keyed
        self.store = given.store

    @property
    def serials(self) -> np.ndarray:
        return self.store.serials(self.partition)

    def decays(self) -> np.ndarray:
        return self.given.get(self.partition)

    def read(self, rows: np.ndarray) -> Transitions:
        return self.by_row(self.reader.read(self.store.partitions.slots(self.partition, rows)))

    def by_row(self, found: Transitions) -> Transitions:
        """From transitions that have been read by slot."""
        rows = self.store.partitions.rows(found.row)
        keys = self.store.column("key", self.partition, rows) if self.keyed else None
        return found._replace(row=rows, group=None if keys is None else keys.numpy(force=True))
