"""Direct reads and writes of a storage's tensors, at a fraction of TensorDict indexing's cost.

This is the one place that relies on the insides of `TensorDict` and `TensorStorage`.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorStorage

from rb_torchrl.jit import kernel
from rb_torchrl.replay.spans import U1, copy_bytes, prefetch, span

PLAIN_STORAGES = (TensorStorage, LazyTensorStorage, LazyMemmapStorage)
PLAIN_TENSORS = (Tensor, MemoryMappedTensor)
Pairs = list[tuple[Tensor, Tensor]]


@kernel
def copy_rows(jobs: np.ndarray, length: int, slots: np.ndarray, into_slots: bool) -> None:
    """Copy between batches and the `slots` of columns. A job is (column, batch, bytes a row)."""
    for slot in slots:
        if not 0 <= slot < length:
            raise IndexError("the storage has fewer rows than its sampler or writer expects")
    for job in range(0, len(jobs), 3):
        column, batch, size = jobs[job], jobs[job + 1], jobs[job + 2]
        for i in range(len(slots)):
            prefetch(span(column, 0, U1), slots[min(i + 16, len(slots) - 1)] * size)
            if into_slots:
                copy_bytes(column + slots[i] * size, batch + i * size, size)
            else:
                copy_bytes(batch + i * size, column + slots[i] * size, size)


def table_of(storage: Any) -> TensorDict | None:
    """The storage's TensorDict, if it is a flat table whose `get` and `set` are TorchRL's own."""
    if type(storage) in PLAIN_STORAGES and type(storage._storage) is TensorDict:
        return storage._storage if storage.ndim == 1 else None
    return None


def length_of(storage: Any) -> int:
    """`len(storage)`, without the wrapper that TorchRL puts around it for torch.compile."""
    return storage._len if type(storage) in PLAIN_STORAGES else len(storage)


def _allocate(
    table: TensorDict, index: Tensor, jobs: list[int], rows: dict[str, Any]
) -> TensorDict | None:
    """A batch with `rows` in it, and room for the table's other keys, which `jobs` will fill."""
    count = index.shape[0]
    for key, column in table._tensordict.items():
        if key in rows:
            continue
        if type(column) not in PLAIN_TENSORS:
            nested = _allocate(column, index, jobs, {}) if type(column) is TensorDict else None
            if nested is None:
                return None
            rows[key] = nested
        elif column.is_cpu and column.is_contiguous() and not column.requires_grad:
            batch = rows[key] = column.new_empty((count, *column.shape[1:]))
            jobs += column.data_ptr(), batch.data_ptr(), batch.nbytes // count
        else:
            rows[key] = column.index_select(0, index.to(column.device))
    size = table._batch_size
    size = index.shape if len(size) == 1 else index.shape + size[1:]
    return TensorDict._new_unsafe(rows, size, table._device, table._td_dim_names, nested=False)


def gather(table: TensorDict, info: dict[str, Tensor]) -> TensorDict | None:
    """`table[info["index"]]`, or None if it holds anything but tensors.

    The batch has the entries of `info` too, if they fit as they are.
    """
    index = info["index"]
    jobs: list[int] = []
    fits = len(table._batch_size) == 1 and table._device in (None, index.device)
    rows = _allocate(table, index, jobs, dict(info) if fits else {})
    if rows is not None and jobs:
        copy_rows(np.array(jobs), table._batch_size[0], index.numpy(force=not index.is_cpu), False)
    return rows


def put(data: TensorDict, key: str, value: Tensor) -> Tensor:
    """`data[key] = value`, for one number a row. Returns the tensor that `data` now holds."""
    if type(data) is TensorDict and data._tensordict.get(key) is value:
        return value
    if len(data.batch_size) > value.ndim:
        value = value.view(*value.shape, *[1] * (data.ndim - value.ndim)).expand(data.shape)
    if data.device is not None and value.device != data.device:
        value = value.to(data.device, non_blocking=value.is_cpu)
    if data.is_locked:
        with data.unlock_():
            data.set(key, value)
    else:
        data._set_str(key, value, inplace=False, validated=True)
    return value


def match(
    table: Any,
    data: Any,
    lead: tuple[int, int],
    optional: Collection[Any],
    pairs: Pairs,
    path: tuple[str, ...] = (),
) -> bool:
    """Refuse rows that do not fit the table, and pair each column with its new values.

    `lead` is how many dimensions count rows, in the table and in the data. Returns whether
    copying the pairs is the whole write.
    """
    plain = type(table) is TensorDict is type(data)
    columns = table._tensordict if plain else dict(table.items())
    given = data._tensordict if plain else dict(data.items())
    for key, column in columns.items():
        value = given.get(key)
        if type(column) is TensorDict is type(value):
            plain &= match(column, value, lead, optional, pairs, (*path, key))
        elif value is not None and isinstance(column, Tensor) and isinstance(value, Tensor):
            if value.shape[lead[1] :] != column.shape[lead[0] :]:
                if _name(path, key) in optional:
                    continue
                raise ValueError(
                    f"{_name(path, key)!r} has shape {list(value.shape[lead[1] :])} in the new "
                    f"rows and {list(column.shape[lead[0] :])} in the storage; nothing was written"
                )
            pairs.append((column, value))
            plain &= column.dtype is value.dtype
        elif value is None:
            if _name(path, key) not in optional:
                raise KeyError(
                    f"the new rows lack {_name(path, key)!r}, which stored rows have, so they "
                    "would inherit another row's value; nothing was written"
                )
        elif is_non_tensor(column) and is_non_tensor(value):
            plain = False
        elif is_tensor_collection(column) and is_tensor_collection(value):
            plain &= match(column, value, lead, optional, pairs, (*path, key))
        else:
            raise TypeError(
                f"{_name(path, key)!r} is a {type(value).__name__} in the new rows and a "
                f"{type(column).__name__} in the storage; nothing was written"
            )
    return plain and given.keys() <= columns.keys()


def _name(path: tuple[str, ...], key: str) -> Any:
    return (*path, key) if path else key


def scatter(storage: TensorStorage, pairs: Pairs, slots: np.ndarray, single: bool) -> None:
    """`storage.set(slots, rows)`, from matched pairs. Slots are all different."""
    jobs: list[int] = []
    count, last = len(slots), int(slots[-1])
    for column, value in pairs:
        target, source = column.data_ptr(), value.data_ptr()
        apart = not target <= source < target + column.nbytes  # Rows may be views of the storage.
        if (
            apart
            and column.is_cpu
            and value.is_cpu
            and column.is_contiguous()
            and value.is_contiguous()
        ):
            jobs += target, source, value.nbytes // count
        else:
            column[torch.from_numpy(slots)] = value.detach().to(column.device, copy=not apart)
    copy_rows(np.array(jobs, np.int64), storage._storage._batch_size[0], slots, True)
    if (length := storage._len) < storage.max_size:
        storage._len = max(length, (last if single else int(slots.max())) + 1)
    storage._set_last_cursor(last)
    storage._last_cursor = last if single else torch.from_numpy(slots)
    storage._bump_mutation_revision()
