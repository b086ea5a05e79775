"""A transition's causes and effects, each folded into a few numbers."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from tensordict import NestedKey

from rb_torchrl.jit import kernel
from rb_torchrl.replay.features import pooling
from rb_torchrl.replay.rows import Field, Rows, fields

# A sketch is the reward, the change of state, and then the state and action themselves.
EFFECTS, CAUSES = 8, 8
LANES = EFFECTS + CAUSES


class Role(Enum):
    """Stands as the key of a field that is read for its part in the transition."""

    REWARD = 0
    STATE = 1
    NEXT_STATE = 2
    ACTION = 3


def select(data: Any, in_keys: Sequence[NestedKey] | None) -> list[Field]:
    """The fields of a sketch; none if the rows say nothing of what followed."""
    if in_keys is None:
        in_keys = ("observation" if fields(data, "observation") else "pixels", "action")
    found = _as(Role.REWARD, fields(data, ("next", "reward")) or fields(data, "reward"))
    has_effect = bool(found)
    for key in in_keys:
        path = (key,) if isinstance(key, str) else key
        now = fields(data, key)
        if path[-1] == "action":
            found += _as(Role.ACTION, now)
            continue
        then = fields(data, ("next", *path)) or fields(data, (*path[:-1], f"next_{path[-1]}"))
        found += _as(Role.STATE, now)
        if [f.values.shape for f in then] == [f.values.shape for f in now]:
            found += _as(Role.NEXT_STATE, then)
            has_effect = has_effect or bool(then)
    return found if has_effect else []


def _as(role: Any, found: list[Field]) -> list[Field]:
    return [Field(role, field.values) for field in found]


@kernel
def _fold(
    matrix: np.ndarray,
    index: np.ndarray,
    columns: np.ndarray,
    first: int,
    sign: float,
    effect: int,
    cause: int,
    sketches: np.ndarray,
) -> None:
    """Add each column to a lane. `first` numbers the columns; a lane below 0 is left out."""
    for i in range(len(index)):
        row = matrix[index[i]]
        for entry in range(len(columns)):
            value = np.float64(row[columns[entry]])
            if value != 0 and abs(value) < 1e100:
                # Columns that share a lane get different factors, so one-hot rows stay distinct.
                number = np.uint64(first + entry)
                value *= 1 + np.float64(number * np.uint64(40503) & np.uint64(65535)) / 65536
                if effect == 0:
                    sketches[i, 0] += value
                elif effect > 0:
                    sketches[i, 1 + number % np.uint64(EFFECTS - 1)] += sign * value
                if cause >= 0:
                    sketches[i, EFFECTS + number % np.uint64(CAUSES)] += value


def sketch(rows: Rows) -> np.ndarray:
    """[rows, LANES]. Up to 7 state variables keep a lane each, whatever their scales."""
    sketches = np.zeros((len(rows.index), LANES))
    causes = effects = 0
    has_next = any(role is Role.NEXT_STATE for role, _ in rows.fields)
    for role, values in rows.fields:
        columns = pooling(values.shape[rows.lead :]).columns
        if role is Role.REWARD:
            _fold(*rows.matrix(values), columns, 0, 1.0, 0, -1, sketches)
        elif role is Role.NEXT_STATE:
            _fold(*rows.matrix(values), columns, effects, 1.0, 1, -1, sketches)
            effects += len(columns)
        else:
            effect = 1 if role is Role.STATE and has_next else -1
            _fold(*rows.matrix(values), columns, causes, -1.0, effect, 0, sketches)
            causes += len(columns)
    return sketches
