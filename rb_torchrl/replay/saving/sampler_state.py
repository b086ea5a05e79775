"""A sampler's saved form: tensors, numbers and text, which `weights_only=True` loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rb_torchrl.replay import inputs, private
from rb_torchrl.replay.saving import files, migrations
from rb_torchrl.replay.stores.base import COLUMNS, Snapshot
from rb_torchrl.replay.stores.grouped.store import layout_is_sound

FILE = "sampler.pt"
STOCK_STATE = (
    "this state is a PrioritizedSampler's, whose format has no decays; load it into a buffer with "
    "that sampler, then call buffer.set_sampler with this one"
)


def read(folder: Path) -> dict[str, Any]:
    if not (folder / FILE).exists() and (folder / "sumtree.memmap").exists():
        raise ValueError(STOCK_STATE)
    return files.read(folder / FILE)


def pack(sampler: Any) -> dict[str, Any]:
    store = sampler.store
    return {
        "format": migrations.FORMAT,
        "build": sampler.build_arguments(),
        "settings": {name: sampler.setting(name) for name in sampler.SETTINGS},
        "arrays": {name: torch.from_numpy(a.copy()) for name, a in sampler.saved_arrays().items()},
        "partitions": [store.snapshot(partition) for partition in store.partitions],
        "slots": store.capacity,
        "active": sampler.active.tolist(),
    }


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the state is damaged or from another set-up, so nothing was loaded: {error!r}"
        ) from error


def checked(sampler: Any, state: Any) -> dict[str, Any]:
    """The state in the present format, if the whole of it can be loaded."""
    if isinstance(state, dict) and private.STOCK_SAMPLER_KEY in state:
        raise ValueError(STOCK_STATE)
    found, runs = migrations.check_format(state, "a sampler"), sampler.store.partitions.count
    with refusing_damage():
        state = migrations.sampler_from_1(state, sampler) if found == 1 else state
        for name, own in sampler.build_arguments().items():
            if state["build"][name] != own:
                raise ValueError(
                    f"the state was saved with {name}={state['build'][name]}, but this sampler "
                    f"has {own}; build it with the saved value"
                )
        for name in sampler.SETTINGS:
            sampler.checked(name, state["settings"][name], runs)
        shapes = [(state["arrays"][n].shape, a.shape) for n, a in sampler.saved_arrays().items()]
        by_slot = (state["slots"] * runs,), sampler.store.serial.shape
        sound = (
            all(pair[0] == pair[1] or pair == by_slot for pair in shapes)
            and len(state["partitions"]) == runs
            and 0 < len(set(state["active"]) & set(range(runs))) == len(state["active"])
            and sampler.max_size <= state["slots"] * runs <= inputs.LARGEST_CAPACITY
            and all(_is_sound(part, state["slots"]) for part in state["partitions"])
        )
    if not sound:
        raise ValueError("the sampler's state is damaged: its parts contradict each other")
    return state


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
    )
