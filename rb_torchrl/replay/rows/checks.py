"""Refuses rows that a storage cannot hold, before any of them is written."""

from collections.abc import Collection
from typing import Any

import numpy as np
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Storage, TensorStorage

from rb_torchrl.replay import private
from rb_torchrl.replay.rows import reading

# Keys that buffers add to a batch, which a row that is written back may or may not have.
BOOKKEEPING = ("index", "priority_weight", "index_generation")
# How many dimensions count rows: in the storage's table, and in the new rows.
Lead = tuple[int, int]


def fitted(storage: Storage, data: Any, single: bool, priority_key: Any) -> Any:
    """The rows as they will be stored."""
    if not isinstance(storage, TensorStorage):
        return data
    if isinstance(data, list):
        data = reading.stack(data)
    table, lead = private.table(storage), (storage.ndim, storage.ndim - single)
    if table is None:
        return data.detach() if is_tensor_collection(data) else data
    if not (is_tensor_collection(table) and is_tensor_collection(data)):
        return _fit_pytree(table, data, lead)
    match(table, data, lead, (*BOOKKEEPING, priority_key))
    return fit(table, data, lead)


def match(
    table: Any, data: Any, lead: Lead, optional: Collection[Any], path: tuple[str, ...] = ()
) -> None:
    """Refuse rows that lack one of the table's keys, or hold another shape or kind under it."""
    given = dict(data.items())
    for key, column in table.items():
        value, name = given.get(key), (*path, key) if path else key
        if value is None:
            if name not in optional:
                raise KeyError(
                    f"the new rows lack {name!r}, so they would inherit another row's value; "
                    "nothing was written. A storage keeps its first rows' keys, even when emptied"
                )
        elif isinstance(column, Tensor) and isinstance(value, Tensor):
            if value.shape[lead[1] :] != column.shape[lead[0] :] and name not in optional:
                raise ValueError(
                    f"{name!r} has shape {list(value.shape[lead[1] :])} in the new rows and "
                    f"{list(column.shape[lead[0] :])} in the storage; nothing was written"
                )
        elif is_non_tensor(column) and is_non_tensor(value):
            continue
        elif is_tensor_collection(column) and is_tensor_collection(value):
            match(column, value, lead, optional, (*path, key))
        else:
            raise TypeError(
                f"{name!r} is a {type(value).__name__} in the new rows and a "
                f"{type(column).__name__} in the storage; nothing was written"
            )


def fit(table: Any, data: Any, lead: Lead) -> Any:
    """A copy in the table's types, without gradients or bookkeeping of another shape."""
    data = data.detach().unlock_()
    for key, value in list(data.items(True, True)):
        column = table.get(key, None)
        if not (isinstance(column, Tensor) and isinstance(value, Tensor)):
            continue
        if value.shape[lead[1] :] != column.shape[lead[0] :]:
            data.del_(key)
        elif value.dtype is not column.dtype:
            data.set(key, _cast(key, value, column))
    return data


def check_types(storage: Storage, data: Any) -> None:
    """Refuse values that would change on their way into a storage's columns."""
    table: Any = private.table(storage) if isinstance(storage, TensorStorage) else None
    if is_tensor_collection(table) and is_tensor_collection(data):
        for key, value in data.items(True, True):
            if isinstance(value, Tensor) and isinstance(column := table.get(key, None), Tensor):
                _cast(key, value, column)


def _cast(key: Any, value: Tensor, column: Tensor) -> Tensor:
    """No value may change, but for a float's rounding to the column's precision."""
    if value.dtype is column.dtype:
        return value
    cast = value.to(column.dtype)
    if value.is_floating_point() and column.is_floating_point():
        changed = cast.isinf() != value.isinf()
    else:
        changed = (cast.to(value.dtype) != value) | ((cast < 0) != (value < 0))
    if changed.any():
        raise ValueError(
            f"{key!r} is {value[changed][0].item()} in the new rows, which the storage's "
            f"{column.dtype} cannot hold; nothing was written. A storage takes its types from the "
            f"first rows, so give those {value.dtype} too"
        )
    return cast


def _name(path: tuple[Any, ...]) -> Any:
    names = tuple(getattr(step, "key", str(step)) for step in path)
    return names if len(names) > 1 else (*names, "data")[0]


def _fit_pytree(table: Any, data: Any, lead: Lead) -> Any:
    if is_tensor_collection(table) and isinstance(data, dict):  # TensorDict takes a dict too.
        table = table.to_dict()
    stored, given = (
        {_name(path): leaf for path, leaf in private.tree_flatten_with_path(tree)[0]}
        for tree in (table, data)
    )
    match(stored, given, lead, ())
    if extra := given.keys() - stored.keys():
        raise KeyError(f"the storage has no room for {extra}; nothing was written")
    return private.tree_map_with_path(
        lambda path, leaf: _cast(_name(path), leaf.detach(), stored[_name(path)]), data
    )


def check_priorities(data: Any, key: Any) -> None:
    """Refuse a bad priority that arrives with the rows."""
    priority = private.entry(data, key) if key and isinstance(data, TensorDictBase) else None
    # On a GPU this would wait for the device; the sampler refuses the priority there.
    if isinstance(priority, Tensor) and priority.is_cpu:
        values = priority.detach().double().numpy()
        bad = values[~((values >= 0) & (values < np.inf))]
        if len(bad):
            raise ValueError(
                f"{key!r} is {bad[0].item()} in the new rows, but priorities must be finite and "
                "not negative; nothing was written"
            )
