"""How large a fit or a sweep may be. Each limit is checked before anything is allocated."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

MOST_RUNS = 100_000
MOST_SETTINGS = 10_000  # of one cell of a sweep
# A slot of a replay buffer, less its observations: the sampler's share, the action and the reward.
SLOT_BYTES = 100
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_checking_memory = ContextVar("checking_memory", default=True)


@contextmanager
def any_size() -> Iterator[None]:
    """Refuse nothing for its memory. A saved agent must open on a smaller machine than its own."""
    token = _checking_memory.set(False)
    try:
        yield
    finally:
        _checking_memory.reset(token)


def machine_memory() -> int:
    """The bytes of memory that this machine has, or this container may use."""
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value * 1024 or sys.maxsize  # A virtual machine may not say.
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no container, or it has no limit.
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def require_memory(needed: float, what: str, remedy: str) -> None:
    if _checking_memory.get() and needed > (present := machine_memory()):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{present / 1e9:,.1f} GB; {remedy}"
        )


def require_room(
    runs: int, capacity: int, batch_size: int, observation_bytes: int = 0, network_bytes: int = 0
) -> None:
    """Refuse runs whose networks, batches and full replay buffers would not fit in memory."""
    rows = (capacity + batch_size) * (SLOT_BYTES + 2 * observation_bytes)
    what = f"a capacity of {capacity:,} and a batch_size of {batch_size:,}"
    remedy = "lower those, or the size of the network"
    if runs > 1:
        what, remedy = f"{runs:,} runs with {what}", f"{remedy}, or runs (--population in a sweep)"
    require_memory(runs * (rows + network_bytes), what, remedy)
