"""What the two Numba stores share: how their kernels are called, and how priorities are checked."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.concurrency.interrupts import uninterrupted
from rb_torchrl.replay.native.spans import F4, F8, I8, span
from rb_torchrl.replay.stores.base import WeightStore, bad_update
from rb_torchrl.replay.stores.maxima import EMPTY, Maxima


@inlined
def count_write(tally: np.record, row: int) -> int:
    """Note a write in its partition's tally, and return its serial."""
    tally.filled, tally.newest = max(tally.filled, row + 1), row
    tally.writes += 1
    return tally.writes


@inlined
def priority_at(address: int, single: bool, i: int) -> float:
    return np.float64(span(address, 0, F4)[i]) if single else span(address, 0, F8)[i]


@inlined
def is_bad(slot: int, row: int, priority: float, tally: np.record) -> bool:
    return slot != -1 and not (0 <= row < tally.filled and 0 <= priority < np.inf)


@kernel
def _look_up(values: np.ndarray, slots_at: int, found: np.ndarray) -> None:
    slots = span(slots_at, len(found), I8)
    for i in range(len(found)):
        found[i] = values[min(max(slots[i], 0), len(values) - 1)]


class CompiledStore(WeightStore):
    """Each call is one kernel, which no signal can interrupt.

    Kernels take `places`, the addresses of the store's arrays, and those of CPU tensors: passing
    the arrays themselves would cost more than a small batch's work.
    """

    derived = (*WeightStore.derived, "places", "largest", "has_barred", "records")
    places: np.ndarray
    largest: np.ndarray  # A view of each partition's priority for a new row.
    has_barred: np.ndarray  # A view of the flag without which kernels skip `barred`.
    records: np.ndarray  # By partition and row, with a "priority" field.
    draw_kernel: Any
    update_kernel: Any

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        self.maxima = Maxima(len(rule), capacity) if max_within_buffer else None

    @abstractmethod
    def write_rows(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        """`write`, once `largest` is right."""

    def max_priority(self, partition: int) -> float:
        return self.largest[partition]  # As NumPy's float64, which torch does not round to float32.

    def write(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        if self.maxima is None:
            return self.write_rows(slots, keys)
        with uninterrupted():
            self.largest[:] = self.maxima.assign(slots, np.full(len(slots), EMPTY))
            self.maxima.assign(slots, self.largest[self.partitions.of(slots)])
            self.write_rows(slots, keys)

    def draw(
        self, partitions: np.ndarray, uniforms: Tensor, count: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        uniforms = uniforms if uniforms.is_cpu else uniforms.cpu()
        size = uniforms.numel()
        slots, weights = np.empty(size, I8), np.empty(size, F4 if dtype is torch.float32 else F8)
        self.draw_kernel(self.places, partitions, uniforms.data_ptr(), count, slots, weights)
        return torch.from_numpy(slots), torch.from_numpy(weights)

    def update(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        if not (slots.is_cpu and priorities.is_cpu):
            slots, priorities = slots.cpu(), priorities.cpu()
        slots = slots.contiguous()
        if serials is not None:
            slots = self._without_late(slots, serials if serials.is_cpu else serials.cpu())
        if self.maxima is None:
            return self.set_priorities(slots, priorities.contiguous())
        with uninterrupted():
            self.set_priorities(slots, priorities.contiguous())
            values = priorities.numpy().astype(np.float64).ravel()
            self.largest[:] = self.maxima.assign(slots.numpy().flatten(), values)

    def serials_at(self, slots: Tensor) -> Tensor:
        _look_up(self.serial, slots.data_ptr(), found := np.empty(slots.numel(), I8))
        return torch.from_numpy(found)

    def _without_late(self, slots: Tensor, serials: Tensor) -> Tensor:
        _look_up(self.serial, slots.data_ptr(), now := np.empty(slots.numel(), I8))
        if now.tobytes() == (then := serials.numpy()).tobytes():
            return slots
        index = slots.numpy()
        late = (now != then) & (index >= 0) & (index < len(self.serial))
        return torch.from_numpy(np.where(late, -1, index))

    def set_priorities(self, slots: Tensor, priorities: Tensor) -> None:
        single = priorities.dtype is torch.float32
        position = self.update_kernel(
            self.places, slots.numel(), slots.data_ptr(), priorities.data_ptr(), single
        )
        if position >= 0:
            raise bad_update(slots.numpy(), priorities.numpy(), position)

    def bar(self, rows: np.ndarray, barred: np.ndarray) -> None:
        self.barred[0, rows], self.has_barred[:] = barred, True
        self.refresh(rows, self.records["priority"][0][rows])

    def refresh(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Recompute the weights of slots, by giving them the priorities that they have."""
        largest = self.largest.copy()
        slots, priorities = np.ascontiguousarray(slots, I8), np.ascontiguousarray(priorities, F8)
        at = self.update_kernel(
            self.places, len(slots), slots.ctypes.data, priorities.ctypes.data, False
        )
        assert at < 0
        self.largest[:] = largest

    def restore_largest(self, partition: int, saved: dict[str, np.ndarray]) -> None:
        self.largest[partition] = saved["max_priority"]
        if self.maxima:
            self.maxima.heap[partition] = EMPTY
            self.largest[:] = self.maxima.assign(self.slots(partition), saved["priority"])
