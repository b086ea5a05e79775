"""Checks that turn what users pass into what the stores take."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor

# A place in a tree is 4 * node + child in 32 bits, and there are up to capacity / 2 nodes.
LARGEST_CAPACITY = 10**9
FLOATS = (torch.float32, torch.float64)
# One number, or one for each run of a population.
PerRun = float | Sequence[float]


def count(name: str, value: Any) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or not 1 <= int(value) <= LARGEST_CAPACITY:
        raise ValueError(
            f"{name} must be a whole number from 1 to {LARGEST_CAPACITY:,}, got {value!r}"
        )
    return int(value)


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def keys(name: str, value: Sequence[NestedKey] | None) -> list[NestedKey] | None:
    if value is None:
        return None
    given = [value] if isinstance(value, str) else value
    found = [unravel_key(key if isinstance(key, str | tuple) else tuple(key)) for key in given]
    if not found or not all(found):
        raise ValueError(f"{name} must be None or a list of keys, got {value!r}")
    return found


def is_auto(tau: Any) -> bool:
    return isinstance(tau, str) and tau == "auto"


def setting(name: str, value: Any, partitions: int | None = None) -> np.ndarray:
    """One number, or one for each partition, as float64 of shape [1] or [partitions]."""
    if name == "tau" and is_auto(value):
        return np.zeros(1)
    numbers = np.atleast_1d(value.tolist() if isinstance(value, Tensor) else value)
    numeric = numbers.dtype.kind in "fiu" and numbers.ndim == 1 and len(numbers)
    if not numeric or not all(0 <= number < math.inf for number in numbers.tolist()):
        other = ' or "auto"' if name == "tau" else ""
        raise ValueError(f"{name} must be a finite number of 0 or more{other}, got {value!r}")
    if partitions is not None and len(numbers) not in (1, partitions):
        raise ValueError(
            f"{name} has {len(numbers)} values, but needs one, or one for each of {partitions} runs"
        )
    return numbers.astype(np.float64)


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach() if values.requires_grad else values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values), -1 if isinstance(values, tuple) else 0).detach()
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be numbers, got {values!r}")
    # A copy in a type that torch has, whatever the array's strides, byte order and flags.
    return torch.from_numpy(array.astype({"f": "f8", "b": "?"}.get(array.dtype.kind, "i8")))


def slots(index: Any, storage: Any) -> Tensor:
    """Any of TorchRL's forms of index, as flat int64 slots on the index's own device."""
    ndim = 1 if storage is None else storage.ndim
    if isinstance(index, tuple) and ndim > 1:
        index = torch.stack([_tensor("index", part) for part in index], -1)
    index = _tensor("index", index)
    if index.numel() and (index.dtype is torch.bool or index.is_floating_point()):
        raise TypeError(f"index must hold integers, got {index.dtype}")
    index = index.long()
    if ndim == 1 or index.ndim < 2:
        return index.flatten()
    if index.shape[-1] != ndim:
        raise ValueError(f"index has shape {list(index.shape)}; this storage needs [N, {ndim}]")
    flat, *others = index.reshape(-1, ndim).unbind(-1)
    for coordinate, size in zip(others, storage.shape[1:], strict=True):
        # A coordinate that is out of range must not pass for one in the next row.
        inside = (coordinate >= 0) & (coordinate < size)
        flat = torch.where(inside, flat * size + coordinate, LARGEST_CAPACITY)
    return flat


def priorities(priority: Any, count: int) -> Tensor:
    """One priority for each of `count` indices; a single number serves them all."""
    priority = _tensor("priority", priority)
    if priority.is_complex():
        raise TypeError(f"priority must be real numbers, got {priority.dtype}")
    if priority.numel() not in (1, count):
        raise ValueError(
            f"got priorities of shape {list(priority.shape)} for {count} indices; "
            "pass one number, or one for each index"
        )
    flat = priority.flatten()
    flat = (
        flat
        if flat.dtype in FLOATS
        else flat.float()
        if flat.device.type == "mps"
        else flat.double()
    )
    return flat if flat.numel() == count else flat.expand(count)
