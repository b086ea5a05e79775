"""How this package compiles its Numba kernels."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic


@cache
def _sources_digest() -> str:
    package = Path(__file__).parent
    files = [package / "jit.py", package / "streams.py", *sorted(package.glob("replay/**/*.py"))]
    # The files that compile something, and the one whose constants they use.
    texts = [text for file in files if re.search(b"jit|RULE =", text := file.read_bytes())]
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, with IEEE arithmetic, and keep the result on disk."""
    # Numba checks only the kernel's own file, and would keep stale copies of what it calls.
    function.__qualname__ += f"_{_sources_digest()}"
    try:
        return njit(function, cache=True, error_model="numpy", **options)
    except RuntimeError:  # Neither the package nor the home directory is writable.
        return njit(function, error_model="numpy", **options)


def routine(function: Callable[..., Any], **options: Any) -> Any:
    """A function for kernels to call. It allocates nothing, so it counts no references."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return njit(function, error_model="numpy", _nrt=False, **options)


def inlined(function: Callable[..., Any]) -> Any:
    """A routine for inner loops, where a call would cost more than the work."""
    return routine(function, forceinline=True)


def _emit_prefetch(context: Any, builder: Any, address: Any) -> Any:
    int32 = ir.IntType(32)
    prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    builder.call(function, [address, int32(0), int32(3), int32(1)])
    return context.get_dummy_value()


@intrinsic
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` into the cache. Any index is harmless."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        stride = cgutils.unpack_tuple(builder, view.strides)[0]
        offset = builder.mul(stride, context.cast(builder, arguments[1], index, types.intp))
        address = cgutils.pointer_add(builder, view.data, offset, cgutils.voidptr_t)
        return _emit_prefetch(context, builder, address)

    return types.void(array, index), generate


@intrinsic
def prefetch_address(_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _emit_prefetch(context, builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), generate
