"""Kernels that reach CPU tensors by address.

Wrapping a tensor for NumPy costs more than reading or copying a row of it, and ties a compiled
kernel to one type. Callers must pass contiguous tensors and keep them alive.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rb_torchrl.jit import kernel, prefetch_address

LOOKAHEAD = 16


@intrinsic
def load(_context: Any, address: Any, dtype: Any) -> Any:
    """The number of type `dtype` at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.get_data_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(arguments[0], pointer), align=1)

    return dtype.instance_type(types.int64, dtype), generate


@intrinsic
def _copy(_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(a, cgutils.voidptr_t) for a in arguments[:2])
        cgutils.raw_memmove(builder, to, start, arguments[2], ir.IntType(64)(1))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@kernel
def copy_rows(jobs: np.ndarray, length: int, slots: np.ndarray, into_slots: bool) -> None:
    """Copy between batches and the `slots` of columns. A job is (column, batch, bytes a row)."""
    for slot in slots:
        if not 0 <= slot < length:
            raise IndexError("the storage has fewer rows than its sampler or writer expects")
    for job in range(0, len(jobs), 3):
        column, batch, size = jobs[job], jobs[job + 1], jobs[job + 2]
        for i in range(len(slots)):
            if i + LOOKAHEAD < len(slots):
                prefetch_address(column + slots[i + LOOKAHEAD] * size)
            if into_slots:
                _copy(column + slots[i] * size, batch + i * size, size)
            else:
                _copy(batch + i * size, column + slots[i] * size, size)
