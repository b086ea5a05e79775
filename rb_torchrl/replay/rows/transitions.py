"""Reads stored rows as the arrays that a change detector takes."""

import math
import warnings
from typing import Any

import numpy as np
from tensordict import NestedKey

from rb_torchrl.replay.change.interface import Transitions
from rb_torchrl.replay.rows import reading
from rb_torchrl.replay.rows.reading import Field
from rb_torchrl.replay.rows.roles import Path, Roles, find_roles, read_columns
from rb_torchrl.replay.stores.base import WeightStore

# The most environments whose steps may take turns in a flat storage, for rows with no next state.
MOST_ENVIRONMENTS = 1024


def roles_in(
    storage: Any, in_keys: list[NestedKey] | None, out_keys: list[NestedKey] | None
) -> Roles:
    """The roles in a storage's first row, with a warning if there is nothing to judge by."""
    row = storage.get((0,) * storage.ndim if storage.ndim > 1 else 0)
    roles = find_roles(row, in_keys, out_keys)
    if not roles.can_be_judged and reading.is_nested(row):
        warnings.warn(
            'tau="auto" cannot look for changes, so this is plain prioritized replay: the rows '
            f"have {reading.describe_keys(row)}. Name the state and the action with in_keys=, and "
            "the reward and the next state with out_keys=.",
            stacklevel=2,
        )
    return roles


class TransitionReader:
    """Reads by slot, so `Transitions.row` holds slots.

    `strides` says for each partition how many rows apart one environment's steps are.
    """

    def __init__(self, storage: Any, roles: Roles, store: WeightStore, strides: np.ndarray) -> None:
        self.storage, self.roles, self.store, self.strides = storage, roles, store, strides

    def _load(self, slots: np.ndarray, paths: list[Path]) -> tuple[np.ndarray, dict[Path, Any]]:
        """Which rows have the usual shapes, and their entries as [rows, steps, ...]."""
        roles, usual = self.roles, np.zeros(len(slots), bool)
        wanted = [(path, roles.shapes[path]) for path in paths]

        def select(data: Any) -> list[Field]:
            return [field for path in paths for field in reading.fields(data, path)]

        pieces, start = [], 0
        for piece in reading.stored(self.storage, slots, select):
            own = slice(start, start := start + len(piece.index))
            if [(key, values.shape[piece.lead :]) for key, values in piece.fields] == wanted:
                usual[own] = True
                pieces.append([piece.take(values) for _, values in piece.fields])
        entries = {}
        for number, (path, shape) in enumerate(wanted):
            parts = [piece[number] for piece in pieces] or [np.zeros((0, *shape))]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            entries[path] = joined.reshape(-1, math.prod(roles.steps), *shape[len(roles.steps) :])
        return usual, entries

    def _preceding(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those slots whose environment's step before is stored, and that step's slots."""
        store, runs = self.store, self.store.partitions
        owners = runs.of(slots)
        earlier = runs.slots(
            owners, (runs.rows(slots) - self.strides[owners]) % store.filled[owners]
        )
        adjacent = store.serial[slots] - store.serial[earlier] == self.strides[owners]
        return slots[adjacent], earlier[adjacent]

    def read(self, slots: np.ndarray) -> Transitions:
        roles, sources = self.roles, slots
        moving = roles.states[: roles.followed]
        if moving and not roles.steps:
            # The newest rows have no following row yet, so each row completes the one before it.
            slots, sources = self._preceding(slots)
            usual, following = self._load(slots, moving)
            slots, sources = slots[usual], sources[usual]
        paths = roles.states + roles.actions + roles.next_states + roles.rewards + roles.endings
        usual, entries = self._load(sources, list(dict.fromkeys(paths)))
        after = [entries[path] for path in roles.next_states]
        if moving and roles.steps:
            after = [entries[path][:, 1:] for path in moving]
            entries = {path: values[:, :-1] for path, values in entries.items()}
        elif moving:
            after = [following[path][usual] for path in moving]
        steps = next(iter(entries.values())).shape[1]
        slots = slots[usual].repeat(steps)

        def numbers(arrays: list[np.ndarray]) -> np.ndarray:
            flat = [array.reshape(len(slots), math.prod(array.shape[2:])) for array in arrays]
            flat = [part[:, :: read_columns(part.shape[1]).step] for part in flat]
            return np.concatenate(flat or [np.zeros((len(slots), 0))], 1, dtype=np.float32)

        def image(arrays: list[np.ndarray]) -> np.ndarray | None:
            return arrays[0].reshape(-1, *arrays[0].shape[2:]) if roles.pixels else None

        before = [entries[path] for path in roles.states]
        with np.errstate(over="ignore"):
            found = Transitions(
                slots,
                self.store.serial[slots],
                state=numbers(before[roles.pixels :]),
                action=numbers([entries[path] for path in roles.actions]),
                next_state=numbers(after[roles.pixels :]),
                reward=numbers([entries[path] for path in roles.rewards]),
                ended=np.asarray(numbers([entries[path] for path in roles.endings]).any(1)),
                image=image(before),
                next_image=image(after),
            )
        # After an episode's end, the following row is the next episode's first.
        return _usable(found, found.ended if moving else None)

    def find_stride(self, partition: int) -> int:
        """How many environments take turns: the nearest state is that many rows away."""
        roles, store = self.roles, self.store
        if not roles.followed or roles.steps or self.storage.ndim > 1:
            return math.prod(self.storage.shape[1:]) if self.storage.ndim > 1 else 1
        writes = store.writes[partition]
        recent = min(store.filled[partition], 256 if roles.pixels else 2 * MOST_ENVIRONMENTS)
        rows = store.rows_with(partition, np.arange(writes - recent, writes) + 1)
        _, entries = self._load(store.partitions.slots(partition, rows), roles.states[:1])
        states = next(iter(entries.values()))
        states = states.reshape(len(states), math.prod(states.shape[1:]))
        states = np.nan_to_num(states[:, :: max(1, states.shape[1] // 64)].astype(np.float32))
        if len(states) < 4:
            return 1
        newest = min(64, len(states) // 2)
        lags = np.arange(1, len(states) - newest + 1)[:MOST_ENVIRONMENTS]
        earlier = states[len(states) - newest + np.arange(newest) - lags[:, None]]
        distances = np.abs(earlier - states[-newest:]).sum(2, dtype=np.float64).mean(1)
        # Another stride must be clearly better than one, which is by far the most common.
        return int(lags[distances.argmin()]) if distances.min() < 0.7 * distances[0] else 1


def _usable(found: Transitions, unwanted: np.ndarray | None) -> Transitions:
    """Without the transitions that are unwanted, or hold a number that is not finite."""
    floats = [part for part in found if part is not None and part.dtype.kind == "f"]
    if unwanted is None and all(np.isfinite(part).all() for part in floats):
        return found
    keep = np.ones(len(found.row), bool) if unwanted is None else ~unwanted
    for part in floats:
        keep &= np.isfinite(part).all(tuple(range(1, part.ndim)))
    return Transitions._make(None if part is None else part[keep] for part in found)
