"""Refuses rows that a storage cannot hold, before any of them is written."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map_with_path
from torchrl.data import Storage, TensorStorage

from rb_torchrl.replay import columns, rows

# Keys that buffers add to a batch, which a row that is written back may or may not have.
BOOKKEEPING = ("index", "priority_weight", "index_generation")


def admit(
    storage: Storage, data: Any, single: bool, priority_key: Any
) -> tuple[Any, columns.Pairs | None]:
    """The rows as they will be stored, and the copies that store them, if any do."""
    if priority_key is not None and isinstance(data, TensorDictBase):
        for _, priority in rows.fields(data, priority_key):
            _check_priority(priority_key, priority)
    if not isinstance(storage, TensorStorage):
        return data, None
    if isinstance(data, list):
        data = rows.stack(data)
    table, lead = storage._storage, (storage.ndim, storage.ndim - single)
    if table is None:
        return (data.detach() if is_tensor_collection(data) else data), None
    if not (is_tensor_collection(table) and is_tensor_collection(data)):
        return _fit_pytree(table, data, lead), None
    pairs: columns.Pairs = []
    whole = columns.match(table, data, lead, (*BOOKKEEPING, priority_key), pairs)
    if whole and columns.table_of(storage) is not None:
        return data, pairs
    return fit(table, data, lead), None


def fit(table: Any, data: Any, lead: tuple[int, int]) -> Any:
    """A copy in the table's types, without gradients or bookkeeping of another shape."""
    data = data.detach().unlock_()
    for key, value in list(data.items(True, True)):
        column = table.get(key, None)
        if not (isinstance(column, Tensor) and isinstance(value, Tensor)):
            continue
        if value.shape[lead[1] :] != column.shape[lead[0] :]:
            data.del_(key)
        elif value.dtype is not column.dtype:
            data.set(key, value.to(column.dtype))
    return data


def _name(path: tuple[Any, ...]) -> Any:
    names = tuple(getattr(step, "key", str(step)) for step in path)
    return names if len(names) > 1 else (*names, "data")[0]


def _fit_pytree(table: Any, data: Any, lead: tuple[int, int]) -> Any:
    if is_tensor_collection(table) and isinstance(data, dict):  # TensorDict takes a dict too.
        table = table.to_dict()
    stored, given = (
        {_name(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}
        for tree in (table, data)
    )
    columns.match(stored, given, lead, (), [])
    if extra := given.keys() - stored.keys():
        raise KeyError(f"the storage has no room for {extra}; nothing was written")
    return tree_map_with_path(lambda path, leaf: leaf.detach().to(stored[_name(path)].dtype), data)


def _check_priority(key: Any, priority: Tensor) -> None:
    # On a GPU this would wait for the device; the sampler refuses the priority there.
    if priority.is_cpu:
        values = priority.detach().double().numpy()
        bad = values[~((values >= 0) & (values < np.inf))]
        if len(bad):
            raise ValueError(
                f"{key!r} is {bad[0].item()} in the new rows, but priorities must be finite and "
                "not negative; nothing was written"
            )
