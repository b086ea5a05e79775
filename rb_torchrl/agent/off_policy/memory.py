"""Any TorchRL replay buffer: drawn from, saved as plain data, and refilled from another's save."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, ReplayBuffer

from rb_torchrl.agent.buffers import keeping_settings
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.replay.saving.files import would_load
from rb_torchrl.replay.stores.base import CPU

# Saved rows are written again this many at a time, so that a change detector sees them in order.
REFILL_ROWS = 1024
# What a buffer adds to the rows that it is given.
BOOKKEEPING = ("index", "td_error")


class Memory:
    """`unranked` is true while the rows have been written again and have no priorities yet."""

    def __init__(self, buffer: ReplayBuffer, batch_size: int) -> None:
        if buffer.storage.ndim != 1:
            raise ValueError(f"buffer must have a storage of ndim 1, got {buffer.storage.ndim}")
        self.buffer, self.sampler, self.draws = buffer, buffer.sampler, batch_size
        self.prioritized = isinstance(self.sampler, PrioritizedSampler)
        self.unranked, self.device = False, CPU

    def open(self, device: torch.device) -> None:
        """Batches go to `device`. The rows stay where the storage keeps them."""
        self.device = device

    def write(self, rows: TensorDictBase) -> None:
        self.buffer.extend(rows)

    def sample(self) -> tuple[TensorDictBase, Tensor | None]:
        """A batch, and its importance weights if the sampler gives any."""
        batch, info = self.buffer.sample(self.draws, return_info=True)
        self._index, weights = info["index"], info.get("priority_weight")
        if isinstance(self._index, tuple):  # As slice samplers give it.
            (self._index,) = self._index
        if weights is not None:
            weights = torch.as_tensor(weights, device=self.device)
        return self._on_device(batch), weights

    def prioritise(self, priorities: Tensor | None, index: Tensor | None = None) -> None:
        """Set the priorities of the last batch, or of the rows at `index`."""
        if self.prioritized and priorities is not None:
            index = self._index if index is None else index
            if priorities.shape != index.shape:
                priorities = priorities.reshape(len(index), -1).amax(1)
            self.buffer.update_priority(index, priorities.detach())

    def rank(self, priorities_of: Callable[[TensorDictBase], Tensor | None]) -> None:
        """Give every row its priority, or those written from now on would crowd them out."""
        for index in torch.arange(len(self.buffer)).split(REFILL_ROWS):
            self.prioritise(priorities_of(self._on_device(self.buffer[index])), index)
        self.unranked = False

    def _on_device(self, batch: TensorDictBase) -> TensorDictBase:
        here = (batch.device or CPU) == self.device
        return batch if here else batch.to(self.device)

    def _build(self) -> dict[str, Any]:
        """What must be the same in a buffer that takes over this one's state."""
        buffer, own = self.buffer, isinstance(self.sampler, BaseSampler)
        return {
            "classes": [type(part).__name__ for part in (self.sampler, buffer.writer)],
            "capacity": buffer.storage.max_size,
            "evict": getattr(buffer.writer, "evict", None),
            "sampler": self.sampler.build_arguments() if own else None,
        }

    def state_dict(self) -> dict[str, Any]:
        buffer, count = self.buffer, len(self.buffer)
        if not count:
            return {}
        slots, sampler = torch.arange(count), self.sampler.state_dict()
        if isinstance(self.sampler, BaseSampler):
            oldest_first = self.sampler.column("serial", 0).argsort().cpu()
        else:
            oldest_first = slots.roll(-(buffer.write_count % count))
            sampler = sampler if would_load(sampler) else None  # TorchRL's trees are C++ objects.
        rows = buffer.storage.get(slots)
        return {
            "build": self._build(),
            "rows": (TensorDict.stack(rows) if isinstance(rows, list) else rows).to_dict(),
            "oldest_first": oldest_first,
            "sampler": sampler,
            "writer": deepcopy(buffer.writer.state_dict()),
            "unranked": self.unranked,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a buffer that was built alike. Any other is given the rows, oldest first."""
        buffer = self.buffer
        if len(buffer):
            buffer.empty()
        if not state:
            return
        order = state["oldest_first"].cpu()
        rows = TensorDict(state["rows"], [len(order)])
        if state["sampler"] is not None and state["build"] == self._build():
            buffer.storage.set(torch.arange(len(order)), rows)
            buffer.writer.load_state_dict(state["writer"])
            with keeping_settings(self.sampler):
                self.sampler.load_state_dict(state["sampler"])
            self.unranked = state["unranked"]
            return
        rows = rows.exclude(*BOOKKEEPING)
        for part in order.split(min(REFILL_ROWS, buffer.storage.max_size)):
            buffer.writer.extend(rows[part])  # Past any transforms, which the rows have had.
        self.unranked = self.prioritized
