"""Files of tensors, numbers and text: replaced whole, and read without running any code."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock

from rb_torchrl.atomic import can_map, replacing
from rb_torchrl.replay.concurrency.interrupts import uninterrupted, whole


@whole  # torch.save would turn a Ctrl-C into a RuntimeError.
def write(state: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(state, file)


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    while True:
        # torch opens a mapped file twice, so read again if another save has replaced it meanwhile.
        with path.open("rb") as held:
            try:
                state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map())
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                if _is_still(held, path):
                    raise ValueError(
                        f"{path} is damaged, cut short, or holds objects that weights_only=True "
                        "refuses"
                    ) from error
            else:
                if _is_still(held, path):
                    return state


def _is_still(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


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
