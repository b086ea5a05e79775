"""The state of the test for a change, for each partition."""

import numpy as np
import torch

from rb_torchrl.replay.auto import cusum, outcomes
from rb_torchrl.replay.rows import Rows
from rb_torchrl.replay.sharing import Shareable, zeros
from rb_torchrl.replay.store import Snapshot

# The most groups that are watched at once. The largest are kept.
WATCHED = 8192
# Of a large write, one row in STRIDE is tested, once its group is well known.
LARGE_WRITE, STRIDE = 1024, 16


class Watch(Shareable):
    def __init__(self, partitions: int, capacity: int) -> None:
        self.capacity = capacity
        self.tags = zeros((partitions, WATCHED), cusum.TAG)
        self.entries = zeros((partitions, WATCHED), cusum.ENTRY)
        self.totals = zeros((partitions,), cusum.TOTAL)

    def fades(self, rows: Rows, keys: np.ndarray, partitions: np.ndarray) -> np.ndarray:
        """For each new row, the decay that it adds to the older rows of its group."""
        stride = min(1 + len(keys) // len(self.totals) // LARGE_WRITE, STRIDE)
        chosen = cusum.choose(self.tags, self.totals, keys, partitions, self.capacity, stride)
        sketches = outcomes.sketch(rows._replace(index=rows.index[chosen[0]]))
        return cusum.test(
            self.tags, self.entries, self.totals, keys, partitions, self.capacity, chosen, sketches
        )

    def forget(self, partition: int) -> None:
        if self.totals["writes"][partition]:
            self.tags[partition] = self.totals[partition] = 0

    def snapshot(self, partition: int) -> Snapshot:
        used = np.flatnonzero(self.tags["rows"][partition])
        entries = self.entries[partition, : int(self.totals["entries"][partition])]
        parts = {
            "watch_ways": used,
            "watch_tags": self.tags[partition, used].view(np.int64),
            "watch_entries": entries.view(np.float64),
            "watch_totals": self.totals[partition : partition + 1].view(np.float64),
        }
        return {name: torch.from_numpy(part.copy()) for name, part in parts.items()}

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        ways, tags, entries, totals = _unpack(snapshot)
        self.forget(partition)
        self.tags[partition, ways] = tags
        self.entries[partition, : len(entries)] = entries
        self.totals[partition] = totals[0]


def _unpack(snapshot: Snapshot) -> list[np.ndarray]:
    kinds = {"ways": np.int64, "tags": cusum.TAG, "entries": cusum.ENTRY, "totals": cusum.TOTAL}
    saved = {name: snapshot[f"watch_{name}"].numpy(force=True) for name in kinds}
    return [np.frombuffer(saved[name].tobytes(), kind) for name, kind in kinds.items()]


def is_sound(snapshot: Snapshot) -> bool:
    """Whether everything in a snapshot points inside the tables."""
    ways, tags, entries, totals = _unpack(snapshot)
    return bool(
        len(ways) == len(tags)
        and ((ways >= 0) & (ways < WATCHED)).all()
        and totals["entries"].tolist() == [len(entries)]
        and np.array_equal(
            np.sort(abs(tags["entry"][tags["entry"] != 0])), np.arange(len(entries)) + 1
        )
    )
