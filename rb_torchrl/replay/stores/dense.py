"""The dense store: plain torch on any device, O(N) for each batch.

Drawing and updating never read a value back from the device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.stores.base import (
    ALL,
    ALMOST_ONE,
    LARGEST_TAU,
    Snapshot,
    WeightStore,
    bad_update,
    log_weights,
)

EMPTY = -1.0
# (drawn rows, the partition's slots, their keys) -> each row's summed similarity
Overlap = Callable[[Tensor, slice, Tensor], Tensor]


def matches(drawn: Tensor, keys: Tensor) -> Tensor:
    """How many of `drawn` equal each of `keys`."""
    drawn = drawn.sort().values
    return torch.searchsorted(drawn, keys, right=True) - torch.searchsorted(drawn, keys)


def importance_weights(logs: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    """(N * Q) ** -beta over its largest value in the batch, from log Q. Never 0."""
    return ((logs.min() - logs) * beta).exp_().to(dtype).clamp_min_(torch.finfo(dtype).tiny)


class DenseStore(WeightStore):
    """A row's decay is `offset + tau * count`: a running sum of tau would drift."""

    def __init__(
        self, capacity: int, rule: np.ndarray, max_within_buffer: bool, device: torch.device
    ) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        self.bind()
        self.grouped = not rule["auto"][0]
        # One more slot takes the updates that are skipped, so that no shape depends on the data.
        self.spare = len(self.serial)
        self.priority = torch.full((self.spare + 1,), EMPTY, dtype=torch.float64, device=device)
        self.device = self.priority.device
        self.count, self.offset = torch.zeros_like(self.priority), torch.zeros_like(self.priority)
        self.key = torch.zeros_like(self.priority, dtype=torch.int64)
        self.device_serial = torch.zeros_like(self.key)
        self.device_barred = torch.zeros_like(self.key, dtype=torch.bool)
        self.has_barred = np.zeros(1, bool)
        self.last_entry = torch.zeros_like(self.key)
        self.largest = self.priority.new_ones(len(rule))
        self.refused = torch.zeros((), dtype=torch.bool, device=device)
        self.refused_on_host = torch.zeros((), dtype=torch.bool, pin_memory=device.type == "cuda")

    def _tau(self, partition: int) -> float:
        return min(float(self.rule["tau"][partition]), LARGEST_TAU)

    def _to_device(self, values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=self.device.type != "cpu")

    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        span = self.span(partition)
        if name == "decay":
            return self.offset[span][rows].add(self.count[span][rows], alpha=self._tau(partition))
        values = self.device_serial if name == "serial" else getattr(self, name)
        return values[span][rows].clone(memory_format=torch.contiguous_format)

    def serials_at(self, slots: Tensor) -> Tensor:
        return self.device_serial[slots]

    def max_priority(self, partition: int) -> Tensor:
        if not self.max_within_buffer:
            return self.largest[partition].clone()
        largest = self.priority[self.partitions.span(partition, self.capacity)].max()
        return largest.where(largest != EMPTY, 1.0)

    @whole
    def write(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        for partition, own in self.partitions.split(slots):
            tally, rows = self.tally[partition], self.partitions.rows(slots[own])
            self.serial[slots[own]] = tally["writes"] + 1 + np.arange(len(own))
            tally["filled"], tally["newest"] = max(tally["filled"], rows.max() + 1), rows[-1]
            tally["writes"] += len(own)
            last = own[::-1][np.unique(rows[::-1], return_index=True)[1]]  # Of repeated slots.
            index = self._to_device(slots[last])
            self.priority.index_fill_(0, index, EMPTY)
            self.priority[index] = self.max_priority(partition)
            self.count.index_fill_(0, index, 0.0)
            self.offset.index_fill_(0, index, 0.0)
            self.device_serial[index] = self._to_device(self.serial[slots[last]])
            if keys is not None:
                self.key[index] = self._to_device(keys[last])

    def draw(
        self,
        partitions: np.ndarray,
        uniforms: Tensor,
        count: bool,
        dtype: torch.dtype,
        overlap: Overlap | None = None,
    ) -> tuple[Tensor, Tensor]:
        self._raise_if_refused()
        shares = self._to_device(uniforms).clamp_max(ALMOST_ONE).view(len(partitions), -1)
        drawn, weights = [], []
        for partition, numbers in zip(partitions.tolist(), shares, strict=True):
            rule, span = self.rule[partition], self.span(partition)
            logs = log_weights(self.priority[span], self.column("decay", partition), rule)
            if self.has_barred[0]:
                logs.masked_fill_(self.device_barred[span], -torch.inf)
            # Not softmax, which a GPU computes for one long row on a single multiprocessor.
            cumulative = (logs - logs.max()).exp_().cumsum_(0)
            rows = torch.searchsorted(cumulative, numbers * cumulative[-1], right=True)
            slots = self.partitions.slots(partition, rows)
            if rule["full_importance"]:
                logs = logs[rows]
            else:
                logs = log_weights(self.priority[slots], torch.zeros_like(numbers), rule)
            drawn.append(slots)
            weights.append(importance_weights(logs, rule["beta"], dtype))
            if count:
                self._count(partition, rows, overlap)
        return torch.cat(drawn), torch.cat(weights)

    def count_draws(self, slots: Tensor, overlap: Overlap | None = None) -> None:
        for partition in self.partitions:
            own = (
                slots
                if self.partitions.count == 1
                else slots[self.partitions.of(slots) == partition]
            )
            self._count(partition, self.partitions.rows(own), overlap)

    def bar(self, rows: np.ndarray, barred: np.ndarray) -> None:
        self.barred[0, rows], self.has_barred[0] = barred, True
        self.device_barred[self._to_device(rows)] = self._to_device(barred)

    def _count(self, partition: int, rows: Tensor, overlap: Overlap | None) -> None:
        span = self.span(partition)
        self.tally["draws"][partition] += len(rows)
        if not self.grouped:
            self.count[span].index_add_(0, rows, self.count.new_ones(len(rows)))
            return
        keys = self.key[span].contiguous()
        self.count[span].add_(overlap(rows, span, keys) if overlap else matches(keys[rows], keys))

    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        index, taus = self._to_device(slots), np.minimum(self.rule["tau"], LARGEST_TAU)
        by_draws = self.count[index] * self._to_device(taus[self.partitions.of(slots)])
        self.offset[index] = self._to_device(decays) - by_draws

    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        self.key[self._to_device(self.partitions.slots(partition, rows))] = self._to_device(keys)

    @whole
    def update(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        self._raise_if_refused()
        slots, priorities = self._to_device(slots).reshape(-1), self._to_device(priorities)
        priorities = priorities.double().reshape(-1)
        index = slots.clamp(-1, self.spare)  # Both ends are the spare slot, which is empty.
        wanted = slots != -1
        if serials is not None:
            outside = (index == -1) | (index == self.spare)
            wanted &= outside | (self.device_serial[index] == self._to_device(serials))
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
        self.largest.scatter_reduce_(0, self.partitions.of(index), priorities, "amax")

    def _raise_if_refused(self) -> None:
        if self.refused_on_host:
            self.refused_on_host.copy_(self.refused.zero_())  # Waits for the copies in flight.
            raise ValueError(
                "an earlier update_priority was dropped whole: it had a priority that was NaN, "
                "infinite or negative, or an index outside the filled storage"
            )

    def assign(self, name: str, values: np.ndarray) -> None:
        before = [self._tau(partition) for partition in self.partitions]
        self.rule[name] = values
        for partition, old in enumerate(before):
            if old != self._tau(partition):
                span = self.span(partition)
                self.offset[span].add_(self.count[span], alpha=old - self._tau(partition))

    def snapshot(self, partition: int) -> Snapshot:
        return super().snapshot(partition) | {
            "dense_offset": self.column("offset", partition).cpu()
        }

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self.priority[self.span(partition)] = EMPTY
        self.device_serial[self.span(partition)] = 0
        self.restore_serials(partition, snapshot["serial"].numpy(force=True))
        span = self.span(partition)
        for name in ("priority", "key", "count"):
            getattr(self, name)[span] = snapshot[name].to(self.device)
        self.device_serial[span] = snapshot["serial"].to(self.device)
        offset = snapshot["decay"] - self._tau(partition) * snapshot["count"]
        self.offset[span] = snapshot.get("dense_offset", offset).to(self.device)
        self.largest[partition] = snapshot["max_priority"].to(self.device)
