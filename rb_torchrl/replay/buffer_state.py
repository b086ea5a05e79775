"""`RecencyReplayBuffer`'s saved form: the filled rows only, and nothing that needs pickle."""

from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import columns

FORMAT = 1
COUNTERS = ("_sample_call_count_value", "_sampled_item_count_value")


def _encode(value: Any, copy: bool) -> Any:
    if isinstance(value, Tensor):
        # Through DLPack a slice gets a storage of its own size, which is what torch.save writes.
        value = torch.from_dlpack(value.detach())
        return value.clone() if copy else value
    if is_non_tensor(value):
        return {"shape": list(value.shape), "objects": value.tolist()}
    return {"shape": list(value.shape), "items": {k: _encode(v, copy) for k, v in value.items()}}


def _decode(saved: Any) -> Any:
    if isinstance(saved, Tensor):
        return saved
    if "items" in saved:
        return TensorDict({k: _decode(v) for k, v in saved["items"].items()}, saved["shape"])
    return _objects(saved["objects"], len(saved["shape"])).get("objects")


def _objects(nested: Any, depth: int) -> Any:
    if depth:
        return lazy_stack([_objects(part, depth - 1) for part in nested])
    return TensorDict().set_non_tensor("objects", nested)


def _rows(storage: Any, copy: bool) -> Any:
    if not len(storage):
        return []
    if isinstance(storage, TensorStorage):
        return _encode(storage._storage[: storage._len_along_dim0], copy)
    return [_encode(row, copy) for row in storage]


def pack(buffer: Any, prefetch: dict[str, Any], copy: bool) -> dict[str, Any]:
    rng = buffer._rng
    return {
        "format": FORMAT,
        "rows": _rows(buffer._storage, copy),
        "sampler": buffer._sampler.state_dict(),
        "writer": buffer._writer.state_dict(),
        "transforms": buffer._transform.state_dict(),
        "batch_size": buffer._batch_size,
        "counters": [buffer._counter_value(getattr(buffer, name)) for name in COUNTERS],
        "generator": None if rng is None else (rng.get_state(), str(rng.device)),
        "prefetch": prefetch | {"queue": [(_encode(d, True), i) for d, i in prefetch["queue"]]},
    }


def _fitting_rows(storage: Any, saved: Any) -> Any:
    if isinstance(saved, list):
        rows = [_decode(row).clone() for row in saved]
        fits = not rows or not isinstance(storage, TensorStorage)
    else:
        rows = _decode(saved)
        fits = isinstance(storage, TensorStorage) and rows.ndim >= storage.ndim
    if not fits or len(rows) > storage.max_size:
        raise ValueError(f"the saved rows are from another kind or size of storage than {storage}")
    if len(rows) and getattr(storage, "initialized", False):
        columns.match(storage._storage, rows, (1, 1), (), [])
    return rows


def unpack(buffer: Any, state: Any) -> None:
    """Check all of a state, then load it."""
    found = state.get("format") if isinstance(state, dict) else None
    if found != FORMAT:
        raise ValueError(
            f"this is not a RecencyReplayBuffer's state in format {FORMAT}: its format is "
            f"{found!r}. A higher number needs a newer rb_torchrl"
        )
    missing = {"rows", "sampler", "writer", "transforms", "batch_size", "counters", "generator"}
    if missing := (missing | {"prefetch"}) - state.keys():
        raise ValueError(f"the buffer's state lacks {sorted(missing)}")
    storage, generator = buffer.storage, None
    buffer._sampler._check_state(state["sampler"])
    rows = _fitting_rows(storage, state["rows"])
    queue = [(_decode(data), info) for data, info in state["prefetch"]["queue"]]
    buffer._validate_prefetch_state(state["prefetch"])
    if state["generator"] is not None:
        generator = torch.Generator(state["generator"][1]).set_state(state["generator"][0].cpu())

    buffer.synchronize()
    with buffer._futures_lock, buffer._replay_lock, buffer._write_lock:
        buffer._transform.load_state_dict(state["transforms"])
        buffer._writer.load_state_dict(state["writer"])
        storage._empty()
        if len(rows):
            storage.set(torch.arange(len(rows)), rows)
        buffer._sampler.load_state_dict(state["sampler"])
        buffer._batch_size = state["batch_size"]
        for name, value in zip(COUNTERS, state["counters"], strict=True):
            buffer._set_counter(name, value)
        if generator is not None:
            buffer.set_rng(generator)
        buffer._clear_prefetch_queue_locked()
        buffer._restore_prefetch_queue_locked(state["prefetch"] | {"queue": queue})
    buffer._notify_replay_state_change()
