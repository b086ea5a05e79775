"""The blocks' sums, and the draws that go through them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.devices import upload
from rb_torchrl.replay.stores.base import SMALLEST_PRIORITY
from rb_torchrl.replay.stores.device.columns import DeviceColumns, Owners

# Some partitions: all of them as a slice, or else their numbers on the device.
Runs = Tensor | slice
# (the runs, the rows drawn from each, each one's keys) -> each row's summed similarity to those
Overlap = Callable[[Runs, Tensor, Tensor], Tensor]


def matches(runs: Runs, drawn: Tensor, keys: Tensor) -> Tensor:
    """The plain `Overlap`: how many of its run's drawn rows have each row's key."""
    drawn_keys = keys.gather(1, drawn).sort().values
    return torch.searchsorted(drawn_keys, keys, right=True) - torch.searchsorted(drawn_keys, keys)


def _pick(running: Tensor, log_uniforms: Tensor) -> Tensor:
    """The first place whose running sum reaches a share of the total. It always has weight.

    That needs a sum to stay exactly the same across a weight of 0. It does on a GPU if there are
    several rows of sums: torch then adds each up in one fixed tree, and not in a varying order.
    """
    return torch.searchsorted(running, log_uniforms + running[..., -1:])


class DeviceStore(DeviceColumns):
    """Under "auto" only the blocks that change are added up again.

    A numeric tau fades rows all over the store at each draw, so there a draw adds up every block.
    """

    numbers_a_draw = 2

    @torch.inference_mode(False)
    def __init__(
        self, capacity: int, rule: np.ndarray, max_within_buffer: bool, device: torch.device
    ) -> None:
        super().__init__(capacity, rule, max_within_buffer, device)
        self.running = self.table.new_full((self.blocks + 1, len(rule), self.width), -torch.inf)
        self.device_barred = torch.zeros(self.size, dtype=torch.bool, device=device)
        self.has_barred = np.zeros(1, bool)
        # What all of a partition's decays have in common. It would round the priorities away.
        self.common_decay = self.table.new_zeros(len(rule))
        self._one = self.table.new_ones(())
        self._last_runs: tuple[bytes, Tensor] = (b"", self._entries[:0])

    # Sums

    def _has_floor(self) -> bool:
        """Work that the settings do not need is left out, unless a graph must follow later ones."""
        return self.captured or bool(self.rule["min_weight"].any())

    def _log_weights(self, log_priorities: Tensor, decays: Tensor, owners: Any) -> Tensor:
        """By the rule, but for the partition's common decay."""
        floor = self.log_floor[owners]
        if self.grouped:
            common = self.common_decay[owners]
            decays, floor = decays - common, floor + common
        logs = log_priorities - decays
        if self._has_floor():
            logs = logs.maximum(floor).masked_fill_(decays == torch.inf, -torch.inf)
        return logs

    def _in_blocks(self, columns: Tensor) -> Tensor:
        """A view of columns as [..., blocks, partitions, width]."""
        return columns.unflatten(-1, (-1, self.width, self.partitions.count)).mT

    def _sum(self, logs: Tensor, decays: Tensor, blocks: Any, owners: Any) -> None:
        """Recompute some blocks' running sums, from their rows' log priorities and decays."""
        if self.captured or self.has_barred[0]:
            decays = decays.masked_fill(
                self._in_blocks(self.device_barred)[blocks, owners], torch.inf
            )
        self.running[blocks, owners] = self._log_weights(logs, decays, (owners, None)).logcumsumexp(
            -1
        )

    def add_up(self, blocks: Tensor | None = None, owners: Owners = 0) -> None:
        if self.grouped:
            return
        if blocks is None or len(blocks) > self.blocks * self.partitions.count:
            chosen: Any = slice(None), slice(None)
        else:
            chosen = blocks.expand(2) if len(blocks) == 1 else blocks, owners  # As `_pick` needs.
        logs, decays = self._in_blocks(self.table[1:3])[:, *chosen]  # Under "auto", tau is 0.
        self._sum(logs, decays, *chosen)

    def _add_up_faded(self) -> None:
        logs, offsets, counts = self._in_blocks(self.table[1:4])
        decays = offsets.addcmul(counts, self.tau[:, None])
        least = decays[:-1].amin((0, 2)).minimum(-self.log_floor)
        torch.nan_to_num(least, posinf=0.0, out=self.common_decay)
        self._sum(logs, decays, slice(None), slice(None))

    @whole
    def bar(self, rows: np.ndarray, barred: np.ndarray) -> None:
        self.barred[0, rows], self.has_barred[0] = barred, True
        if len(rows):
            index = upload(rows, self.device)
            self.device_barred[index] = upload(barred, self.device)
            self.add_up(*self.locate(index))

    # Draws

    def _runs(self, partitions: np.ndarray) -> Runs:
        if self.partitions.count == 1:
            return slice(1)
        if partitions.tobytes() != self._last_runs[0]:
            self._last_runs = partitions.tobytes(), upload(partitions, self.device).clone()
        return self._last_runs[1]

    def draw(
        self,
        partitions: np.ndarray,
        uniforms: Tensor,
        count: bool,
        dtype: torch.dtype,
        overlap: Overlap = matches,
    ) -> tuple[Tensor, Tensor]:
        self.begin()
        numbers = upload(uniforms, self.device).clamp_min(SMALLEST_PRIORITY).log_()
        numbers, runs = numbers.view(len(partitions), -1, 2), self._runs(partitions)
        owners = runs[:, None] if isinstance(runs, Tensor) else 0
        if self.grouped:
            self._add_up_faded()
        # As `_pick` needs, a lone partition's totals are added up as two rows.
        totals = self.running[:-1, :, -1].T.expand(max(self.partitions.count, 2), -1)
        blocks = _pick(totals.logcumsumexp(1)[runs], numbers[..., 0])
        places = _pick(self.running[blocks, owners], numbers[..., 1:])[..., 0]
        rows = places.add_(blocks, alpha=self.width)
        slots = self.partitions.slots(owners, rows)
        weights = self._importance(slots, owners, dtype)
        if count:
            self._count(partitions, rows, slots, overlap)
        return slots.view(-1), weights.view(-1)

    def _importance(self, slots: Tensor, owners: Owners, dtype: torch.dtype) -> Tensor:
        """(N * Q) ** -beta over its largest value among its run's draws. Never 0."""
        logs = self.log_priority[slots]
        if self.rule["full_importance"][0]:
            decays = self.offset[slots].addcmul_(self.count[slots], self.tau[owners])
            logs = self._log_weights(logs, decays, owners)
        elif self._has_floor():
            logs = logs.maximum(self.log_floor[owners])
        exponents = (logs.amin(1, keepdim=True) - logs).mul_(self.beta[owners])
        weights = torch.exp(exponents, out=torch.empty_like(exponents, dtype=dtype))
        return weights.clamp_min_(torch.finfo(dtype).tiny)

    def count_draws(self, slots: Tensor, overlap: Overlap = matches) -> None:
        if self.partitions.count == 1:
            return self._count(np.zeros(1, np.int64), slots[None], slots, overlap)
        # Sequences around a population's draws. Their shares differ, so the host must see them.
        for partition, own in self.partitions.split(slots.numpy(force=True)):
            share = slots[upload(own, self.device)][None]
            self._count(np.array([partition]), self.partitions.rows(share), share, overlap)

    def _count(self, partitions: np.ndarray, rows: Tensor, slots: Tensor, overlap: Overlap) -> None:
        """Count draws, given both as slots and as [partitions, share] rows."""
        self.tally["draws"][partitions] += rows.shape[1]
        if not self.grouped:
            self.count.index_add_(0, slots.reshape(-1), self._one.expand(slots.numel()))
            return
        runs = self._runs(partitions)
        filled = self.capacity if self.captured else self.filled.max()
        keys = self.by_partition(self.key)[runs, :filled].contiguous()
        self.by_partition(self.count)[runs, :filled] += overlap(runs, rows, keys)
