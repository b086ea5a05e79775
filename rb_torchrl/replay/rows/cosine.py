"""The cosine similarity in torch, for weights on a GPU: a block of stored rows at a time."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorStorage

from rb_torchrl.replay import private
from rb_torchrl.replay.rows.reading import Select, stored
from rb_torchrl.replay.stores.dense import matches

# The most numbers in one temporary: many, since a GPU wants few launches.
BLOCK = 2**22


def _float_fields(storage: Any, span: slice, select: Select) -> list[Tensor]:
    """Each float field of the rows in `span`, as [rows, ...]."""
    if isinstance(storage, TensorStorage):
        found = [
            f.values.flatten(0, storage.ndim - 1)[span] for f in select(private.table(storage))
        ]
    else:
        pieces = [r.fields for r in stored(storage, np.arange(span.stop)[span], select)]
        found = [torch.cat([f.values for f in column]) for column in zip(*pieces, strict=True)]
    return [values.detach() for values in found if values.is_floating_point()]


def _directions(values: Tensor, device: torch.device) -> Tensor:
    """Unit vectors. Rows of zeros get a direction of their own, so they match only each other."""
    vectors = values.reshape(len(values), -1).to(device, torch.float64)
    lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    usable = (lengths > 0) & (lengths < torch.inf)
    return torch.cat([torch.where(usable, vectors / lengths, 0.0), ~usable], 1)


def overlap(storage: Any, select: Select, drawn: Tensor, span: slice, keys: Tensor) -> Tensor:
    """Each row's similarity to the drawn rows, summed. `keys` stand for the other fields."""
    floats = _float_fields(storage, span, select)
    drawn_keys = keys[drawn]
    if not floats:
        return matches(drawn_keys, keys)
    drawn_directions = [_directions(v[drawn.to(v.device)], keys.device) for v in floats]
    sums = torch.empty_like(keys, dtype=torch.float64)
    width = max(max(directions.shape) for directions in drawn_directions)
    step = max(1, BLOCK // width)
    for start in range(0, len(keys), step):
        block = slice(start, start + step)
        cosines = (
            (directions @ _directions(values[block], keys.device).T).clamp_(0, 1)
            for values, directions in zip(floats, drawn_directions, strict=True)
        )
        product = reduce(Tensor.mul_, cosines)
        sums[block] = product.masked_fill_(drawn_keys[:, None] != keys[block], 0).sum(0)
    return sums
