"""The flags by which TorchRL's value estimators and recurrent modules see a batch's slices."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor

from rb_torchrl.replay import private
from rb_torchrl.replay.rows import reading


@lru_cache(maxsize=64)
def _beside(key: NestedKey) -> list[NestedKey]:
    parent = () if isinstance(key, str) else key[:-1]
    return [unravel_key((*parent, name)) for name in ("done", "terminated")]


def _or(flags: Any, marks: Any) -> Any:
    """Of arrays or of tensors."""
    is_bool = flags.dtype == marks.dtype
    return (flags if is_bool else flags != 0) | marks.reshape(-1, *[1] * (flags.ndim - 1))


class SliceFlags(NamedTuple):
    """Each slice's last row is truncated, and its first begins anew."""

    truncated_key: NestedKey | None
    init_key: NestedKey | None

    def select(self, data: Any) -> list[reading.Field]:
        keys = _beside(self.truncated_key) if self.truncated_key else []
        keys = [*keys, self.init_key] if self.init_key else keys
        return [field for key in keys for field in reading.fields(data, key)]

    def on_host(self, storage: Any, slots: np.ndarray, numbers: np.ndarray) -> dict[Any, Any]:
        """For slices of any lengths. `numbers` say which slice each slot is in."""
        parts: dict[NestedKey, list[np.ndarray]] = {}
        for rows in map(reading.Rows.on_host, reading.stored(storage, slots, self.select)):
            for key, values in rows.fields:
                parts.setdefault(key, []).append(rows.take(values))
        stored = {key: p[0] if len(p) == 1 else np.concatenate(p) for key, p in parts.items()}
        edges = np.ones((len(slots) + 1, 1), bool)
        np.not_equal(numbers[1:], numbers[:-1], out=edges[1:-1, 0])
        return self._marked(stored, edges[:-1], edges[1:])

    def on_device(self, storage: Any, slots: Tensor, length: int) -> dict[Any, Any]:
        """For whole slices of a tensor storage, with no wait."""
        fields = self.select(private.table(storage))
        stored = {key: values.flatten(0, storage.ndim - 1)[slots] for key, values in fields}
        edges = torch.arange(len(slots) + 1, device=slots.device)[:, None] % length == 0
        return self._marked(stored, edges[:-1], edges[1:])

    def _marked(self, flags: dict[Any, Any], first: Any, last: Any) -> dict[Any, Any]:
        if self.truncated_key:
            done, terminated = _beside(self.truncated_key)
            flags[self.truncated_key] = last
            flags[done] = _or(flags.get(done, last), last)
            if terminated not in flags:
                flags[terminated] = last ^ last
        if self.init_key in flags:
            flags[self.init_key] = _or(flags[self.init_key], first)
        return flags
