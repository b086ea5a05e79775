"""Keeps `torch.compile` out of replay, whose kernels it cannot trace."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call this where `is_compiling()`. Decorating each method would slow every other call."""
    return function(*args)
