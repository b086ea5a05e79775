"""Which rows are alike: each row gets a 64-bit key, and rows with equal keys are a group."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, is_tensor_collection

from rb_torchrl.replay import inputs
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.eviction import Redundancy
from rb_torchrl.replay.rows import cells, layout, reading
from rb_torchrl.replay.rows.hashing import features_of, keys_of
from rb_torchrl.replay.rows.reading import Field, NewRows, Rows
from rb_torchrl.replay.stores.base import WeightStore

NAMES = ("auto", "exact", "hashed", "cosine", "none")
Similarity = str | Callable[[Any], Any]
# Pieces of rows that have been checked, each with the keys that the user's function gave it.
Checked = list[tuple[Rows, np.ndarray | None]]
# Keys of rows that count alone start here, far from the ids that users are likely to return.
ALONE = -(2**62)
# The rows that cells are fitted to and judged on.
REVIEW_SAMPLE = 1024
# After new cuts, each write moves this many stored rows to their new groups, or four for each row
# written if that is more. So no write stalls, and all have moved by the next review.
REGROUPED = 8192


@lru_cache(maxsize=8)
def spread_over(count: int, wanted: int) -> np.ndarray:
    """Up to `wanted` rising positions below `count` that follow no period. Do not change them."""
    if count <= wanted:
        return np.arange(count)
    offsets = np.arange(wanted) * 0.6180339887498949 % 1  # Steps of the golden ratio.
    edges = np.arange(wanted + 1) * count // wanted
    return edges[:-1] + (offsets * np.diff(edges)).astype(np.int64)


class Groups(Shareable):
    """Gives rows their keys. What it learns from the data, it learns for each partition apart."""

    def __init__(
        self, similarity: Similarity, in_keys: list[NestedKey] | None, partitions: int
    ) -> None:
        if not callable(similarity):
            inputs.choice("similarity, if not a callable,", similarity, NAMES)
        self.similarity, self.in_keys, self.warned = similarity, in_keys, False
        self.name = "exact" if callable(similarity) else similarity
        # Whether each field goes into cells, rather than being compared for equality.
        self.coarse = np.zeros((partitions, layout.MAX_FIELDS), bool)
        self.cuts = np.zeros((partitions, *cells.SHAPE))
        # Whether the cells have just changed, and the newest serial whose key is from older cells.
        self.outdated, self.stale = np.zeros(partitions, bool), np.zeros(partitions, np.int64)
        self.next_review = np.zeros(partitions, np.int64)
        self.missing = np.zeros(1, bool)  # Whether rows were stored while no groups were kept.

    def clear(self) -> None:
        for array in (*self.arrays().values(), self.outdated, self.missing):
            array[...] = 0

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("coarse", "cuts", "stale", "next_review")}

    def select(self, data: Any) -> list[Field]:
        """The fields that are compared. None at all means that these rows count alone."""
        if self.in_keys is not None:
            return reading.required(data, self.in_keys, "in_keys")
        if self.similarity == "none" or callable(self.similarity):
            return []
        state = reading.fields(data, "observation") or reading.fields(data, "pixels")
        action = reading.fields(data, "action")
        if state and action:
            return state + action
        if is_tensor_collection(data) and not self.warned:
            self.warned = True
            warnings.warn(
                f'Each row counts alone: rows are compared by "observation" (or "pixels") and '
                f'"action", but these have {reading.describe_keys(data)}. Name the keys with '
                "in_keys=.",
                stacklevel=2,
            )
        return []

    def check(self, new: NewRows) -> Checked:
        """Do everything towards the rows' keys that could fail."""
        checked: Checked = []
        for rows in new(self.select):
            layout.check(rows.fields)
            ids = self.similarity(rows.batch()) if callable(self.similarity) else None
            checked.append((rows, None if self.name == self.similarity else _ids(ids, rows)))
        return checked

    def keys(self, checked: Checked, slots: np.ndarray, store: WeightStore) -> np.ndarray:
        keys, start = ALONE + slots, 0
        for rows, ids in checked:
            own = slice(start, start := start + len(rows.index))
            if ids is not None:
                keys[own] = ids
            elif rows.fields and self.similarity != "none":
                arrays, _alive = layout.describe(rows, self.name)
                partitions = store.partitions.of(slots[own])
                keys_of(arrays, partitions, self.coarse, self.cuts, self.outdated, keys[own])
        return keys

    def maintain(
        self, storage: Any, store: WeightStore, eviction: Redundancy | None, written: int
    ) -> None:
        """After a write: review the cells where that is due, and regroup a share of the rows."""
        busy: Any = (0,)
        if store.partitions.count > 1:
            busy = np.flatnonzero((store.writes >= self.next_review) | self.outdated | self.stale)
        for partition in busy:
            writes = store.writes.item(partition)
            if writes >= self.next_review.item(partition) or self.outdated.item(partition):
                self._review(storage, store, partition)
            if self.stale.item(partition):
                self._regroup(storage, store, eviction, partition, max(REGROUPED, 4 * written))

    def regroup_all(self, storage: Any, store: WeightStore, eviction: Redundancy | None) -> None:
        """Read the keys of rows that were stored while no groups were kept."""
        self.stale[:], self.next_review[:], self.missing[:] = store.writes, 0, False
        while self.stale.any() or self.outdated.any():
            self.maintain(storage, store, eviction, store.capacity)

    def _review(self, storage: Any, store: WeightStore, partition: int) -> None:
        """Cut new cells if the present ones do not suit a sample of the stored rows."""
        filled, writes = store.filled[partition], store.writes[partition]
        self.next_review[partition] = writes + max(filled // 4, min(writes, 64), 1)
        if filled and self.coarse[partition].any():
            slots = store.partitions.slots(partition, spread_over(filled, REVIEW_SAMPLE))
            features = []
            for rows in reading.stored(storage, slots, self.select):
                features.append(np.zeros((2 * layout.WIDTH, len(rows.index))))
                if rows.fields:
                    arrays, _alive = layout.describe(rows, self.name)
                    features_of(arrays, self.coarse[partition], features[-1])
            self.outdated[partition] |= cells.improve(np.hstack(features), self.cuts[partition])
        if self.outdated[partition]:
            self.outdated[partition], self.stale[partition] = False, writes

    def _regroup(
        self, storage: Any, store: WeightStore, eviction: Redundancy | None, part: int, most: int
    ) -> None:
        """Give up to `most` of the newest stale rows their present keys."""
        newest, serials = int(self.stale[part]), store.serials(part)
        first = 1 if len(serials) <= most else max(newest - most + 1, 1)
        rows = np.flatnonzero((serials >= first) & (serials <= newest))
        rows = rows[np.argsort(serials[rows], kind="stable")]
        slots = store.partitions.slots(part, rows)
        keys = self.keys(
            self.check(lambda select: reading.stored(storage, slots, select)), slots, store
        )
        store.set_keys(part, rows, keys)
        if eviction:
            eviction.set_keys(slots[::-1].copy(), keys[::-1].copy())
        self.stale[part] = serials.max(initial=0, where=serials < first)


def _ids(ids: Any, rows: Rows) -> np.ndarray:
    count = len(rows.index)
    ids = ids.numpy(force=True) if isinstance(ids, torch.Tensor) else np.asarray(ids)
    if ids.dtype.kind not in "iub" or ids.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"the similarity function must return one integer for each of {count} rows, "
            f"got {ids.dtype} of shape {list(ids.shape)}"
        )
    return ids.astype(np.int64).reshape(count)
