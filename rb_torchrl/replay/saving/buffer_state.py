"""`RecencyReplayBuffer`'s saved form: the filled rows only, and nothing that needs pickle."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import private
from rb_torchrl.replay.concurrency.interrupts import uninterrupted
from rb_torchrl.replay.rows import checks
from rb_torchrl.replay.saving import files, migrations
from rb_torchrl.replay.saving.sampler_state import refusing_damage


def _encode(value: Any, copy: bool) -> Any:
    if isinstance(value, Tensor):
        if not value.is_cpu:  # A GPU may have no room for a second copy.
            return value.detach().cpu()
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
        return _encode(private.filled_table(storage), copy)
    return [_encode(row, copy) for row in storage]


def pack(buffer: Any, prefetch: dict[str, Any], copy: bool) -> dict[str, Any]:
    storage, sampler, writer, transforms = buffer.parts()
    rng = private.generator_of(buffer)
    return {
        "format": migrations.FORMAT,
        "size": storage.max_size,
        "rows": _rows(storage, copy),
        "sampler": sampler.state_dict(),
        "writer": writer.state_dict(),
        "transforms": deepcopy(transforms.state_dict()),
        "batch_size": buffer.batch_size and int(buffer.batch_size),
        "counters": buffer.counters(),
        "generator": None if rng is None else (rng.get_state(), str(rng.device)),
        "prefetch": prefetch | {"queue": [(_encode(d, True), i) for d, i in prefetch["queue"]]},
    }


def _objects_in(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Each entry of encoded rows that is not a tensor, with its key."""
    if isinstance(saved, list):
        for row in saved:
            yield from _objects_in(row)
    elif isinstance(saved, dict) and "items" in saved:
        for key, item in saved["items"].items():
            yield from _objects_in(item, (*path, key))
    elif isinstance(saved, dict):
        yield path[0] if len(path) == 1 else path, saved["objects"]


def check_loadable(state: dict[str, Any]) -> None:
    """Refuse to write a file that could be read only by running code from it."""
    parts: dict[str, list[Any]] = {}
    for key, objects in _objects_in([state["rows"], *(d for d, _ in state["prefetch"]["queue"])]):
        parts.setdefault(repr(key), []).append(objects)
    if state["transforms"]:
        parts["a transform's state"] = [state["transforms"]]
    for name, objects in parts.items():
        if not files.would_load(objects):
            raise ValueError(
                f"{name} holds objects that could not be loaded safely, so nothing was saved. "
                "Store tensors, numbers and plain text, or pickle the buffer"
            )


def _fitting_rows(buffer: Any, state: dict[str, Any]) -> Any:
    storage, saved = buffer.storage, state["rows"]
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
        rows = checks.fit(private.table(storage), rows, (1, 1))
    return rows


def _check_columns(buffer: Any, rows: Any) -> None:
    table, optional = private.table(buffer.storage), (*checks.BOOKKEEPING, buffer.priority_key)
    checks.match(table, rows, (1, 1), optional)
    for key, value in rows.items(True, True):
        column = table.get(key, value)
        if isinstance(value, Tensor) and column.dtype is not value.dtype:
            raise ValueError(f"{key!r} was saved as {value.dtype}; here it is {column.dtype}")


def check_folder(buffer: Any, folder: Path) -> None:
    """Refuse saved rows that TorchRL would unpickle, cast, or load only some keys of."""
    if not (folder / "meta.json").exists():  # No rows, or a checkpointer's own format.
        return
    rows = TensorDict.load_memmap(folder, allow_pickle=False)
    if buffer.storage.initialized and not private.has_own_checkpointer(buffer.storage):
        _check_columns(buffer, rows)
        known = {*private.table(buffer.storage).keys(True, True), *checks.BOOKKEEPING}
        if extra := set(rows.keys(True, True)) - known:
            raise ValueError(f"the saved rows have {extra}, which this storage lacks")


def _checked(buffer: Any, state: dict[str, Any]) -> tuple[Any, Any, torch.Generator | None]:
    """The rows, the prefetched batches and the generator of a state that fits."""
    buffer.check_prefetched(state["prefetch"])
    numbers = [*state["counters"], state["batch_size"] or 0]
    if [type(number) for number in numbers] != [int] * (len(private.COUNTERS) + 1):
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
    """Check all of a state, then load it. Only the sampler's part differs between formats."""
    migrations.check_format(state, "RecencyReplayBuffer")
    storage, sampler, writer, transforms = buffer.parts()
    with buffer.at_rest(), sampler.lock, uninterrupted():
        with refusing_damage():
            sampler_state = sampler.check_state(state["sampler"])
            rows, prefetch, generator = _checked(buffer, state)
            _load_or_undo([(transforms, state["transforms"]), (writer, state["writer"])])
        private.empty(storage)
        if len(rows):
            storage.set(torch.arange(len(rows)), rows)
            private.resume_after(storage, writer)
        sampler.restore(sampler_state)
        if generator is not None:
            buffer.set_rng(generator)
        buffer.restore(state["batch_size"], state["counters"], prefetch)
    buffer.wake_waiters()
