"""The rows' numbers on a device: how they are written, checked and saved without a wait."""

import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.devices import CPU, capturing, upload
from rb_torchrl.replay.stores.base import ALL, LARGEST_TAU, SMALLEST_PRIORITY, Snapshot, WeightStore

# A row's decay is `offset + tau * count`, since a running sum of tau would drift. `log_priority` is
# alpha * log(priority + eps), and `ceiling` is the largest priority that a slot accepts.
COLUMNS = ("priority", "log_priority", "offset", "count", "ceiling")
EMPTY_ROW = (0.0, 0.0, np.inf, 0.0, np.nan)
NEW_ROW = (0.0, 0.0, 0.0, 0.0, np.finfo(np.float64).max)
SETTINGS = ("alpha", "beta", "eps", "tau", "log_floor")
# The positions of this many entries of an update are kept ready.
USUAL_ENTRIES = 2**14
REFUSED = (
    "an earlier update_priority was dropped whole: it had a priority that was NaN, infinite or "
    "negative, or an index outside the filled storage"
)
# Each row's partition. With one partition it is plain 0, which costs no work on the device.
Owners = Tensor | int


class DeviceColumns(WeightStore):
    """Each partition has `blocks` blocks of `width` rows, and then a spare one that is never drawn.

    No shape may depend on data, so an update's bad slots go to the last slot but one, which accepts
    nothing, and the entries that it skips go to the last.
    """

    derived = (*WeightStore.derived, *COLUMNS, *SETTINGS, "captured", "_all_accepted_on_host")
    priority: Tensor
    log_priority: Tensor
    offset: Tensor
    count: Tensor
    ceiling: Tensor
    alpha: Tensor
    beta: Tensor
    eps: Tensor
    tau: Tensor
    log_floor: Tensor

    @torch.inference_mode(False)  # Or its tensors could be changed in that mode alone.
    def __init__(
        self, capacity: int, rule: np.ndarray, max_within_buffer: bool, device: torch.device
    ) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        self.device, self.grouped = device, not rule["auto"][0]
        # A batch reads a block for each row, but all the totals only once. So blocks are narrow.
        self.width = max(4, 2 ** (capacity.bit_length() // 2 - 2))
        self.blocks = -(-capacity // self.width)
        self.size = (self.blocks + 1) * self.width * len(rule)
        self.empty_row, self.new_row = upload(np.array([EMPTY_ROW, NEW_ROW])[..., None], device)
        self.table = self.empty_row.repeat(1, self.size)
        self.table[:, -1:] = self.new_row
        self.settings = self.table.new_zeros(len(SETTINGS), len(rule))
        # The largest priority that each block has ever been given.
        self.largest = self.table.new_ones(self.blocks + 1, len(rule))
        self.key, self.device_serial, self._last_entry = (
            torch.zeros(self.size, dtype=torch.int64, device=device) for _ in range(3)
        )
        self._entries = torch.arange(USUAL_ENTRIES, device=device)
        self._zero, self._skipped = self.table.new_zeros(()), self.key.new_full((), self.size - 1)
        self._all_accepted = torch.ones((), dtype=torch.bool, device=device)
        self.bind()
        self._upload_settings()

    @torch.inference_mode(False)
    def bind(self) -> None:
        super().bind()
        vars(self).update(zip(COLUMNS, self.table, strict=True))
        vars(self).update(zip(SETTINGS, self.settings, strict=True))
        if "_all_accepted_on_host" not in vars(self):  # Made anew for a copy, to be pinned too.
            pinned = self.device.type == "cuda"
            self._all_accepted_on_host = torch.ones(
                (), dtype=torch.bool, device=CPU, pin_memory=pinned
            )

    @abstractmethod
    def add_up(self, blocks: Tensor | None = None, owners: Owners = 0) -> None:
        """Recompute the sums of blocks whose rows have changed. By default, all."""

    def owners(self, slots: Tensor) -> Owners:
        return 0 if self.partitions.count == 1 else self.partitions.of(slots)

    def locate(self, slots: Tensor) -> tuple[Tensor, Owners]:
        """Each slot's block and partition."""
        return slots // (self.width * self.partitions.count), self.owners(slots)

    def by_partition(self, column: Tensor) -> Tensor:
        """A view of a column as [partitions, rows], without the spare blocks."""
        return column.view(-1, self.partitions.count)[: -self.width].T

    def begin(self) -> None:
        """The first step of each draw and update."""
        self.captured |= capturing(self.device)
        if not self._all_accepted_on_host:
            self._all_accepted_on_host.copy_(self._all_accepted.fill_(True))  # This one waits.
            raise ValueError(REFUSED)

    # Changing rows

    def _log_priorities(self, priorities: Tensor, owners: Any) -> Tensor:
        return torch.xlogy(self.alpha[owners], priorities + self.eps[owners])

    def _set_priorities(self, slots: Tensor, owners: Owners, priorities: Tensor) -> None:
        self.priority[slots] = priorities
        self.log_priority[slots] = self._log_priorities(priorities, owners)

    def _new_priorities(self) -> Tensor:
        """What a new row gets, in each partition."""
        if not self.max_within_buffer:
            return self.largest[:-1].amax(0)
        is_empty = self.by_partition(self.ceiling).isnan().all(1)
        return self.by_partition(self.priority).amax(1).masked_fill_(is_empty, 1.0)

    def max_priority(self, partition: int) -> Tensor:
        return self._new_priorities()[partition]

    @whole
    def write(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        if self.captured and not self._all_accepted_on_host:  # No other call may come to raise.
            warnings.warn(REFUSED, stacklevel=2)
        if not len(slots):
            return
        self._count_writes(slots)
        given = np.stack([slots, self.serial[slots], *([] if keys is None else [keys])])
        if len(slots) > 1:  # Of repeated slots the last wins.
            given = given[:, len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]]
        index, serials, *new_keys = upload(given, self.device)
        blocks, owners = self.locate(index)
        if self.max_within_buffer:  # The rows that are replaced have no say.
            self.table[:, index] = self.empty_row
        priorities = self._new_priorities()[owners]
        self.table[:, index] = self.new_row
        self._set_priorities(index, owners, priorities)
        self.device_serial[index] = serials
        if new_keys:
            self.key[index] = new_keys[0]
        self.add_up(blocks, owners)

    def _count_writes(self, slots: np.ndarray) -> None:
        """Give new rows their serials, and bring the tally up to date."""
        owners, rows = self.partitions.of(slots), self.partitions.rows(slots)
        self.serial[slots] = self.writes[owners] + self.partitions.turns(owners) + 1
        self.writes += np.bincount(owners, minlength=self.partitions.count)
        self.tally["newest"][owners] = rows
        np.maximum.at(self.filled, owners, rows + 1)

    @whole
    def update(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        self.begin()
        slots, priorities = (upload(part, self.device).reshape(-1) for part in (slots, priorities))
        index = slots.clamp(-2, self.size - 2).remainder_(self.size)
        if serials is not None:
            late = self.device_serial[index] != upload(serials, self.device)
            index.masked_fill_(late & (index < len(self.serial)), self.size - 1)
        checked = priorities.clamp(self._zero, self.ceiling[index])
        accepted = (checked == priorities).all()
        self._all_accepted_on_host.copy_(self._all_accepted.logical_and_(accepted), True)
        index = index.where(accepted, self._skipped)
        blocks, owners = self.locate(index)
        self.largest.view(-1).scatter_reduce_(
            0, self.partitions.slots(owners, blocks), checked, "amax"
        )
        self._set_priorities(index, owners, checked[self._last_entries(index)])
        self.add_up(blocks, owners)

    def _last_entries(self, index: Tensor) -> Tensor:
        """For each entry, the last with the same slot. A parallel write would pick any."""
        entries = self._entries[: len(index)]
        if len(entries) < len(index):
            entries = torch.arange(len(index), device=self.device)
        self._last_entry.scatter_reduce_(0, index, entries, "amax", include_self=False)
        return self._last_entry[index]

    @whole
    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        index = upload(slots, self.device)
        blocks, owners = self.locate(index)
        self.offset[index] = upload(decays, self.device) - self.tau[owners] * self.count[index]
        self.add_up(blocks, owners)

    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        index, new = upload(np.stack([self.partitions.slots(partition, rows), keys]), self.device)
        self.key[index] = new

    # Settings

    def _upload_settings(self) -> None:
        rule = self.rule
        with np.errstate(divide="ignore"):
            log_floor = np.log(rule["min_weight"])
        eps, tau = np.maximum(rule["eps"], SMALLEST_PRIORITY), np.minimum(rule["tau"], LARGEST_TAU)
        values = np.stack([rule["alpha"], rule["beta"], eps, tau, log_floor])
        self.settings.copy_(upload(values, self.device))

    def _reweigh(self) -> None:
        priorities = self.by_partition(self.priority)
        self.by_partition(self.log_priority).copy_(self._log_priorities(priorities, (ALL, None)))
        self.add_up()

    def assign(self, name: str, values: np.ndarray) -> None:
        if (self.rule[name] == values).all():
            return
        old_tau = self.tau.clone() if name == "tau" else None
        self.rule[name] = values
        self._upload_settings()
        if old_tau is not None:
            change = (old_tau - self.tau)[:, None]
            self.by_partition(self.offset).addcmul_(self.by_partition(self.count), change)
        elif name != "beta":
            self._reweigh()

    # Reading and saving

    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        rows = upload(rows, self.device) if isinstance(rows, np.ndarray) else rows

        def own(values: Tensor) -> Tensor:
            return values[self.span(partition)][rows]

        if name == "decay":
            return own(self.offset).addcmul(own(self.count), self.tau[partition])
        values = self.device_serial if name == "serial" else getattr(self, name)
        return own(values).clone(memory_format=torch.contiguous_format)

    def serials_at(self, slots: Tensor) -> Tensor:
        return self.device_serial[slots]

    def snapshot(self, partition: int) -> Snapshot:
        offsets = self.column("offset", partition).cpu()
        return super().snapshot(partition) | {"dense_offset": offsets}

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        self.table[:, self.span(partition)] = self.empty_row
        self.device_serial[self.span(partition)].zero_()
        self.restore_serials(partition, snapshot["serial"].numpy(force=True))
        span, saved = self.span(partition), {n: upload(v, self.device) for n, v in snapshot.items()}
        self.table[:, span] = self.new_row
        for name in ("priority", "key", "count"):
            getattr(self, name)[span] = saved[name]
        self.device_serial[span] = saved["serial"]
        # The saved offsets continue a run bit for bit, unless they were saved under another tau.
        offsets = saved["decay"] - self.tau[partition] * saved["count"]
        exact = saved.get("dense_offset", offsets)
        same = exact.addcmul(saved["count"], self.tau[partition]) == saved["decay"]
        self.offset[span] = exact.where(same, offsets)
        self.largest[:, partition] = saved["max_priority"]
        self.log_priority[span] = self._log_priorities(saved["priority"], partition)
        blocks = torch.arange(self.blocks, device=self.device)
        self.add_up(blocks, partition)
