"""A row's key: a hash of its exact fields, plus one of the cell that the others fall in."""

import numpy as np

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.native.spans import I8, span
from rb_torchrl.replay.rows.layout import (
    CELLS,
    FLOAT64,
    IGNORED,
    INT64,
    UNDECIDED,
    WIDTH,
    Layout,
    number_at,
    pooled_at,
    row_address,
)
from rb_torchrl.streams import GOLDEN, mix

CUTS = 8
# This many numbers that are not just 0 and 1 are taken for an image, whatever their shape.
FLAT_IMAGE = 256


@inlined
def _digest(row: int, spec: np.record, field: int) -> tuple[np.uint64, bool]:
    """A hash of one field of a row, and whether its values are such that rows will not repeat."""
    salt = np.uint64(field + 1) << np.uint64(40)
    total, fine = salt * np.uint64(spec.size), False
    for column in range(spec.size):
        value = number_at(row, spec.kind, column)
        if value != 0:  # So -0.0 equals 0.0, and one-hot rows are quick.
            if spec.kind == INT64:
                bits = np.uint64(span(row, 0, I8)[column])
            else:
                bits = np.float64(value if value == value else np.nan).view(np.uint64)
            fine |= spec.kind <= FLOAT64 and abs(value - np.rint(value)) > 0
            fine |= spec.size >= FLAT_IMAGE and abs(value) > 1
            total += mix(bits + (salt + np.uint64(column)) * GOLDEN)
    return total, fine


@inlined
def _project(layout: Layout, row: int, field: int, normals: np.ndarray, out: np.ndarray) -> None:
    spec = layout.specs[field]
    a = b = c = d = e = f = g = h = 0.0  # A sum in `out` would go through memory at each step.
    for entry in range(spec.start, spec.stop):
        x = pooled_at(layout, row, spec.kind, entry)
        n = normals[layout.pooling[np.uint64(entry), 1]]
        a, b, c, d = a + x * n[0], b + x * n[1], c + x * n[2], d + x * n[3]
        e, f, g, h = e + x * n[4], f + x * n[5], g + x * n[6], h + x * n[7]
    for cut, height in enumerate((a, b, c, d, e, f, g, h)):
        out[cut] += height


@kernel
def keys_of(
    arrays: tuple[np.ndarray, ...],
    partitions: np.ndarray,
    coarse: np.ndarray,
    cuts: np.ndarray,
    outdated: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Fill `keys`. A field is marked `coarse`, to go in cells, when it first shows a fraction.

    The keys that were given before that are then `outdated`.
    """
    layout, heights = Layout(*arrays), np.empty(CUTS)
    for i in range(len(partitions)):
        partition, key, in_cells = np.uint64(partitions[i]), np.uint64(0), False
        for field in range(len(layout.specs)):
            spec, row = layout.specs[field], row_address(layout, field, i)
            if spec.use == IGNORED:
                continue
            if not coarse[partition, field]:
                digest, fine = _digest(row, spec, field)
                if not (spec.use == CELLS or (fine and spec.use == UNDECIDED)):
                    key += digest
                    continue
                coarse[partition, field] = outdated[partition] = True
            if not in_cells:
                in_cells, heights[:] = True, 0.0
            _project(layout, row, field, cuts[partition], heights)
        if in_cells:
            cell = 1
            for cut in range(CUTS):
                cell = 2 * cell + (heights[cut] > cuts[partition, 2 * WIDTH, cut])
            key += mix(np.uint64(cell))
        keys[i] = np.int64(key)


@kernel
def features_of(arrays: tuple[np.ndarray, ...], coarse: np.ndarray, features: np.ndarray) -> None:
    """Add the pooled numbers that cuts apply to into zeros of shape [features, rows]."""
    layout = Layout(*arrays)
    for field in range(len(layout.specs)):
        spec = layout.specs[field]
        if coarse[field] and spec.use != IGNORED:
            for i in range(len(layout.rows)):
                row = row_address(layout, field, i)
                for entry in range(spec.start, spec.stop):
                    features[layout.pooling[entry, 1], i] += pooled_at(
                        layout, row, spec.kind, entry
                    )
