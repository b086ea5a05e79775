"""The sampler's lock: one for threads, one for processes, or a refusal after a fork."""

import multiprocessing
import os
import threading
import weakref
from typing import Any

_private: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Forked:
    def __enter__(self) -> None:
        raise RuntimeError(
            "This RecencyPrioritizedSampler was copied by fork, so the parent would never see what "
            'happens to it here. Start the process with the "spawn" method, or call '
            "sampler.share_memory_() before the fork."
        )

    def __exit__(self, *_: object) -> None: ...


def lock_for_threads(owner: Any) -> None:
    owner._lock = threading.RLock()
    _private.add(owner)


def lock_for_processes(owner: Any) -> None:
    # A spawn context's lock serves forked children too; the reverse is not so.
    owner._lock = multiprocessing.get_context("spawn").RLock()
    _private.discard(owner)


def _refuse_copies() -> None:
    for owner in _private:
        owner._lock = _Forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refuse_copies)
