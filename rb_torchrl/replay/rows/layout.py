"""Describes the fields of some rows to the kernels: where they lie, and what each is for."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.jit import inlined
from rb_torchrl.replay.native.spans import F4, F8, I8, U1, span
from rb_torchrl.replay.rows.reading import Field, Rows

# The state is pooled into features 0 to 63, and the action into 64 to 127.
GRID = 8
WIDTH = GRID * GRID
# At most this many of a field's numbers are pooled.
SAMPLED = 4096
MAX_FIELDS = 256

FLOAT32, FLOAT64, INT64, UINT8 = range(4)
KINDS = {torch.float32: FLOAT32, torch.float64: FLOAT64, torch.int64: INT64}
KINDS |= {torch.uint8: UINT8, torch.bool: UINT8}
# How a field is compared. An undecided one is exact until it shows that it is not discrete.
IGNORED, EXACT, UNDECIDED, CELLS = range(4)
# `start` and `stop` are its part of the pooling table.
SPEC = np.dtype([(name, "i8") for name in ("kind", "size", "bytes", "use", "start", "stop")])


class Layout(NamedTuple):
    """What the kernels take. Row `i` of a field is row `rows[i]` at its address."""

    specs: np.ndarray
    pooling: np.ndarray  # (column, feature) pairs
    places: np.ndarray  # (address, numbers) pairs, flat. No numbers: gathered, so row i is row i.
    rows: np.ndarray


def last_name(key: Any) -> str:
    return key if isinstance(key, str) else key[-1]


def is_image(key: Any, shape: torch.Size, dtype: torch.dtype) -> bool:
    by_shape = len(shape) > 2 or (len(shape) == 2 and dtype is torch.uint8)
    return by_shape or last_name(key) == "pixels"


def check(fields: list[Field]) -> None:
    """Refuse fields that the kernels could not read."""
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"in_keys lead to {len(fields)} tensors; the limit is {MAX_FIELDS}")
    for key, values in fields:
        if values.dtype.is_complex:
            raise TypeError(f"rows are compared by real numbers, but {key!r} is {values.dtype}")


def _use(similarity: str, key: Any, shape: torch.Size, dtype: torch.dtype) -> int:
    name, is_bytes, image = last_name(key), dtype is torch.uint8, is_image(key, shape, dtype)
    if similarity == "auto":
        return CELLS if image else UNDECIDED
    if similarity == "hashed":
        is_coarse = image or dtype.is_floating_point or (is_bytes and name != "action")
        return CELLS if is_coarse else EXACT
    return IGNORED if similarity == "cosine" and dtype.is_floating_point else EXACT


def _pooling(shape: torch.Size) -> tuple[np.ndarray, np.ndarray]:
    """A small field as it is, an image as an 8 x 8 grid, and any other in 64 stretches."""
    size = math.prod(shape)
    stride = max(1, math.ceil(size / SAMPLED))
    while size and math.gcd(stride, size) != 1:  # Or whole channels would be skipped.
        stride += 1
    columns = np.arange(0, size, stride)
    if size <= WIDTH:
        return columns, columns
    if len(shape) == 1:
        return columns, columns * WIDTH // size
    axis = int(np.argmax(np.multiply(shape[:-1], shape[1:])))
    down, across = np.unravel_index(columns, shape)[axis : axis + 2]
    return columns, down * GRID // shape[axis] * GRID + across * GRID // shape[axis + 1]


def _readable(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in KINDS else torch.float32 if dtype.is_floating_point else torch.int64


@lru_cache(maxsize=256)
def _plan(similarity: str, fields: tuple[tuple[Any, torch.Size, torch.dtype], ...]) -> Any:
    specs, tables, features_of = np.zeros(len(fields), SPEC), [], [0, 0]
    for spec, (key, shape, dtype) in zip(specs, fields, strict=True):
        columns, features = _pooling(shape)
        side = int(last_name(key) == "action")
        tables.append(np.stack([columns, (features + features_of[side]) % WIDTH + side * WIDTH], 1))
        spec["kind"], spec["size"] = KINDS[_readable(dtype)], math.prod(shape)
        spec["bytes"], spec["use"] = _readable(dtype).itemsize, _use(similarity, key, shape, dtype)
        spec["stop"] = sum(map(len, tables))
        spec["start"] = spec["stop"] - len(columns)
        features_of[side] += min(len(columns), WIDTH)
    return specs, np.concatenate(tables or [np.zeros((0, 2))]).astype(np.uint64)


def describe(rows: Rows, similarity: str) -> tuple[tuple[np.ndarray, ...], list[Tensor]]:
    """The rows' `Layout`, as a plain tuple, and the copies that must live as long as it does."""
    rows = rows.on_host()
    lead, signature, copies = rows.lead, [], [field.values for field in rows.fields]
    places: list[int] = []
    for key, values in rows.fields:
        dtype = values.dtype
        signature.append((key, values.shape[lead:], dtype))
        if dtype in KINDS and values.is_contiguous() and values.numel():
            places += values.data_ptr(), values.numel()
        else:
            flat = values.flatten(0, lead - 1) if lead else values[None]
            copies.append(flat[rows.index].to(_readable(dtype)).contiguous())
            places += copies[-1].data_ptr(), 0
    return (*_plan(similarity, tuple(signature)), np.array(places, I8), rows.index), copies


@inlined
def row_address(layout: Layout, field: int, i: int) -> int:
    address, numbers = layout.places[2 * field], layout.places[2 * field + 1]
    start = (layout.rows[i] if numbers else i) * layout.specs[field].size
    if numbers and not 0 <= start < numbers:
        raise IndexError("one of the keys has fewer rows than were written")
    return address + start * layout.specs[field].bytes


@inlined
def number_at(row: int, kind: int, column: int) -> float:
    if kind == FLOAT32:
        return np.float64(span(row, 0, F4)[column])
    if kind == UINT8:
        return np.float64(span(row, 0, U1)[column])
    if kind == INT64:
        return np.float64(span(row, 0, I8)[column])
    return span(row, 0, F8)[column]


@inlined
def pooled_at(layout: Layout, row: int, kind: int, entry: int) -> float:
    """The number for one entry of the pooling table; 0 for one that would spoil sums."""
    value = number_at(row, kind, np.int64(layout.pooling[np.uint64(entry), 0]))
    return value if abs(value) < 1e100 else 0.0
