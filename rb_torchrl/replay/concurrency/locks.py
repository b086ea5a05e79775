"""Locks for threads, and locks for processes that come free when their holder is killed."""

import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rb_torchrl.replay.concurrency.interrupts import uninterrupted
from rb_torchrl.replay.devices import capturing

if sys.platform != "win32":
    import fcntl

# How long a lock that a dead process may hold is waited for, before it is taken over.
PATIENCE_SECONDS = 1.0
POLL_SECONDS = 0.002

_unshared: "weakref.WeakSet[Any]" = weakref.WeakSet()
_process_locks: "weakref.WeakSet[ProcessLock]" = weakref.WeakSet()


def shared_folder(owner: Any) -> Path:
    """A private temporary folder, which goes when `owner` does in this process."""
    folder, creator = tempfile.mkdtemp(prefix="rb_torchrl-"), os.getpid()

    def remove() -> None:
        if os.getpid() == creator:  # Not a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    weakref.finalize(owner, remove)
    return Path(folder)


class ProcessLock:
    """A re-entrant lock on a file, which the operating system frees when its holder dies.

    The next holder then calls `recover`. Windows has no such lock that can be waited for, so there
    it is an ordinary one.
    """

    gpu: torch.device | None = None  # Its work is finished before another process gets the lock.

    def __init__(self, path: Path) -> None:
        self.path, self.held = path, torch.zeros(1, dtype=torch.bool).share_memory_()
        self.fallback = multiprocessing.RLock() if sys.platform == "win32" else None
        self.open()

    def open(self) -> None:
        self.recover: Callable[[], Any] = lambda: None
        self.reopen()
        _process_locks.add(self)

    def reopen(self) -> None:
        """Locks belong to open files, so every process needs its own."""
        self.threads, self.flag = threading.RLock(), self.held.numpy()
        self.holds: list[uninterrupted] = []
        self.path.parent.mkdir(0o700, exist_ok=True)
        self.file = self.path.open("ab", buffering=0)
        weakref.finalize(self, self.file.close)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "held": self.held, "fallback": self.fallback}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.open()

    def acquire(self) -> bool:
        """Returns whether the last holder died with the lock. Signals wait until `release`."""
        (signals := uninterrupted()).__enter__()
        self.threads.acquire()
        self.holds.append(signals)
        if len(self.holds) > 1:
            return False
        try:
            self.fallback.acquire() if self.fallback else fcntl.flock(self.file, fcntl.LOCK_EX)
            died, self.flag[0] = bool(self.flag[0]), True
            if died:
                self.recover()
        except BaseException:
            self.release()
            raise
        return died

    def release(self, *_: object) -> None:
        try:
            if self.gpu and len(self.holds) == 1:
                torch.cuda.synchronize(self.gpu)
        finally:
            self._let_go()

    def _let_go(self) -> None:
        signals = self.holds.pop()
        if not self.holds:
            self.flag[0] = False
            self.fallback.release() if self.fallback else fcntl.flock(self.file, fcntl.LOCK_UN)
        self.threads.release()
        signals.__exit__()

    __enter__, __exit__ = acquire, release


class StreamLock:
    """Wraps a lock for threads. Its holder's CUDA stream waits for the previous holder's."""

    def __init__(self, lock: Any, gpu: torch.device) -> None:
        self.threads: Any = lock.threads if isinstance(lock, StreamLock) else lock
        self.gpu, self.stream = gpu, None
        self._follow()

    def _follow(self) -> None:
        # A capture may not wait for a stream outside it, and begins with all streams idle.
        if torch.cuda.is_initialized() and not capturing(self.gpu):
            stream: Any = torch.cuda.current_stream(self.gpu)
            if self.stream is not None and stream != self.stream:
                stream.wait_stream(self.stream)
            self.stream = stream

    def __enter__(self) -> None:
        self.threads.acquire()
        try:
            self._follow()
        except BaseException:
            self.threads.release()
            raise

    def __exit__(self, *_: object) -> None:
        self.threads.release()


class SurvivingLock:
    """Wraps a `multiprocessing.Lock`, and takes it over from a holder that has died.

    It works beside processes that still use the bare lock.
    """

    def __init__(self, bare: Any, guard: ProcessLock) -> None:
        self.bare, self.guard = bare, guard

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.bare,)

    def __enter__(self) -> None:
        self.bare.acquire(timeout=PATIENCE_SECONDS if self.guard.acquire() else None)

    def __exit__(self, *_: object) -> None:
        self.bare.release()
        self.guard.release()


class PollingCondition(threading.Condition):
    """Stands in for a `multiprocessing.Condition`, whose lock a dead process would keep."""

    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(min(timeout or POLL_SECONDS, POLL_SECONDS))

    def __reduce__(self) -> tuple[Any, ...]:
        return PollingCondition, ()


def _same(value: Any) -> Any:
    return value


class _Forked:
    def __enter__(self) -> None:
        raise RuntimeError(
            "This sampler was copied by fork, so the parent would never see what happens to it "
            'here. Start the process with the "spawn" method, or call sampler.share_memory_() '
            "before the fork."
        )

    def __exit__(self, *_: object) -> None: ...


def lock_for_threads(owner: Any) -> None:
    owner.lock = threading.RLock()
    _unshared.add(owner)


def lock_for_processes(owner: Any, path: Path) -> None:
    owner.lock = ProcessLock(path)
    _unshared.discard(owner)


def _after_fork() -> None:
    for owner in _unshared:
        owner.lock = _Forked()
    for lock in _process_locks:
        lock.file.close()  # Or this copy would keep the parent's lock after the parent died.
        lock.reopen()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
