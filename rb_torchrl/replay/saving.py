"""The sampler's saved form: tensors, numbers and text, which `weights_only=True` loads."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rb_torchrl.atomic import replacing
from rb_torchrl.replay import inputs
from rb_torchrl.replay.auto import watch
from rb_torchrl.replay.ledger import Ledger
from rb_torchrl.replay.store import COLUMNS, Snapshot
from rb_torchrl.replay.tree.store import layout_is_sound

FORMAT = 1
SETTINGS = ("alpha", "beta", "eps", "tau", "min_weight")
SAMPLER_FILE = "sampler.pt"
STOCK_STATE = (
    "this state is a PrioritizedSampler's, whose format has no groups; load it into a buffer with "
    "that sampler, then call buffer.set_sampler with this one"
)


def write_file(state: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(state, file)


def read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is damaged, cut short, or holds objects that weights_only=True refuses"
        ) from error


def read_sampler(folder: Path) -> dict[str, Any]:
    if not (folder / SAMPLER_FILE).exists() and (folder / "sumtree.memmap").exists():
        raise ValueError(STOCK_STATE)
    return read_file(folder / SAMPLER_FILE)


def _build(ledger: Ledger) -> dict[str, Any]:
    """What must be the same in the sampler that loads a state."""
    store, grouping = ledger.store, ledger.grouping
    return {
        "partitions": store.partitions,
        "similarity": "a callable" if callable(grouping.similarity) else grouping.similarity,
        "in_keys": repr(grouping.in_keys),
        "importance": "full" if store.rule["full_importance"][0] else "priority",
        "max_priority_within_buffer": store.max_within_buffer,
    }


def state_of(ledger: Ledger, capacity: int, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    store = ledger.store
    return {
        "format": FORMAT,
        "build": {"max_capacity": capacity} | _build(ledger),
        "settings": {name: store.rule[name].tolist() for name in SETTINGS}
        | ({"tau": "auto"} if ledger.auto else {}),
        "arrays": {name: torch.tensor(array) for name, array in arrays.items()},
        "partitions": [ledger.snapshot(partition) for partition in range(store.partitions)],
    }


def check(state: Any, ledger: Ledger, capacity: int, arrays: dict[str, np.ndarray]) -> None:
    """Raise unless the whole state can be loaded."""
    found = state.get("format") if isinstance(state, dict) else None
    if isinstance(state, dict) and "_sum_tree" in state:
        raise ValueError(STOCK_STATE)
    if found != FORMAT:
        raise ValueError(
            f"this is not a RecencyPrioritizedSampler's state in format {FORMAT}: its format is "
            f"{found!r}. A higher number needs a newer rb_torchrl"
        )
    runs = ledger.store.partitions
    try:
        for name, own in ({"max_capacity": capacity} | _build(ledger)).items():
            if state["build"][name] != own:
                raise ValueError(
                    f"the state was saved with {name}={state['build'][name]}, but this sampler "
                    f"has {own}; build it with the saved value"
                )
        for name in SETTINGS:
            inputs.setting(name, state["settings"][name], runs)
        sound = (
            all(state["arrays"][name].shape == array.shape for name, array in arrays.items())
            and len(state["partitions"]) == runs
            and 0 < len(set(state["active"]) & set(range(runs))) == len(state["active"])
            and capacity <= state["slots"] * runs <= inputs.LARGEST_CAPACITY
            and all(_is_sound(part, state["slots"]) for part in state["partitions"])
        )
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"the sampler's state is incomplete ({error!r})") from error
    if not sound:
        raise ValueError("the sampler's state is damaged: its parts contradict each other")


def _is_sound(snapshot: Snapshot, capacity: int) -> bool:
    shape = (len(snapshot["key"]),)
    floats = [value for value in snapshot.values() if value.is_floating_point()]
    return (
        shape[0] <= capacity
        and all((snapshot[n].shape, snapshot[n].dtype) == (shape, t) for n, t in COLUMNS.items())
        and snapshot.get("dense_offset", snapshot["key"]).shape == shape
        and all(value.isfinite().all() for value in floats)
        and bool((snapshot["priority"] >= 0).all() and snapshot["max_priority"] >= 0)
        and layout_is_sound(snapshot, capacity)
        and watch.is_sound(snapshot)
    )
