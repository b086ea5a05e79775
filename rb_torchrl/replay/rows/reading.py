"""Reading the keys that matter out of rows, wherever and however they are stored."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import private
from rb_torchrl.replay.devices import CPU, download, gpu_of, upload

# Storage is read this many rows at a time, so that memory does not grow with its size.
CHUNK = 16_384


class Field(NamedTuple):
    """One tensor of the rows, and the key that asked for it."""

    key: Any
    values: Tensor


Select = Callable[[Any], list[Field]]


class Rows(NamedTuple):
    """The rows at `index`, in fields whose first `lead` dimensions count rows."""

    fields: list[Field]
    lead: int
    index: np.ndarray  # type: ignore[assignment]
    batch: Callable[[], Any]  # The whole rows, as the storage would return them.

    def on_host(self) -> "Rows":
        """The same rows, fetched with one wait if they are on a device."""
        for _, values in self.fields:
            if not values.is_cpu:
                break
        else:
            return self
        index = upload(self.index, values.device) if self.lead else None
        parts = [
            v[None] if index is None else v.flatten(0, self.lead - 1)[index.to(v.device)]
            for v in (field.values.detach() for field in self.fields)
        ]
        found = map(Field, (field.key for field in self.fields), download(parts))
        return Rows(list(found), 1, np.arange(len(self.index)), self.batch)

    def take(self, values: Tensor) -> np.ndarray:
        """These rows' part of one field, once they are `on_host`."""
        if self.lead == 1 and values.dtype is not torch.bfloat16:
            return values.numpy(force=values.requires_grad).take(self.index, 0)
        if self.lead:
            index = np.unravel_index(self.index, values.shape[: self.lead])
            values = values[tuple(map(torch.from_numpy, index))]
        else:
            values = values[None]
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)


# Rows that are being written: given what to select, it reads them in one or more pieces.
NewRows = Callable[[Select], Iterable[Rows]]


def is_nested(value: Any) -> bool:
    return (isinstance(value, Mapping) or is_tensor_collection(value)) and not is_non_tensor(value)


def as_tensor(value: Any) -> Tensor:
    """Numbers as they are; anything else, such as text, as a digest that stands for it."""
    array = np.array(value.tolist() if is_non_tensor(value) else value)
    if array.dtype.kind in "fiub":
        return torch.from_numpy(array)
    digests = (
        hashlib.blake2b(repr(item).encode(), digest_size=8) for item in array.ravel().tolist()
    )
    packed = np.frombuffer(b"".join(digest.digest() for digest in digests), np.int64)
    return torch.tensor(packed.reshape(array.shape))


def fields(data: Any, key: NestedKey, label: Any = None) -> list[Field]:
    """The tensors under a key, in a fixed order: none if the rows lack it."""
    for name in (key,) if type(key) is str else key:
        if type(data) is TensorDict:
            data = private.entries(data).get(name)
        else:
            data = data.get(name, None) if is_nested(data) else None
        if data is None:
            return []
    label = key if label is None else label
    if isinstance(data, Tensor):
        return [Field(label, data)]
    if is_nested(data):
        return [field for name in sorted(data.keys()) for field in fields(data, name, label)]
    return [Field(label, as_tensor(data))]


def required(data: Any, keys: list[NestedKey], argument: str) -> list[Field]:
    """The tensors under keys that the user has named."""
    found = [fields(data, key) for key in keys]
    if not all(found):
        missing = keys[found.index([])]
        raise KeyError(
            f"{argument} names {missing!r}, but the rows have {describe_keys(data)}. Give a list "
            "of keys, each nested one as a tuple: ['observation', ('next', 'reward')]"
        )
    return [field for part in found for field in part]


def describe_keys(data: Any) -> str:
    if is_tensor_collection(data):
        return f"the keys {sorted(data.keys(True, True), key=str)}"
    return f"the keys {list(data)}" if isinstance(data, dict) else "no keys"


def given(data: Any, single: bool, count: int, select: Select) -> Iterable[Rows]:
    """Rows that have not been stored yet."""
    if single:
        return [Rows(select(data), 0, np.zeros(1, np.int64), lambda: stack([data]))]
    if isinstance(data, list | LazyStackedTensorDict):
        return from_items(list(data), select)
    return [Rows(select(data), 1, np.arange(count), lambda: data)]


def stored(storage: Any, slots: np.ndarray, select: Select) -> Iterator[Rows]:
    """The rows in `slots`, in order, in one or more pieces."""
    for start in range(0, len(slots), CHUNK):
        chunk = slots[start : start + CHUNK]
        if isinstance(storage, TensorStorage):
            yield _from_tensors(storage, chunk, select)
        else:
            yield from from_items([storage.get(slot) for slot in chunk.tolist()], select)


def _from_tensors(storage: TensorStorage, slots: np.ndarray, select: Select) -> Rows:
    def batch() -> Any:
        index = upload(slots, gpu_of(storage.device) or CPU)
        return storage.get(torch.unravel_index(index, storage.shape) if storage.ndim > 1 else index)

    if not storage.initialized:
        storage.get(0)  # With shared_init, this opens what another process has written.
    return Rows(select(private.table(storage)), storage.ndim, slots, batch)


def stack(items: list[Any]) -> Any:
    if is_tensor_collection(items[0]):
        return torch.stack(items)
    return private.tree_map(lambda *leaves: torch.stack(list(map(torch.as_tensor, leaves))), *items)


def from_items(items: list[Any], select: Select) -> Iterator[Rows]:
    """A list may hold rows of many shapes: each stretch of like ones is a piece."""

    def layout(pair: tuple[Any, list[Field]]) -> list[tuple[Any, ...]]:
        return [(key, values.shape, values.dtype) for key, values in pair[1]]

    for _, stretch in groupby(((item, select(item)) for item in items), layout):
        alike, selected = zip(*stretch, strict=True)
        columns = [
            Field(column[0].key, torch.stack([field.values for field in column]))
            for column in zip(*selected, strict=True)
        ]
        yield Rows(columns, 1, np.arange(len(alike)), partial(stack, list(alike)))
