"""Where episodes end in a storage that is written in turn, and so where a slice may start.

The storage is a grid: slot `time * width + env`. Time wraps round, and is cut at the cursor.

    episodes    a a a a a | b b | c c c c ‖ d d d       ‖ is the cursor
    starts      x x x . .   . .   x x . .   x . .       for slices of three
"""

from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.rows import reading
from rb_torchrl.replay.rows.reading import Field, NewRows, Rows

NO_ROWS = np.zeros(0, np.int64)
ID_KEYS: list[NestedKey] = [("collector", "traj_ids"), "episode"]
# `cursor` is the time of the newest rows, `times` how many are filled, and `needed` the fewest
# rows that a slice must have; 0 until that is known. `starts` counts the rows that are not barred,
# and `length` is that of a whole slice.
GRID = np.dtype(
    [(name, "i8") for name in ("width", "times", "cursor", "wraps", "by_id", "needed", "starts")]
    + [("length", "i8")]
)


class Marks(NamedTuple):
    """For each row, its episode's id, or else whether it ends one."""

    by_id: bool
    values: np.ndarray


class EpisodeKeys(NamedTuple):
    """As in TorchRL: the kind of key that was named, and failing that the other kind."""

    traj_key: NestedKey | None
    end_keys: list[NestedKey] | None

    def select(self, data: Any) -> list[Field]:
        """The fields that mark episodes, labelled with whether they are ids."""
        id_keys = [self.traj_key] if self.traj_key else ID_KEYS
        end_keys = self.end_keys or [("next", "done")]
        for by_id in (False, True) if self.end_keys else (True, False):
            keys = id_keys if by_id else end_keys
            if found := [field for key in keys for field in reading.fields(data, key, by_id)]:
                return found[:1] if by_id else found
        raise KeyError(
            f"slices need one of {id_keys + end_keys} to tell episodes apart, but the rows have "
            f"{reading.describe_keys(data)}. Name it with traj_key= or end_key="
        )

    def read(self, new: NewRows) -> Marks:
        by_id, parts = False, []
        for rows in map(Rows.on_host, new(self.select)):
            by_id = rows.fields[0].key
            values = [rows.take(values).reshape(len(rows.index), -1) for _, values in rows.fields]
            parts.append(ids_of(values[0][:, 0]) if by_id else np.hstack(values).any(1))
        return Marks(by_id, np.concatenate([NO_ROWS, *parts]))


def ids_of(values: np.ndarray) -> np.ndarray:
    return values.astype("f8").view("i8") if values.dtype.kind == "f" else values.astype("i8")


@inlined
def _is_last(marks: np.ndarray, grid: np.record, time: int, env: int) -> bool:
    """Whether a row is cut off from the next."""
    time %= grid.times
    if time == grid.cursor or (time == grid.times - 1 and not grid.wraps):
        return True
    mark = marks[time * grid.width + env]
    return mark != marks[(time + 1) % grid.times * grid.width + env] if grid.by_id else mark != 0


@kernel
def _review_starts(
    marks: np.ndarray,
    grids: np.ndarray,
    slots: np.ndarray,
    short_too: bool,
    barred: np.ndarray,
    changed: np.ndarray,
) -> int:
    """Put `barred` right wherever `slots` bear on it. Lists those changes, and returns how many."""
    grid, count, at = grids[0], 0, 0
    reach = min(grid.needed, grid.times + 1)  # No longer slice could fit.
    while at < len(slots):  # One turn for each stretch of consecutive times.
        first = last = slots[at] // grid.width
        while at < len(slots) and 0 <= slots[at] // grid.width - last <= 1:
            last, at = slots[at] // grid.width, at + 1
        for env in range(grid.width):
            ahead = 0  # The rows from `time` to its episode's end, as far as they matter.
            for time in range(last + 1 + reach, first - reach - 1, -1):
                ahead = 1 if _is_last(marks, grid, time, env) else ahead + 1
                allowed = ahead >= reach or (short_too and _is_last(marks, grid, time - 1, env))
                slot = time % grid.times * grid.width + env
                if time <= last + 1 and slot < len(barred) and barred[slot] == allowed:
                    barred[slot], changed[count] = not allowed, slot
                    grid.starts, count = grid.starts + 2 * allowed - 1, count + 1
    return count


@kernel
def _unroll(marks: np.ndarray, grids: np.ndarray, starts: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with each row's slot and the number of its slice. Returns the count of rows."""
    grid, count = grids[0], 0
    for number in range(len(starts)):
        first, env = divmod(starts[number], grid.width)
        for time in range(first, first + out.shape[1] // len(starts)):
            out[0, count], out[1, count] = time % grid.times * grid.width + env, number
            count += 1
            if _is_last(marks, grid, time, env):
                break
    return count


@kernel
def _spread_back(marks: np.ndarray, grids: np.ndarray, own: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the largest of `own` in the slice from each row."""
    grid = grids[0]
    for env in range(grid.width):
        largest, found_at, ahead = 0.0, 0, 0
        for time in range(grid.cursor + grid.times, grid.cursor, -1):  # From newest to oldest.
            slot = time % grid.times * grid.width + env
            ahead = 1 if _is_last(marks, grid, time, env) else min(ahead + 1, max(grid.length, 1))
            if ahead == 1 or own[slot] >= largest:
                largest, found_at = own[slot], time
            elif found_at >= time + ahead:  # The largest has dropped off the slice's end.
                largest = -1.0
                for later in range(time + ahead - 1, time - 1, -1):
                    if own[later % grid.times * grid.width + env] >= largest:
                        largest, found_at = own[later % grid.times * grid.width + env], later
            out[slot] = largest


class Episodes(Shareable):
    derived = ("grid", "_changed")

    def __init__(self, slots: int) -> None:
        self.marks, self.grids = np.zeros(slots, np.int64), np.zeros(1, GRID)
        self.own_decay = np.zeros(slots)  # What the detector has said of each row itself.
        self.bind()

    def bind(self) -> None:
        # Each start changes at most once in a review. Pages that are not written take no memory.
        self.grid, self._changed = self.grids[0], np.empty(len(self.marks), np.int64)

    def grow(self, slots: int) -> None:
        self.marks = np.pad(self.marks, (0, slots - len(self.marks)))
        self.own_decay = np.pad(self.own_decay, (0, slots - len(self.own_decay)))
        self.bind()

    def arrays(self) -> dict[str, np.ndarray]:
        fields = {f"grid_{name}": self.grids[name] for name in GRID.names or ()}
        return {"marks": self.marks, "own_decay": self.own_decay} | fields

    def review_starts(self, slots: np.ndarray, short_too: bool, barred: np.ndarray) -> np.ndarray:
        """Update `barred`, of the filled slots, after `slots` have changed. Returns its changes.

        With `short_too`, a slice may also start wherever an episode does.
        """
        count = _review_starts(self.marks, self.grids, slots, short_too, barred, self._changed)
        return self._changed[:count]

    def slice_decays(self, filled: int) -> np.ndarray:
        """For each filled slot, the largest decay of the rows in a slice that starts there."""
        _spread_back(self.marks, self.grids, self.own_decay, out := np.empty(len(self.marks)))
        return out[:filled]

    def unroll(self, starts: np.ndarray, longest: int) -> np.ndarray:
        """The slots of the slices from these starts, and the number of each one's slice."""
        out = np.empty((2, len(starts) * longest), np.int64)
        return out[:, : _unroll(self.marks, self.grids, starts, out)]
