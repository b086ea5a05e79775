"""`RecencyReplayBuffer`'s saved form: the filled rows only, and nothing that needs pickle."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import admission, columns

FORMAT = 1
COUNTERS = ("_sample_call_count_value", "_sampled_item_count_value")


def _encode(value: Any, copy: bool) -> Any:
    if isinstance(value, Tensor):
        # Through DLPack a slice gets a storage of its own size, which is what torch.save writes.
        value = torch.from_dlpack(value.detach())
        return value.clone() if copy else value
    if is_non_tensor(value):
        return {"shape": list(value.shape), "objects": value.tolist()}
    items = {key: _encode(item, copy) for key, item in value.items()}
    return {"shape": list(value.shape), "items": items, "device": value.device}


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
        "size": buffer._storage.max_size,
        "rows": _rows(buffer._storage, copy),
        "sampler": buffer._sampler.state_dict(),
        "writer": buffer._writer.state_dict(),
        "transforms": deepcopy(buffer._transform.state_dict()),
        "batch_size": buffer._batch_size and int(buffer._batch_size),
        "counters": [buffer._counter_value(getattr(buffer, name)) for name in COUNTERS],
        "generator": None if rng is None else (rng.get_state(), str(rng.device)),
        "prefetch": prefetch | {"queue": [(_encode(d, True), i) for d, i in prefetch["queue"]]},
    }


def _fitting_rows(buffer: Any, state: dict[str, Any]) -> Any:
    storage, saved = buffer._storage, state["rows"]
    if isinstance(saved, list):
        rows: Any = [_decode(row).clone() for row in saved]
        fits = not rows or not isinstance(storage, TensorStorage)
    else:
        rows = _decode(saved)
        fits = isinstance(storage, TensorStorage) and rows.ndim >= storage.ndim
    if fits and storage.ndim == 1:
        fits = len(rows) <= state["size"] == storage.max_size
    elif fits and len(rows):  # A storage of several dimensions rounds its size up when written.
        fits = 0 <= state["size"] - storage.max_size < rows.shape[1 : storage.ndim].numel()
    if not fits:
        raise ValueError(
            f"the saved rows are from another kind or size of storage than this "
            f"{type(storage).__name__} of {storage.max_size}; theirs held {state['size']}"
        )
    if len(rows) and getattr(storage, "initialized", False):
        _check_columns(buffer, rows)
        rows = admission.fit(storage._storage, rows, (1, 1))
    return rows


def _check_columns(buffer: Any, rows: Any) -> None:
    table, optional = buffer._storage._storage, (*admission.BOOKKEEPING, buffer.priority_key)
    columns.match(table, rows, (1, 1), optional, [])
    for key, value in rows.items(True, True):
        column = table.get(key, value)
        if isinstance(value, Tensor) and column.dtype is not value.dtype:
            raise ValueError(f"{key!r} was saved as {value.dtype}; here it is {column.dtype}")


def check_folder(buffer: Any, folder: Path) -> None:
    """Refuse saved rows that TorchRL would unpickle, cast, or load only some keys of."""
    if not (folder / "meta.json").exists():  # No rows, or a checkpointer's own format.
        return
    rows = TensorDict.load_memmap(folder, allow_pickle=False)
    if buffer._storage.initialized and not buffer._has_own_checkpointer():
        _check_columns(buffer, rows)
        known = {*buffer._storage._storage.keys(True, True), *admission.BOOKKEEPING}
        if extra := set(rows.keys(True, True)) - known:
            raise ValueError(f"the saved rows have {extra}, which this storage lacks")


def _checked(buffer: Any, state: dict[str, Any]) -> tuple[Any, Any, torch.Generator | None]:
    """The rows, the prefetched batches and the generator of a state that fits."""
    buffer.sampler._check_state(state["sampler"])
    buffer._validate_prefetch_state(state["prefetch"])
    numbers = [*state["counters"], state["batch_size"] or 0]
    if [type(number) for number in numbers] != [int] * (len(COUNTERS) + 1):
        raise TypeError("the counters and the batch size must be integers")
    queue = [
        (_decode(data) if data["device"] is None else _decode(data).to(data["device"]), info)
        for data, info in state["prefetch"]["queue"]
    ]
    generator = None
    if state["generator"] is not None:
        generator = torch.Generator(state["generator"][1]).set_state(state["generator"][0].cpu())
    return _fitting_rows(buffer, state), state["prefetch"] | {"queue": queue}, generator


def _load_or_undo(parts: list[tuple[Any, Any]]) -> None:
    """For parts that cannot check a state but by loading it."""
    before = [(part, deepcopy(part.state_dict())) for part, _ in parts]
    try:
        for part, state in parts:
            part.load_state_dict(state)
    except Exception:
        for part, state in before:
            part.load_state_dict(state)
        raise


def unpack(buffer: Any, state: Any) -> None:
    """Check all of a state, then load it."""
    found = state.get("format") if isinstance(state, dict) else None
    if found != FORMAT:
        raise ValueError(
            f"this is not a RecencyReplayBuffer's state in format {FORMAT}: its format is "
            f"{found!r}. A higher number needs a newer rb_torchrl"
        )
    storage = buffer.storage
    buffer.synchronize()
    with buffer._futures_lock, buffer._replay_lock, buffer._write_lock:
        try:
            rows, prefetch, generator = _checked(buffer, state)
            _load_or_undo(
                [(buffer._transform, state["transforms"]), (buffer._writer, state["writer"])]
            )
        except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"the state is damaged or from another set-up, so nothing was loaded: {error!r}"
            ) from error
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
        buffer._restore_prefetch_queue_locked(prefetch)
    buffer._notify_replay_state_change()
