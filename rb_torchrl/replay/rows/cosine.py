"""The cosine similarity in torch, for weights on a GPU: a block of stored rows at a time."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import private
from rb_torchrl.replay.devices import upload
from rb_torchrl.replay.rows.reading import Select, stored
from rb_torchrl.replay.stores.device.store import Runs, matches

# The most numbers in one temporary: many, since a GPU wants few launches.
BLOCK = 2**22


def _float_fields(storage: Any, select: Select, partitions: int) -> list[Tensor]:
    """Each float field of the stored rows, as [partitions, rows, numbers]."""
    if isinstance(storage, TensorStorage):
        found = [
            field.values.flatten(0, storage.ndim - 1) for field in select(private.table(storage))
        ]
    else:
        pieces = [rows.fields for rows in stored(storage, np.arange(len(storage)), select)]
        found = [torch.cat([f.values for f in column]) for column in zip(*pieces, strict=True)]
    return [
        values.detach().reshape(len(values) // partitions, partitions, -1).transpose(0, 1)
        for values in found
        if values.is_floating_point()
    ]


def _directions(values: Tensor) -> Tensor:
    """Unit vectors. Rows of zeros get a direction of their own, so they match only each other."""
    vectors = values.double()
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    usable = (lengths > 0) & (lengths < torch.inf)
    return torch.cat([torch.where(usable, vectors / lengths, 0.0), ~usable], -1)


def overlap(
    storage: Any, select: Select, partitions: int, runs: Runs, drawn: Tensor, keys: Tensor
) -> Tensor:
    """Each row's similarity to its run's drawn rows, summed. `keys` stand for the other fields."""
    floats = [
        upload(values[:, : keys.shape[1]], keys.device)[runs]
        for values in _float_fields(storage, select, partitions)
    ]
    if not floats:
        return matches(runs, drawn, keys)
    drawn_keys = keys.gather(1, drawn)[..., None]
    drawn_directions = [_directions(v.take_along_dim(drawn[..., None], 1)) for v in floats]
    sums, rows = torch.zeros_like(keys, dtype=torch.float64), floats[0].shape[1]
    width = len(keys) * max(max(directions.shape[1:]) for directions in drawn_directions)
    for start in range(0, rows, step := max(1, BLOCK // width)):
        block = slice(start, min(start + step, rows))
        cosines = (
            (directions @ _directions(values[:, block]).mT).clamp_(0, 1)
            for values, directions in zip(floats, drawn_directions, strict=True)
        )
        product = reduce(Tensor.mul_, cosines)
        sums[:, block] = product.masked_fill_(drawn_keys != keys[:, None, block], 0).sum(1)
    return sums
