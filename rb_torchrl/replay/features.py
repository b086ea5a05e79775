"""Kernels that boil a field down to a hash, or to a few numbers."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from rb_torchrl.jit import kernel
from rb_torchrl.streams import GOLDEN, mix

GRID = 8
WIDTH = GRID * GRID
# At most this many of a field's numbers are pooled.
SAMPLED = 4096


class Pooling(NamedTuple):
    """Feature `targets[i]` gathers column `columns[i]`."""

    columns: np.ndarray
    targets: np.ndarray
    width: int


@cache
def pooling(shape: tuple[int, ...]) -> Pooling:
    """A small field as it is, an image as an 8 x 8 grid, and any other in 64 stretches."""
    size = math.prod(shape)
    stride = max(1, math.ceil(size / SAMPLED))
    while size and math.gcd(stride, size) != 1:  # Or whole channels would be skipped.
        stride += 1
    columns = np.arange(0, size, stride)
    if size <= WIDTH:
        targets = columns
    elif len(shape) == 1:
        targets = columns * WIDTH // size
    else:
        axis = int(np.argmax(np.multiply(shape[:-1], shape[1:])))
        down, across = np.unravel_index(columns, shape)[axis : axis + 2]
        targets = down * GRID // shape[axis] * GRID + across * GRID // shape[axis + 1]
    return Pooling(columns.astype(np.uint64), targets.astype(np.uint64), min(size, WIDTH))


@kernel
def pool(
    matrix: np.ndarray,
    index: np.ndarray,
    columns: np.ndarray,
    targets: np.ndarray,
    partitions: np.ndarray,
    wanted: np.ndarray,
    features: np.ndarray,
) -> None:
    """Add a field to `features`, [width, rows], for the rows whose partition wants it."""
    for i in range(len(index)):
        if wanted[partitions[i]]:
            row = matrix[index[i]]
            for entry in range(len(columns)):
                value = np.float64(row[columns[entry]])
                features[targets[entry], i] += value if abs(value) < 1e150 else 0.0


@kernel
def digest(
    matrix: np.ndarray,
    index: np.ndarray,
    salt: int,
    partitions: np.ndarray,
    skipped: np.ndarray,
    whole_only: bool,
    keys: np.ndarray,
) -> bool:
    """Add a hash of a field to `keys`, but for the partitions that skip it.

    With `whole_only`, a partition that meets a fraction skips the field from then on.
    Returns whether that happened.
    """
    is_float, changed = matrix.dtype.type(0.5) == 0.5, False
    first = mix(np.uint64(salt + 1) * GOLDEN)
    for i in range(len(index)):
        if skipped[partitions[i]]:
            continue
        row, total, whole = matrix[index[i]], np.uint64(matrix.shape[1]), True
        for column in range(len(row)):
            value = row[column]
            if value != 0:  # So -0.0 equals 0.0, and one-hot rows are quick.
                if is_float:
                    number = np.float64(value)
                    whole &= not abs(number - np.rint(number)) > 0
                    bits = np.float64(number if number == number else np.nan).view(np.uint64)
                else:
                    bits = np.uint64(np.int64(value))
                total += mix(bits * GOLDEN ^ mix(first + np.uint64(column)))
        keys[i] += np.int64(mix(total + first))
        if whole_only and not whole:
            skipped[partitions[i]] = changed = True
    return changed
