"""How this package compiles its Numba kernels."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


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
