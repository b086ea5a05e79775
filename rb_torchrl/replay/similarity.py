"""Which rows are alike: each row gets a 64-bit key, and rows with equal keys are a group."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, is_tensor_collection, unravel_key

from rb_torchrl.replay import cells, inputs
from rb_torchrl.replay.keys import features_of, keys_of
from rb_torchrl.replay.layout import MAX_FIELDS, describe
from rb_torchrl.replay.rows import Field, Rows, fields
from rb_torchrl.replay.sharing import Shareable

NAMES = ("auto", "exact", "hashed", "cosine", "none")
Similarity = str | Callable[[Any], Any]


class Grouping(Shareable):
    """Keys from rows. What it learns from the data, it learns for each partition apart."""

    def __init__(
        self, similarity: Similarity, in_keys: Sequence[NestedKey] | None, partitions: int
    ) -> None:
        if not callable(similarity):
            inputs.choice("similarity, if not a callable,", similarity, NAMES)
        if in_keys is not None:
            in_keys = [in_keys] if isinstance(in_keys, str) else in_keys
            in_keys = [unravel_key(tuple(k) if isinstance(k, list) else k) for k in in_keys]
            if not in_keys or not all(in_keys):
                raise ValueError(f"in_keys must be None or a list of keys, got {in_keys!r}")
        self.similarity, self.in_keys = similarity, in_keys
        self.name = "exact" if callable(similarity) else similarity
        self.warned = False
        # Whether each field goes into cells, rather than being compared for equality.
        self.coarse = np.zeros((partitions, MAX_FIELDS), bool)
        self.cuts = np.zeros((partitions, *cells.SHAPE))
        # Where stored rows have keys that they would no longer get.
        self.outdated = np.zeros(partitions, bool)

    def select(self, data: Any) -> list[Field]:
        """The fields that are compared. None at all means that these rows count alone."""
        if self.in_keys is not None:
            found = [fields(data, key) for key in self.in_keys]
            if not all(found):
                missing = self.in_keys[found.index([])]
                raise KeyError(f"in_keys names {missing!r}, but the rows have {_describe(data)}")
            return [field for part in found for field in part]
        if self.similarity == "none":
            return []
        state = fields(data, "observation") or fields(data, "pixels")
        action = fields(data, "action")
        if state and action:
            return state + action
        if is_tensor_collection(data) and not (self.warned or callable(self.similarity)):
            self.warned = True
            warnings.warn(
                f'Each row counts alone: rows are compared by "observation" (or "pixels") and '
                f'"action", but these have {_describe(data)}. Name the keys with in_keys=.',
                stacklevel=2,
            )
        return []

    def keys(self, rows: Rows, layout: Any, partitions: np.ndarray) -> np.ndarray | None:
        """Each row's key, or None if they count alone. `layout` is None if no field is compared."""
        if callable(self.similarity):
            return _checked_ids(self.similarity(rows.batch()), len(partitions))
        if self.similarity == "none" or layout is None:
            return None
        return keys_of(layout, partitions, self.coarse, self.cuts, self.outdated)

    def review(self, sample: Iterable[Rows], partition: int) -> None:
        """Cut new cells if the present ones do not suit a sample of the stored rows."""
        features = []
        for rows in sample:
            if rows.fields:
                layout, _alive = describe(rows, self.name)
                features.append(features_of(layout, self.coarse[partition]))
        if features:
            self.outdated[partition] |= cells.improve(np.hstack(features), self.cuts[partition])


def _describe(data: Any) -> str:
    if is_tensor_collection(data):
        return f"the keys {sorted(data.keys(True, True), key=str)}"
    return f"the keys {list(data)}" if isinstance(data, dict) else "no keys"


def _checked_ids(ids: Any, count: int) -> np.ndarray:
    ids = ids.numpy(force=True) if isinstance(ids, torch.Tensor) else np.asarray(ids)
    if ids.dtype.kind not in "iub" or ids.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"the similarity function must return one integer for each of {count} rows, "
            f"got {ids.dtype} of shape {list(ids.shape)}"
        )
    return ids.astype(np.int64).reshape(count)
