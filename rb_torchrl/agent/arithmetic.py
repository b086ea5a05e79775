"""What makes small networks fast, where overheads outweigh the arithmetic."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """`tensor.numpy(force=True)` for a tensor with no gradient, at a third of the cost."""
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Adam's moments for unused weights decay into denormals, which can be many times slower."""
    flushing = sys.float_info.min / 2 == 0  # torch has no getter
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)


@contextmanager
def fast_arithmetic() -> Iterator[None]:
    """One thread, and denormal numbers as zeros; the caller's settings come back afterwards.

    One thread also makes results independent of the number of cores.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with flushed_denormals():
            yield
    finally:
        torch.set_num_threads(threads)
