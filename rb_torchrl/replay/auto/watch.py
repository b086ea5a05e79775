"""The state of the test for a change, for each partition."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rb_torchrl.replay.auto import alarms, cusum
from rb_torchrl.replay.layout import MAX_FIELDS, After, last_name
from rb_torchrl.replay.rows import Field, fields
from rb_torchrl.replay.sharing import Shareable, zeros
from rb_torchrl.replay.store import Snapshot

# The most groups that are watched at once. The largest are kept.
WATCHED = 8192
REWARD = After(None)


@lru_cache(maxsize=MAX_FIELDS)
def _next_keys(key: Any) -> tuple[Any, Any, After] | None:
    """The two keys that may hold a state's next value, and its label. An action has none."""
    if last_name(key) == "action":
        return None
    path = (key,) if isinstance(key, str) else key
    return ("next", *path), (*path[:-1], f"next_{path[-1]}"), After(key)


def outcomes(data: Any, causes: list[Field]) -> list[Field]:
    """The fields that say what followed: the reward, and the next value of each state."""
    found = fields(data, ("next", "reward"), REWARD) or fields(data, "reward", REWARD)
    previous = None
    for key, _ in causes:
        if key != previous and (names := _next_keys(key)):
            nested, flat, label = names
            found += fields(data, nested, label) or fields(data, flat, label)
        previous = key
    return found


class Watch(Shareable):
    def __init__(self, partitions: int, capacity: int) -> None:
        self.capacity = capacity
        self.tags = zeros((partitions, WATCHED), alarms.TAG)
        self.entries = zeros((partitions, WATCHED), cusum.ENTRY)
        self.totals = zeros((partitions,), alarms.TOTAL)

    def see(
        self, layout: tuple[np.ndarray, ...], keys: np.ndarray, partitions: np.ndarray
    ) -> tuple[np.ndarray, list[tuple[int, float]]]:
        """The decay that each row adds to its group's older rows, and (row, decay) for all."""
        state = self.tags, self.entries, self.totals, self.capacity
        return alarms.watch(*state, layout, keys, partitions)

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
    kinds = {
        "ways": np.dtype("i8"),
        "tags": alarms.TAG,
        "entries": cusum.ENTRY,
        "totals": alarms.TOTAL,
    }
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
