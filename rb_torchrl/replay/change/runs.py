"""What is known of one run: its detector, and the changes that have been found."""

import pickle
import zlib
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from rb_torchrl.replay.change import choice
from rb_torchrl.replay.change.interface import Detector

KEPT_CHANGES = 1000


class Change(NamedTuple):
    """One change of the world, or of what is believed about it. Times are counts of rows written.

    Attributes:
        began: The rows that had been written before it began.
        found: The rows that had been written when it was found.
        key: The outcome that showed it. None for `mark_change`.
        variable: The position in that entry, flattened. None for an image.
        faded: The rows whose decay it raised above 1, then or before the next change.
        restored: The rows whose decay it lowered to 1 or less, likewise.
    """

    began: int
    found: int
    key: Any
    variable: int | None
    faded: int
    restored: int


class Run:
    """What one partition's detector has learned, and the latest changes that it found."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.kind = state["kind"] if state else ""
        self.changes = deque(map(Change._make, state["changes"] if state else ()), KEPT_CHANGES)
        self.detector: Detector | None = None
        kind = choice.DETECTORS.get(self.kind)
        if state and kind and state["version"] == kind.VERSION:
            arrays = {name: part.numpy(force=True).copy() for name, part in state["arrays"].items()}
            if state["checksum"] != _checksum(arrays):
                raise ValueError("the change detector's state is damaged")
            self.detector = kind.from_state(arrays)

    def state_dict(self) -> dict[str, Any]:
        learned = self.detector.state_dict() if self.detector else {}
        arrays = {name: np.array(part, order="C") for name, part in learned.items()}
        return {
            "kind": self.kind if self.detector else "",
            "version": self.detector.VERSION if self.detector else 0,
            "arrays": {name: torch.from_numpy(part) for name, part in arrays.items()},
            "checksum": _checksum(arrays),
            "changes": list(map(tuple, self.changes)),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_from_bytes, (pickle.dumps(self.state_dict()),)


def _run_from_bytes(data: bytes) -> Run:
    # In bytes, so that starting a process does not move each tensor to shared memory.
    return Run(pickle.loads(data))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
