"""The flat store for a similarity that is not a grouping, so that a draw may fade any row.

Comparing each batch with every row is O(N). But rows that have faded far cannot sway a draw: even
with the largest priority, they are at `min_weight`, or together weigh less than the total's last
bit. Such rows *sleep*. The draws that they miss are kept, and are counted against them at once when
they are read or could matter again. By then most of those draws are repeats, which cost nothing.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.jit import kernel
from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.native.spans import F8, I8, span, span_of
from rb_torchrl.replay.stores.base import ALL, LARGEST_TAU, RANGE, SMALLEST_PRIORITY, Snapshot
from rb_torchrl.replay.stores.flat import HEAD, HEADS, ROW, ROWS, SUMS, FlatStore, add_up, weight_of

LAST_BIT = 2.0**-53
# A row needs this much decay to spare before it sleeps, so that a dip in the total wakes nobody.
MARGIN = 5.0
# The most batches, and the most numbers, that are kept for sleeping rows.
MOST_BATCHES, MOST_NUMBERS = 256, 2**22


class Draws(NamedTuple):
    """Different rows that were drawn. They are copies, since their slots may be written again."""

    serials: np.ndarray
    keys: np.ndarray
    vectors: np.ndarray
    repeats: np.ndarray


class Similarity(Protocol):
    def vectors(self, slots: np.ndarray) -> np.ndarray:
        """What the rows are compared by, besides their keys: [rows, numbers]."""

    def summed(self, draws: Draws, slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Each row's similarity to all of the draws."""


@kernel
def _fade(own: np.ndarray, tau: float, faded: np.ndarray, similarities: np.ndarray) -> None:
    head, rows, sums = span_of(own, HEADS, HEAD)[0], span_of(own, ROWS, ROW), span_of(own, SUMS, F8)
    for i in range(len(faded)):
        if similarities[i]:
            row = rows[faded[i]]
            row.count += similarities[i]
            row.decay += tau * similarities[i]
            if sums[faded[i]]:  # Or the row is barred, or its weight has underflowed and stays 0.
                sums[faded[i]] = weight_of(row, head)
    add_up(own, span(faded.ctypes.data, 0, I8), len(faded))


class OverlappingStore(FlatStore):
    grouped = True
    derived = (*FlatStore.derived, "missed")

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        self.awake, self.may_sleep = np.ones((len(rule), capacity), bool), True
        # The least decay of a partition's sleeping rows: infinite if there are none.
        self.least_decay = np.full(len(rule), math.inf)

    def bind(self) -> None:
        super().bind()
        self.missed: list[list[tuple[Draws, Similarity]]] = [[] for _ in self.partitions]

    def draw(
        self,
        partitions: np.ndarray,
        uniforms: Tensor,
        count: bool,
        dtype: torch.dtype,
        similarity: Similarity | None = None,
    ) -> tuple[Tensor, Tensor]:
        for partition in partitions.tolist():
            if self.least_decay[partition] < self._harmless_decay(partition):
                self._wake(partition)
        slots, weights = super().draw(partitions, uniforms, False, dtype)
        if count:
            self.count_draws(slots, similarity)
        return slots, weights

    @whole
    def count_draws(self, slots: Tensor, similarity: Similarity | None = None) -> None:
        assert similarity
        for partition, own in self.partitions.split(slots.numpy()):
            drawn, repeats = np.unique(slots.numpy()[own], return_counts=True)
            draws = Draws(
                self.serial[drawn], self.key[drawn], similarity.vectors(drawn), 1.0 * repeats
            )
            if self.may_sleep and self.least_decay[partition] == math.inf:
                self._let_sleep(partition)
            self._count(partition, self.awake[partition], draws, similarity)
            self.tally["draws"][partition] += len(own)
            if self.least_decay[partition] < math.inf:
                (missed := self.missed[partition]).append((draws, similarity))
                if len(missed) >= min(MOST_BATCHES, MOST_NUMBERS / (draws.vectors.size + len(own))):
                    self._wake(partition)

    def _count(
        self, partition: int, chosen: np.ndarray, draws: Draws, similarity: Similarity
    ) -> None:
        rows = chosen[: self.filled[partition]].nonzero()[0]
        slots, tau = self.partitions.slots(partition, rows), self.rule["tau"][partition]
        sums = similarity.summed(draws, slots, self.key[slots])
        _fade(self.places[partition], min(tau, LARGEST_TAU), rows, sums)

    # Sleeping

    def _harmless_decay(self, partition: int) -> float:
        """The decay past which a row cannot sway a draw, whatever its priority."""
        head, rule = self.head[partition], self.rule[partition]
        total = min(self.sums[partition, head["starts"][head["depth"]]], RANGE)
        share = total * LAST_BIT / self.capacity
        unnoticed = max(math.log(share) + head["scale"] if share else -math.inf, head["log_floor"])
        largest = head["largest"] + max(rule["eps"], SMALLEST_PRIORITY)
        return rule["alpha"] * math.log(largest) - unnoticed

    def _let_sleep(self, partition: int) -> None:
        decays = self.rows["decay"][partition, : self.filled[partition]]
        tired = decays > self._harmless_decay(partition) + MARGIN
        if 2 * np.count_nonzero(tired) > len(tired):  # Fewer would save little.
            self.awake[partition, : len(tired)] = ~tired
            self.least_decay[partition] = decays[tired].min()

    @whole
    def _wake(self, partition: int) -> None:
        """Count the draws that a partition's sleeping rows have missed."""
        if missed := self.missed[partition]:
            every = Draws._make(
                map(np.concatenate, zip(*(draws for draws, _ in missed), strict=True))
            )
            serials, first, which = np.unique(every.serials, return_index=True, return_inverse=True)
            repeats = np.bincount(which, every.repeats)
            draws = Draws(serials, every.keys[first], every.vectors[first], repeats)
            self._count(partition, ~self.awake[partition], draws, missed[-1][1])
        self._forget_sleep(partition)

    def _wake_all(self) -> None:
        for partition in self.partitions:
            self._wake(partition)

    def _forget_sleep(self, partition: int) -> None:
        self.awake[partition], self.least_decay[partition] = True, math.inf
        self.missed[partition].clear()

    # Whatever reads counts or decays, or changes how draws count, wakes the rows first.

    def write_rows(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        super().write_rows(slots, keys)
        self.awake[self.partitions.of(slots), self.partitions.rows(slots)] = True

    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        if name in ("count", "decay"):
            self._wake(partition)
        return super().column(name, partition, rows)

    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        self._wake_all()
        super().set_decay(slots, decays)

    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        self._wake(partition)
        super().set_keys(partition, rows, keys)

    def assign(self, name: str, values: np.ndarray) -> None:
        if name == "tau":
            self._wake_all()
        super().assign(name, values)

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self._forget_sleep(partition)
        super().restore(partition, snapshot)

    def share_memory_(self) -> None:
        self._wake_all()
        self.may_sleep = False  # One process could not count the draws that another has kept.
        super().share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        if any(self.missed):
            self._wake_all()
        return super().__getstate__()
