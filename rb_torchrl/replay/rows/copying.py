"""Copies rows to and from a storage's tensors, at a fraction of TensorDict indexing's cost."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor, NestedKey, TensorDict
from torch import Tensor

from rb_torchrl.jit import kernel
from rb_torchrl.replay import private
from rb_torchrl.replay.devices import gpu_of, upload
from rb_torchrl.replay.native.spans import U1, copy_bytes, prefetch, span

PLAIN_TENSORS = (Tensor, MemoryMappedTensor)


@kernel
def _copy_rows(jobs: np.ndarray, length: int, slots: np.ndarray, into_slots: bool) -> None:
    """Copy between batches and the `slots` of columns. A job is (column, batch, bytes a row)."""
    consecutive = True
    for i, slot in enumerate(slots):
        if not 0 <= slot < length:
            raise IndexError("the storage has fewer rows than its sampler or writer expects")
        consecutive &= slot == slots[0] + i
    for job in range(0, len(jobs), 3):
        column, batch, size = jobs[job], jobs[job + 1], jobs[job + 2]
        for i in range(1 if consecutive else len(slots)):
            prefetch(span(column, 0, U1), slots[min(i + 16, len(slots) - 1)] * size)
            stored, given = column + slots[i] * size, batch + i * size
            target, source = (stored, given) if into_slots else (given, stored)
            copy_bytes(target, source, size * len(slots) if consecutive else size)


def _copy_to_gpu(jobs: list[tuple[Tensor, Any]], slots: np.ndarray, gpu: torch.device) -> bool:
    """Store values in the `slots` of columns, with no wait. Not if a slot is repeated."""
    where: Any = slice(slots[0], slots[-1] + 1)
    if len(slots) > 1 and (np.diff(slots) != 1).any():
        if len(np.unique(slots)) < len(slots):
            return False
        where = upload(slots, gpu)
    for column, values in jobs:
        column[where] = upload(values, gpu)
    return True


class Columns:
    """What is known of one level of a table, so that it need not be asked at every call."""

    def __init__(self, table: TensorDict) -> None:
        self.table, self.entries = table, private.entries(table)
        self.known = list(self.entries.values())
        self.identities = list(map(id, self.known))
        self.length, self.row_size = table.shape[0], table.shape[1:]
        # Tensors that the kernel can copy, as (key, tensor, a row's shape, NumPy type, bytes).
        self.direct: list[tuple[str, Tensor, tuple[int, ...], np.dtype, int]] = []
        self.nested: list[tuple[str, Columns]] = []
        self.others: list[tuple[str, Any]] = []
        for key, column in self.entries.items():
            if type(column) is TensorDict:
                self.nested.append((key, Columns(column)))
            elif (dtype := _numpy_type(column)) is not None:
                shape = tuple(column.shape[1:])
                self.direct.append((key, column, shape, dtype, column.nbytes // self.length))
            else:
                self.others.append((key, column))
        tensors = all(type(column) in PLAIN_TENSORS for _, column in self.others)
        self.all_tensors: bool = tensors and all(part.all_tensors for _, part in self.nested)
        self.gpu = gpu_of(table.device) if self.all_tensors and not self.direct else None

    def is_current(self) -> bool:
        for _, part in self.nested:
            if not part.is_current():
                return False
        return list(map(id, self.entries.values())) == self.identities

    def allocate(self, index: Tensor, size: torch.Size, jobs: list[int], batch: dict) -> TensorDict:
        """`batch`, with room added for the table's other keys, which `jobs` will fill."""
        count = size[0]
        for key, column, shape, dtype, row_bytes in self.direct:
            if key not in batch:
                batch[key] = room = torch.from_numpy(np.empty((count, *shape), dtype))
                jobs += column.data_ptr(), room.data_ptr(), row_bytes
        for key, part in self.nested:
            batch[key] = part.allocate(index, size, jobs, {})
        for key, column in self.others:
            if key not in batch:
                batch[key] = column.index_select(0, upload(index, column.device))
        return private.unchecked(batch, size + self.row_size if self.row_size else size, self.table)

    def pair(self, data: Any, lead: tuple[int, ...], optional: Collection, jobs: list[int]) -> bool:
        """Add the jobs that store `data`, and say whether they are the whole write."""
        if type(data) is not TensorDict or self.others:
            return False
        given = private.entries(data)
        unpaired = len(given)
        for key, column, shape, _, row_bytes in self.direct:
            value = given.get(key)
            if value is None and key in optional:
                continue
            if not (
                type(value) is Tensor
                and value.dtype is column.dtype
                and value.shape == lead + shape
                and value.is_cpu
                and value.is_contiguous()
            ):
                return False
            target, source = column.data_ptr(), value.data_ptr()
            if 0 <= source - target < row_bytes * self.length:  # A view of the storage itself.
                return False
            jobs += target, source, row_bytes
            unpaired -= 1
        for key, part in self.nested:
            if not part.pair(given.get(key), lead, (), jobs):
                return False
        return unpaired == len(self.nested)

    def pair_on_gpu(
        self, data: Any, lead: tuple[int, ...], optional: Collection, jobs: list
    ) -> bool:
        """The same for a table on a GPU, where a job is a column and its new values."""
        if type(data) is not TensorDict:
            return False
        given = private.entries(data)
        for key, column in self.others:
            value = given.get(key)
            if value is None and key in optional:
                continue
            if not (
                type(value) is Tensor
                and value.dtype is column.dtype
                and value.shape == lead + column.shape[1:]
                and not value.requires_grad
                and not 0 <= value.data_ptr() - column.data_ptr() < column.nbytes
            ):
                return False
            jobs.append((column, value))
        nested = (part.pair_on_gpu(given.get(key), lead, (), jobs) for key, part in self.nested)
        return given.keys() <= self.entries.keys() and all(nested)


def _numpy_type(column: Any) -> np.dtype | None:
    if type(column) in PLAIN_TENSORS and column.is_cpu and column.is_contiguous():
        with suppress(TypeError, RuntimeError):  # Such as bfloat16, or a tensor with a gradient.
            return column.numpy().dtype
    return None


class Copier:
    """Serves storages of one flat TensorDict, whose `get` and `set` are TorchRL's own."""

    def __init__(self) -> None:
        self._columns: Columns | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, ()

    def columns(self, storage: Any) -> Columns | None:
        if type(storage) not in private.PLAIN_STORAGES or storage.ndim != 1:
            return None
        table, columns = private.table(storage), self._columns
        if columns is None or columns.table is not table or not columns.is_current():
            columns = self._columns = Columns(table) if type(table) is TensorDict else None
        return columns

    def serves(self, storage: Any) -> bool:
        columns = self.columns(storage)
        return columns is not None and columns.all_tensors

    def gather(self, info: dict[str, Tensor]) -> TensorDict:
        """The rows at `info["index"]` of a storage that it `serves`, with `info` if that fits."""
        columns, index = self._columns, info["index"]
        assert columns
        jobs: list[int] = []
        fits = not columns.row_size and columns.table.device in (None, index.device)
        rows = upload(index, columns.gpu) if columns.gpu else index
        batch = columns.allocate(rows, index.shape, jobs, dict(info) if fits else {})
        if jobs:
            _copy_rows(np.array(jobs), columns.length, index.numpy(force=not index.is_cpu), False)
        return batch

    def plan(
        self, storage: Any, data: Any, lead: tuple[int, ...], optional: Collection
    ) -> list | None:
        """The jobs that would store rows which fit the table exactly, or None."""
        if (columns := self.columns(storage)) is None:
            return None
        jobs: list = []
        pair = columns.pair_on_gpu if columns.gpu else columns.pair
        return jobs if pair(data, lead, optional, jobs) else None

    def scatter(
        self, storage: Any, jobs: list, slots: np.ndarray, index: int | Tensor, indexed: bool
    ) -> bool:
        """`storage.set(index, rows)` by a plan, with each row's slot under "index" if `indexed`."""
        assert self._columns
        column: Any = self._columns.entries.get("index")
        if indexed and (column is None or column.dtype is not torch.int64 or column.ndim != 1):
            return False
        if gpu := self._columns.gpu:
            if not _copy_to_gpu([*jobs, (column, slots)] if indexed else jobs, slots, gpu):
                return False
        else:
            if indexed:
                jobs += column.data_ptr(), slots.ctypes.data, slots.itemsize
            _copy_rows(np.array(jobs, np.int64), self._columns.length, slots, True)
        length, last = private.length(storage), slots.item(-1)
        if length < storage.max_size:
            length = max(length, (last if len(slots) == 1 else int(slots.max())) + 1)
        private.note_write(storage, index, last, length)
        return True


def put_all(data: TensorDict, info: dict[Any, Any]) -> dict[Any, Tensor]:
    """`put` each entry of `info`, unless `gather` has. Returns the tensors that `data` holds."""
    if type(data) is TensorDict and private.entries(data).get("index") is info["index"]:
        return info
    info = {k: torch.stack(v, -1) if isinstance(v, tuple) else v for k, v in info.items()}
    return {key: put(data, key, value) for key, value in info.items()}


def put(data: TensorDict, key: NestedKey, value: Tensor) -> Tensor:
    """`data[key] = value`, which has one entry a row. Returns the tensor that `data` now holds."""
    plain = type(data) is TensorDict
    if plain and private.entries(data).get(key) is value:
        return value
    if len(size := data.batch_size) > value.ndim:
        value = value.view(*value.shape, *[1] * (len(size) - value.ndim)).expand(size)
    if (device := data.device) is not None and value.device != device:
        value = upload(value, device)
    if data.is_locked:
        with data.unlock_():
            data.set(key, value)
    elif plain and type(key) is str:
        private.entries(data)[key] = value
    elif plain and len(key) == 2 and type(inner := private.entry(data, key[0])) is TensorDict:
        return put(inner, key[1], value)
    else:
        data.set(key, value)
    return value
