"""The flags by which TorchRL's value estimators and recurrent modules see a batch's slices."""

from functools import lru_cache
from typing import Any

import numpy as np
from tensordict import NestedKey, unravel_key

from rb_torchrl.replay.rows import reading


@lru_cache(maxsize=64)
def _beside(key: NestedKey) -> list[NestedKey]:
    parent = () if isinstance(key, str) else key[:-1]
    return [unravel_key((*parent, name)) for name in ("done", "terminated")]


def _or(flags: np.ndarray, marks: np.ndarray) -> np.ndarray:
    return np.logical_or(flags, marks.reshape(-1, *[1] * (flags.ndim - 1)))


def slice_flags(
    storage: Any,
    slots: np.ndarray,
    numbers: np.ndarray,
    truncated_key: NestedKey | None,
    init_key: NestedKey | None,
) -> dict[NestedKey, np.ndarray]:
    """Each slice's last row is truncated, and its first begins anew. `numbers` name the slices."""
    keys = (_beside(truncated_key) if truncated_key else []) + ([init_key] if init_key else [])

    def select(data: Any) -> list[reading.Field]:
        return [field for key in keys for field in reading.fields(data, key)]

    parts: dict[NestedKey, list[np.ndarray]] = {}
    for rows in reading.stored(storage, slots, select):
        for key, values in rows.fields:
            parts.setdefault(key, []).append(rows.take(values))
    flags = {
        key: part[0] if len(part) == 1 else np.concatenate(part) for key, part in parts.items()
    }
    edges = np.ones((len(slots) + 1, 1), bool)
    np.not_equal(numbers[1:], numbers[:-1], out=edges[1:-1, 0])
    first, last = edges[:-1], edges[1:]
    if truncated_key:
        done, terminated = keys[:2]
        flags[truncated_key] = last
        flags[done] = _or(flags[done], last) if done in flags else last.copy()
        if terminated not in flags:
            flags[terminated] = np.zeros_like(last)
    if init_key in flags:
        flags[init_key] = _or(flags[init_key], first)
    return flags
