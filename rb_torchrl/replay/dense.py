"""The dense store: plain torch on any device, O(N) for each batch.

Drawing and updating never read a value back from the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.store import (
    ALMOST_ONE,
    COLUMNS,
    LARGEST_TAU,
    Snapshot,
    WeightStore,
    bad_update,
    importance_weights,
    log_weights,
)

EMPTY = -1.0
# (drawn rows, the partition's slots, their keys) -> each row's summed similarity
Overlap = Callable[[Tensor, slice, Tensor], Tensor]


def matches(drawn: Tensor, keys: Tensor) -> Tensor:
    """How many of `drawn` equal each of `keys`."""
    drawn = drawn.sort().values
    return torch.searchsorted(drawn, keys, right=True) - torch.searchsorted(drawn, keys)


class DenseStore(WeightStore):
    """A row's decay is `offset + tau * count`: a running sum of tau would drift."""

    def __init__(
        self, capacity: int, rule: np.ndarray, max_within_buffer: bool, device: torch.device
    ) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        # One more slot takes the updates that are skipped, so that no shape depends on the data.
        self.spare = capacity * self.partitions
        self.priority = torch.full((self.spare + 1,), EMPTY, dtype=torch.float64, device=device)
        self.device = self.priority.device
        self.count, self.offset = torch.zeros_like(self.priority), torch.zeros_like(self.priority)
        self.key = torch.zeros_like(self.priority, dtype=torch.int64)
        self.written = torch.zeros_like(self.priority, dtype=torch.int32)
        self.last_entry = torch.zeros_like(self.key)
        self.largest = self.priority.new_ones(self.partitions)
        self.refused = torch.zeros((), dtype=torch.bool, device=device)
        self.refused_on_host = torch.zeros((), dtype=torch.bool, pin_memory=device.type == "cuda")

    def _span(self, partition: int) -> slice:
        return slice(partition, int(self.filled[partition]) * self.partitions, self.partitions)

    def _tau(self, partition: int) -> float:
        return min(float(self.rule["tau"][partition]), LARGEST_TAU)

    def _to_device(self, values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=self.device.type != "cpu")

    def column(self, name: str, partition: int) -> Tensor:
        span = self._span(partition)
        if name == "decay":
            return self.offset[span].add(self.count[span], alpha=self._tau(partition))
        return getattr(self, name)[span].clone(memory_format=torch.contiguous_format)

    def write_stamps(self, slots: Tensor) -> Tensor:
        return self.written[slots]

    def max_priority(self, partition: int) -> Tensor:
        if not self.max_within_buffer:
            return self.largest[partition].clone()
        largest = self.priority[partition :: self.partitions].max()
        return largest.where(largest != EMPTY, 1.0)

    def write(self, slots: np.ndarray, keys: np.ndarray, fades: np.ndarray) -> None:
        for partition in np.unique(slots % self.partitions).tolist():
            own = slots % self.partitions == partition
            self._write(partition, slots[own], keys[own], fades[own])

    def _write(
        self, partition: int, slots: np.ndarray, keys: np.ndarray, fades: np.ndarray
    ) -> None:
        self.filled[partition] = max(self.filled[partition], slots.max() // self.partitions + 1)
        serials = (self.writes[partition] + 1 + np.arange(len(slots))).astype(np.int32)
        self.writes[partition] += len(slots)
        last = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
        index, span = self._to_device(slots[last]), self._span(partition)
        later_fades = np.zeros(len(slots))
        for key in np.unique(keys[fades > 0]):
            own = keys == key
            self.offset[span].add_(self.key[span] == int(key), alpha=fades[own].sum())
            later_fades[own] = fades[own].sum() - fades[own].cumsum()
        self.priority.index_fill_(0, index, EMPTY)
        self.priority[index] = self.max_priority(partition)
        self.count.index_fill_(0, index, 0.0)
        self.offset[index] = self._to_device(later_fades[last])
        self.key[index] = self._to_device(keys[last])
        self.written[index] = self._to_device(serials[last])

    def draw(
        self,
        partitions: np.ndarray,
        uniforms: Tensor,
        fade: bool,
        dtype: torch.dtype,
        overlap: Overlap | None = None,
    ) -> tuple[Tensor, Tensor]:
        self._raise_if_refused()
        shares = self._to_device(uniforms).clamp_max(ALMOST_ONE).view(len(partitions), -1)
        drawn, weights = [], []
        for partition, numbers in zip(partitions.tolist(), shares, strict=True):
            rule, span = self.rule[partition], self._span(partition)
            logs = log_weights(self.priority[span], self.column("decay", partition), rule)
            # Not softmax, which a GPU computes for one long row on a single multiprocessor.
            cumulative = (logs - logs.max()).exp_().cumsum_(0)
            rows = torch.searchsorted(cumulative, numbers * cumulative[-1], right=True)
            slots = rows if self.partitions == 1 else rows * self.partitions + partition
            if rule["full_importance"]:
                logs = logs[rows]
            else:
                logs = log_weights(self.priority[slots], torch.zeros_like(numbers), rule)
            drawn.append(slots)
            weights.append(importance_weights(logs, rule["beta"], dtype))
            if fade:
                keys = self.key[span].contiguous()
                similar = overlap(rows, span, keys) if overlap else matches(keys[rows], keys)
                self.count[span].add_(similar)
        return torch.cat(drawn), torch.cat(weights)

    def fade_all(self, partition: int, decay: float) -> None:
        self.offset[self._span(partition)].add_(decay)

    def fade_older(self, slot: int, decay: float, overlap: Overlap) -> None:
        """Add `decay` times their similarity to a row to the rows written before it."""
        row, partition = divmod(slot, self.partitions)
        span, ages = self._span(partition), self.ages(partition)
        similar = overlap(self.key.new_tensor([row]), span, self.key[span].contiguous())
        self.offset[span].add_(similar * (ages > ages[row]), alpha=decay)

    def update(self, slots: Tensor, priorities: Tensor, stamps: Tensor | None) -> None:
        self._raise_if_refused()
        slots, priorities = self._to_device(slots), self._to_device(priorities).double()
        index = slots.clamp(-1, self.spare)  # Both ends are the spare slot, which is empty.
        wanted = slots != -1
        if stamps is not None:
            outside = (index == -1) | (index == self.spare)
            wanted &= outside | (self.written[index] == self._to_device(stamps))
        valid = (self.priority[index] != EMPTY) & (priorities >= 0) & (priorities < torch.inf)
        bad = wanted & ~valid
        refused = bad.any()
        if self.device.type != "cpu":
            self.refused_on_host.copy_(self.refused.logical_or_(refused), non_blocking=True)
        elif refused:
            raise bad_update(slots.numpy(), priorities.numpy(), int(bad.nonzero()[0]))
        wanted &= ~refused
        index, priorities = index.where(wanted, self.spare), priorities.where(wanted, EMPTY)
        # Of repeated slots the last wins, which a parallel write would leave to chance.
        entries = torch.arange(len(index), device=self.device)
        self.last_entry.scatter_reduce_(0, index, entries, "amax", include_self=False)
        self.priority[index] = priorities[self.last_entry[index]]
        self.largest.scatter_reduce_(0, index % self.partitions, priorities, "amax")

    def _raise_if_refused(self) -> None:
        if self.refused_on_host:
            self.refused_on_host.copy_(self.refused.zero_())  # Waits for the copies in flight.
            raise ValueError(
                "an earlier update_priority was dropped whole: it had a priority that was NaN, "
                "infinite or negative, or an index outside the filled storage"
            )

    def assign(self, name: str, values: np.ndarray) -> None:
        before = [self._tau(partition) for partition in range(self.partitions)]
        self.rule[name] = values
        for partition, old in enumerate(before):
            if old != self._tau(partition):
                span = self._span(partition)
                self.offset[span].add_(self.count[span], alpha=old - self._tau(partition))

    def snapshot(self, partition: int) -> Snapshot:
        columns = {name: self.column(name, partition) for name in COLUMNS}
        columns["dense_offset"] = self.column("offset", partition)
        columns["max_priority"] = self.max_priority(partition)
        return {name: column.cpu() for name, column in columns.items()}

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self.priority[self._span(partition)] = EMPTY
        self.written[self._span(partition)] = 0
        self.filled[partition] = len(snapshot["key"])
        span = self._span(partition)
        for name in ("priority", "key", "count", "written"):
            getattr(self, name)[span] = snapshot[name].to(self.device)
        offset = snapshot["decay"] - self._tau(partition) * snapshot["count"]
        self.offset[span] = snapshot.get("dense_offset", offset).to(self.device)
        self.largest[partition] = snapshot["max_priority"].to(self.device)
