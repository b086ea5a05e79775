"""How this package compiles its Numba kernels."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


@cache
def _sources_digest(module_name: str) -> str:
    """A hash of a module's source, and of all the package's modules that it imports from."""
    found, waiting = {}, [module_name]
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        if name not in found and module is not None and not hasattr(module, "__path__"):
            found[name] = source = Path(str(module.__file__)).read_text("utf-8")
            for parent, names in re.findall(r"^from (rb_torchrl\S*) import (.*)", source, re.M):
                waiting += [parent, *(f"{parent}.{child}" for child in names.split(", "))]
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:12]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, with IEEE arithmetic, and keep the result on disk.

    A kernel should return a number or nothing. Numba runs Python code to return an array, and a
    Ctrl-C that arrives there becomes a SystemError.
    """
    # Numba checks only the kernel's own file, and would keep stale copies of what it calls.
    function.__qualname__ += f"_{_sources_digest(function.__module__)}"
    options["no_cfunc_wrapper"] = True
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
