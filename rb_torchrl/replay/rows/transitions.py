"""Reads stored rows as the arrays that a change detector takes."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from rb_torchrl.replay.change.interface import Transitions
from rb_torchrl.replay.rows import reading, strides
from rb_torchrl.replay.rows.reading import Field
from rb_torchrl.replay.rows.roles import Path, Roles, find_roles, read_columns
from rb_torchrl.replay.stores.base import WeightStore


def roles_in(
    storage: Any, in_keys: list[NestedKey] | None, out_keys: list[NestedKey] | None
) -> Roles:
    """The roles in a storage's first row, with a warning if there is nothing to judge by."""
    row = storage.get((0,) * storage.ndim if storage.ndim > 1 else 0)
    roles = find_roles(row, in_keys, out_keys)
    if not roles.can_be_judged and not torch.is_tensor(row):  # A lone tensor is no transition.
        advice = (
            "Name the state and the action with in_keys=, and the reward and the next state with "
            "out_keys=."
            if reading.is_nested(row)
            else 'Store dicts or TensorDicts, with "observation", "action" and "next".'
        )
        warnings.warn(
            'tau="auto" cannot look for changes, so this is plain prioritized replay: the rows '
            f"have {reading.describe_keys(row)}. {advice}",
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
                usual[own], piece = True, piece.on_host()
                pieces.append([piece.take(values) for _, values in piece.fields])
        entries = {}
        for number, (path, shape) in enumerate(wanted):
            parts = [piece[number] for piece in pieces] or [np.zeros((0, *shape))]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            entries[path] = joined.reshape(-1, math.prod(roles.steps), *shape[len(roles.steps) :])
        return usual, entries

    def lag(self, partition: int) -> int:
        """How many of the newest rows cannot be read yet, for want of a following row."""
        return int(self.strides[partition]) if self.roles.followed and not self.roles.steps else 0

    def _followed(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those slots whose environment's next step is stored, and that step's slots."""
        store, runs = self.store, self.store.partitions
        owners = runs.of(slots)
        later = runs.slots(owners, (runs.rows(slots) + self.strides[owners]) % store.filled[owners])
        adjacent = store.serial[later] - store.serial[slots] == self.strides[owners]
        return slots[adjacent], later[adjacent]

    def read(self, slots: np.ndarray) -> Transitions:
        roles = self.roles
        moving = roles.states[: roles.followed]
        if moving and not roles.steps:
            slots, later = self._followed(slots)
            usual, following = self._load(later, moving)
            slots = slots[usual]
        paths = roles.states + roles.actions + roles.next_states + roles.rewards + roles.endings
        usual, entries = self._load(slots, list(dict.fromkeys(paths)))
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
        """How many environments take turns among a partition's latest rows."""
        roles, store = self.roles, self.store
        if not roles.followed or roles.steps or self.storage.ndim > 1:
            return math.prod(self.storage.shape[1:]) if self.storage.ndim > 1 else 1
        writes = store.writes[partition]
        wanted = 256 if roles.pixels else strides.MOST_ENVIRONMENTS + strides.FITTED_ROWS
        serials = np.arange(writes - min(store.filled[partition], wanted), writes) + 1
        slots = store.partitions.slots(partition, store.rows_with(partition, serials))
        usual, entries = self._load(slots, roles.states[:1] + roles.actions[:1])
        flat = [part.reshape(usual.sum(), math.prod(part.shape[1:])) for part in entries.values()]
        flat = [part[:, :: max(1, part.shape[1] // 256)] for part in flat]
        return strides.find_stride(flat[0], flat[1] if roles.actions else flat[0][:, :0])


def _usable(found: Transitions, unwanted: np.ndarray | None) -> Transitions:
    """Without the transitions that are unwanted, or hold a number that is not finite."""
    floats = [part for part in found if part is not None and part.dtype.kind == "f"]
    if unwanted is None and all(np.isfinite(part).all() for part in floats):
        return found
    keep = np.ones(len(found.row), bool) if unwanted is None else ~unwanted
    for part in floats:
        keep &= np.isfinite(part).all(tuple(range(1, part.ndim)))
    return Transitions._make(None if part is None else part[keep] for part in found)
