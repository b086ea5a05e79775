"""Files of tensors, numbers and text: replaced whole, and read without running any code."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from rb_torchrl.atomic import replacing
from rb_torchrl.replay.concurrency.interrupts import uninterrupted, whole


@whole  # torch.save would turn a Ctrl-C into a RuntimeError.
def write(state: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(state, file)


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        # Opened once, so that another process may replace the file meanwhile.
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is damaged, cut short, or holds objects that weights_only=True refuses"
        ) from error


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Makes processes take turns at writing a folder of several files."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), uninterrupted():
        yield


def would_load(value: Any) -> bool:
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # An object's own code for pickling can raise anything.
        return False
    return True
