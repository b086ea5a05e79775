"""How independent runs share one storage: slot `s` is row `s // runs` of run `s % runs`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rb_torchrl.jit import inlined


@inlined
def split_slot(slot: int, count: int) -> tuple[int, int]:
    """A slot's row and partition, in a kernel."""
    return (slot, 0) if count == 1 else divmod(slot, count)


@inlined
def join_slot(row: int, partition: int, count: int) -> int:
    return row * count + partition


class Partitions:
    """All arithmetic between slots and the rows of each run. Most samplers have one partition."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def of(self, slots: Any) -> Any:
        """Each slot's partition."""
        return slots % self.count

    def rows(self, slots: Any) -> Any:
        return slots if self.count == 1 else slots // self.count

    def slots(self, partition: Any, rows: Any) -> Any:
        return rows if self.count == 1 else rows * self.count + partition

    def span(self, partition: int, rows: int) -> slice:
        """Where a partition's first `rows` rows lie in anything that is ordered by slot."""
        return slice(partition, int(rows) * self.count, self.count)

    def split(self, slots: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each partition that `slots` touch, and the positions of its own among them."""
        owners = self.of(slots)
        for partition in np.flatnonzero(np.bincount(owners)).tolist():
            yield partition, np.flatnonzero(owners == partition)

    def turns(self, owners: np.ndarray) -> np.ndarray:
        """For each entry, how many earlier ones are of the same partition."""
        if self.count == 1:
            return np.arange(len(owners))
        order, turns = np.argsort(owners, kind="stable"), np.empty_like(owners)
        turns[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        return turns

    def reached(self, counts: np.ndarray, limits: np.ndarray) -> Sequence[int]:
        """The partitions whose count has reached its limit."""
        if self.count == 1:  # NumPy would take ten times as long.
            return (0,) if counts.item(0) >= limits.item(0) else ()
        return (counts >= limits).nonzero()[0].tolist()

    def chosen(self, partitions: Sequence[int]) -> np.ndarray:
        """A checked list of partitions."""
        chosen = np.array(partitions, np.int64)
        if not len(chosen) or len(np.intersect1d(chosen, np.arange(self.count))) != chosen.size:
            raise ValueError(
                f"active needs different partitions below {self.count}, got {partitions}"
            )
        return chosen

    @staticmethod
    def deal(active: np.ndarray, rows: int) -> np.ndarray:
        """Each new row's partition, when the `active` ones take turns."""
        if rows % len(active):
            raise ValueError(
                f"got {rows} rows, but the {len(active)} active runs need equal shares"
            )
        return active if rows == len(active) else np.tile(active, rows // len(active))
