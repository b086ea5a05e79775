"""Where populations run: in local processes, or as tasks on a Ray cluster."""

import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.managers import SyncManager
from queue import Queue
from typing import Any

# Windows can wait on 63 handles at once, of which a process pool keeps two for itself.
MOST_WINDOWS_WORKERS = 61


@dataclass(frozen=True)
class Workers:
    """`submit(function, *arguments)` starts a call, which may put news on `events` as it goes."""

    count: int
    submit: Callable[..., Future[Any]]
    events: Queue[Any]
    local: bool = False  #: whether they are processes of this machine, with its files and memory


@contextmanager
def local_workers(count: int | None = None) -> Iterator[Workers]:
    """`count` processes, by default one for each core. None outlives the block or this process."""
    count = count or _cores()
    if sys.platform == "win32":
        count = min(count, MOST_WINDOWS_WORKERS)
    context = multiprocessing.get_context("spawn")  # a forked torch can hang
    lifeline, held_end = context.Pipe(duplex=False)
    manager = SyncManager(ctx=context)
    manager.start(_live_while_open, (lifeline,))
    pool = ProcessPoolExecutor(count, context, _live_while_open, (lifeline,))
    try:
        yield Workers(count, pool.submit, manager.Queue(), local=True)
        pool.shutdown()  # so that the workers' CPU time is counted as this command's
    finally:
        held_end.close()
        pool.shutdown(cancel_futures=True)
        manager.shutdown()


@contextmanager
def ray_workers(address: str) -> Iterator[Workers]:
    """One task for each CPU of the running cluster at `address`. Ray repeats a lost task."""
    # Ray reads "auto" as RAY_ADDRESS if that is set. Given "local", it would start a cluster of its
    # own, open to the network.
    name = "RAY_ADDRESS" if address == "auto" and os.environ.get("RAY_ADDRESS") else "--ray"
    address = os.environ[name] if name == "RAY_ADDRESS" else address
    if not re.fullmatch(r"auto|(ray://)?[^/\s]+:\d+", address):
        raise ValueError(f"{name} is {address!r}; give HOST:PORT of a running cluster, or auto")
    try:
        import ray
        from ray.util.queue import Queue as RayQueue
    except ImportError:
        raise ValueError(
            '--ray needs Ray; install it with `pip install ".[ray]"` in a clone of rb-torchrl'
        ) from None

    def submit(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return ray.remote(num_cpus=1, max_retries=3)(function).remote(*arguments).future()

    with ray.init(address=address, logging_level="ERROR"):
        events = RayQueue(actor_options={"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1})
        yield Workers(max(1, int(ray.cluster_resources().get("CPU", 0))), submit, events)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _live_while_open(lifeline: Connection) -> None:
    def wait() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=wait, daemon=True).start()
