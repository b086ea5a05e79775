"""State in arrays, which a pickle copies and a spawned process shares."""

import math
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

CACHE_LINE = 64
# Larger arrays are shared through a file, since a container may have only 64 MB of shared memory.
MOST_SHARED_BYTES = 2**20


def zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line. Pages that are never written take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.zeros(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


class MappedFile:
    """Bytes in a temporary file that has no name, and so goes with the last process to hold it."""

    def __init__(self, content: np.ndarray) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(content).view(np.uint8).data)
            self._own(os.dup(file.fileno()))

    def _own(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def numpy(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)

    def __getstate__(self) -> Any:
        return reduction.DupFd(self.descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._own(duplicate.detach())


def _shared_bytes(array: np.ndarray) -> MappedFile | torch.Tensor:
    if array.nbytes > MOST_SHARED_BYTES and sys.platform != "win32":
        return MappedFile(array)
    block = torch.empty(array.nbytes, dtype=torch.uint8).share_memory_()
    block.numpy()[:] = np.frombuffer(array.tobytes(), np.uint8)
    return block


class Shareable:
    """An object whose changing state is all in array attributes, updated in place."""

    # The attributes that `bind` makes: views and addresses, which each process has its own of.
    derived: tuple[str, ...] = ()

    def share_memory_(self) -> None:
        """Move that state, and that of every part, to shared memory."""
        blocks = self.__dict__.setdefault("_blocks", {})
        for name, value in list(vars(self).items()):
            if name in (*blocks, *self.derived):
                continue
            if isinstance(value, Shareable | torch.Tensor):
                value.share_memory_()
            elif isinstance(value, np.ndarray):
                blocks[name] = (_shared_bytes(value), value.dtype, value.shape)
                self._view(name)
        self.bind()

    def _view(self, name: str) -> None:
        block, dtype, shape = self.__dict__["_blocks"][name]
        self.__dict__[name] = block.numpy().view(dtype).reshape(shape)

    def bind(self) -> None:
        """Make the `derived` attributes, whenever the arrays are new or have moved."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in self.derived}
        if get_spawning_popen() is None:
            state.pop("_blocks", None)
            return state
        return {name: state[name] for name in state.keys() - state.get("_blocks", {}).keys()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, value in state.items():
            if isinstance(value, np.ndarray) and not value.flags.writeable:  # As Ray delivers them.
                vars(self)[name] = zeros(value.shape, value.dtype)
                vars(self)[name][...] = value
        for name in state.get("_blocks", ()):
            self._view(name)
        self.bind()
