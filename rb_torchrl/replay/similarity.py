"""Which rows are alike: each row gets a 64-bit key, and rows with equal keys are a group."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, is_tensor_collection, unravel_key

from rb_torchrl.replay import cells, inputs
from rb_torchrl.replay.features import WIDTH, digest, pool, pooling
from rb_torchrl.replay.rows import Field, Rows, fields
from rb_torchrl.replay.sharing import Shareable

NAMES = ("auto", "exact", "hashed", "cosine", "none")
MAX_FIELDS = 256
Similarity = str | Callable[[Any], Any]


def _is_action(key: NestedKey) -> bool:
    return (key if isinstance(key, str) else key[-1]) == "action"


def _is_image(field: Field, shape: tuple[int, ...]) -> bool:
    named = (field.key if isinstance(field.key, str) else field.key[-1]) == "pixels"
    return named or len(shape) > 2 or (len(shape) == 2 and field.values.dtype is torch.uint8)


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
        self.warned = False
        # Whether each field goes into cells, rather than being compared for equality.
        self.coarse = np.zeros((MAX_FIELDS, partitions), bool)
        self.state_cuts = np.zeros((partitions, cells.STATE_CUTS), cells.CUT)
        self.action_cuts = np.zeros((partitions, cells.ACTION_CUTS), cells.CUT)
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
        if self.similarity == "none" or callable(self.similarity):
            return []
        state = fields(data, "observation") or fields(data, "pixels")
        action = fields(data, "action")
        if state and action:
            return state + action
        if is_tensor_collection(data) and not self.warned:
            self.warned = True
            warnings.warn(
                f'Each row counts alone: rows are compared by "observation" (or "pixels") and '
                f'"action", but these have {_describe(data)}. Name the keys with in_keys=.',
                stacklevel=2,
            )
        return []

    def keys(self, rows: Rows, partitions: np.ndarray) -> np.ndarray | None:
        """Each row's key, or None if they count alone."""
        if callable(self.similarity):
            return _checked_ids(self.similarity(rows.batch()), len(partitions))
        if self.similarity == "none" or not rows.fields:
            return None
        if len(rows.fields) > MAX_FIELDS:
            raise ValueError(f"in_keys hold {len(rows.fields)} tensors; the limit is {MAX_FIELDS}")
        keys, any_coarse = np.zeros(len(partitions), np.int64), False
        for number, field in enumerate(rows.fields):
            if self.similarity == "cosine" and field.values.is_floating_point():
                continue
            coarse, undecided = self.coarse[number], self.similarity == "auto"
            if self._needs_cells(field, field.values.shape[rows.lead :]):
                coarse[:] = True
            elif digest(*rows.matrix(field.values), number, partitions, coarse, undecided, keys):
                # Rows before the fraction were hashed with this field: start again without.
                self.outdated[partitions] |= coarse[partitions]
                return self.keys(rows, partitions)
            any_coarse = any_coarse or True in coarse.tolist()
        if any_coarse:
            for action, cuts in enumerate((self.state_cuts, self.action_cuts)):
                features = self._features(rows, partitions, bool(action))
                if features is not None:
                    cells.locate(features, partitions, cuts, keys)
        return keys

    def _needs_cells(self, field: Field, shape: tuple[int, ...]) -> bool:
        """Whether the field's type alone settles it. With "auto", floats show what they are."""
        if self.similarity == "hashed":
            dtype = field.values.dtype
            if dtype.is_floating_point or (dtype is torch.uint8 and not _is_action(field.key)):
                return True
        return self.similarity in ("auto", "hashed") and _is_image(field, shape)

    def _features(self, rows: Rows, partitions: np.ndarray, action: bool) -> np.ndarray | None:
        """The coarse fields of the state, or of the action, side by side: [width, rows]."""
        chosen = [
            (number, field.values, pooling(field.values.shape[rows.lead :]))
            for number, field in enumerate(rows.fields)
            if _is_action(field.key) == action
        ]
        if not any(True in self.coarse[number].tolist() for number, _, _ in chosen):
            return None
        width, start = min(WIDTH, sum(plan.width for _, _, plan in chosen)), 0
        features = np.zeros((width, len(partitions)))
        for number, values, (columns, targets, size) in chosen:
            targets = (targets + start) % width if start else targets
            pool(*rows.matrix(values), columns, targets, partitions, self.coarse[number], features)
            start += size
        return features

    def has_cells(self, partition: int) -> bool:
        return bool(self.coarse[:, partition].any())

    def review(self, sample: Iterable[Rows], partition: int) -> None:
        """Cut new cells if the present ones do not suit a sample of the stored rows."""
        pieces = [(rows, np.full(len(rows.index), partition)) for rows in sample]
        for action, cuts in enumerate((self.state_cuts, self.action_cuts)):
            found = [self._features(*piece, bool(action)) for piece in pieces]
            parts = [part for part in found if part is not None]
            if parts:
                width = max(map(len, parts))
                features = np.hstack([np.pad(p, ((0, width - len(p)), (0, 0))) for p in parts])
                self.outdated[partition] |= cells.improve(features, cuts[partition])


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
