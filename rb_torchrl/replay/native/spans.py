"""A Numba type for kernels' inner loops: an address and a length, and nothing else.

A Numba array is seven words, counts references and wraps negative indices, which in the trees costs
more than the arithmetic. And wrapping a tensor for NumPy costs more than copying a row of it.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rb_torchrl.jit import inlined

F4, F8, I4, I8, U1 = map(np.dtype, ("f4", "f8", "i4", "i8", "u1"))


# What a span is to a type checker.
Span = Any


class _Span(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Span({dtype})")

    @property
    def mangling_args(self) -> Any:
        return "Span", (self.dtype,)


@register_model(_Span)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: _Span) -> None:
        members = [("data", types.CPointer(kind.dtype)), ("length", types.int64)]
        super().__init__(manager, kind, members)


@intrinsic
def span(_context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """`length` items of `dtype` at an address. The caller keeps them alive."""
    kind = _Span(dtype.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        made = cgutils.create_struct_proxy(kind)(context, builder)
        made.data, made.length = builder.inttoptr(arguments[0], made.data.type), arguments[1]
        return made._getvalue()

    return kind(types.int64, types.int64, dtype), generate


def _pointer(builder: Any, arguments: Any) -> Any:
    return builder.gep(builder.extract_value(arguments[0], 0), [arguments[1]])


# Typed and lowered directly: with `overload`, each kind of access would be compiled on its own.
@type_callable(operator.getitem)
def _type_get(_context: Any) -> Any:
    def typer(items: Any, index: Any) -> Any:
        return items.dtype(items, types.int64) if isinstance(items, _Span) else None

    return typer


@type_callable(operator.setitem)
def _type_set(_context: Any) -> Any:
    def typer(items: Any, index: Any, value: Any) -> Any:
        return types.void(items, types.int64, items.dtype) if isinstance(items, _Span) else None

    return typer


@lower_builtin(operator.getitem, _Span, types.int64)
def _get(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _pointer(builder, arguments))


@lower_builtin(operator.setitem, _Span, types.int64, types.Any)
def _set(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    context.pack_value(builder, signature.args[2], arguments[2], _pointer(builder, arguments))
    return context.get_dummy_value()


@intrinsic
def prefetch(_context: Any, items: Any, index: Any) -> Any:
    """Start to load `items[index]` into the cache. Any index is harmless."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_pointer(builder, arguments), cgutils.voidptr_t)
        number = cgutils.int32_t
        prototype = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [pointer, number(0), number(3), number(1)])
        return context.get_dummy_value()

    return types.void(items, types.int64), generate


@intrinsic
def copy_bytes(_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(a, cgutils.voidptr_t) for a in arguments[:2])
        cgutils.raw_memmove(builder, to, start, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


def places(*stacks: np.ndarray) -> np.ndarray:
    """The address and length of each row of arrays with equally many: [rows, arrays, 2]."""
    table = np.empty((len(stacks[0]), len(stacks), 2), np.int64)
    for number, stack in enumerate(stacks):
        table[:, number, 0] = stack.ctypes.data + np.arange(len(stack)) * stack.strides[0]
        table[:, number, 1] = stack.shape[1]
    return table


@inlined
def span_of(row: np.ndarray, number: int, dtype: np.dtype) -> Any:
    """One array's span, from one row of `places`."""
    return span(row[number, 0], row[number, 1], dtype)


@type_callable(len)
def _type_length(_context: Any) -> Any:
    return lambda items: types.int64 if isinstance(items, _Span) else None


@lower_builtin(len, _Span)
def _length(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)
