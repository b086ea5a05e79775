"""Keeps NumPy's matrix products on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController


@cache
def _libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def one_thread() -> Iterator[None]:
    """Small products gain nothing from threads, and on a busy machine wait ten times as long."""
    # A library that is already limited is left to whoever limited it, so calls may overlap.
    counts = [(library, library.get_num_threads() or 1) for library in _libraries()]
    counts = [(library, count) for library, count in counts if count > 1]
    try:
        for library, _ in counts:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in counts:
            library.set_num_threads(count)
