"""The processor settings under which small networks train fastest."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fast_arithmetic() -> Iterator[None]:
    """One thread, and denormal numbers as zeros; the caller's settings come back afterwards.

    Adam's moments for unused weights decay into denormals, which can be many times slower. One
    thread also makes results independent of the number of cores.
    """
    threads = torch.get_num_threads()
    flushing = sys.float_info.min / 2 == 0  # torch has no getter
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)
        torch.set_num_threads(threads)
