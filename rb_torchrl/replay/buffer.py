"""`RecencyReplayBuffer`: the sampler and the writer, with TorchRL's per-call overhead cut out."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Storage, TensorStorage, Writer

from rb_torchrl.replay import inputs, private
from rb_torchrl.replay.concurrency.interrupts import uninterrupted, whole
from rb_torchrl.replay.inputs import PerRun
from rb_torchrl.replay.private import eagerly, under_compile
from rb_torchrl.replay.rows import checks, copying
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.replay.samplers.recency import RecencyPrioritizedSampler
from rb_torchrl.replay.saving import buffer_state, files, sampler_state
from rb_torchrl.replay.writer import RecencyWriter

FILE = "buffer.pt"


class RecencyReplayBuffer(private.BufferBase):
    """The twin of `TensorDictPrioritizedReplayBuffer`, with recency.

    A priority that arrives after its row has been overwritten is dropped. Arguments that are not
    listed go to `TensorDictReplayBuffer`.

    Args:
        storage: Where rows are kept.
        alpha: See `RecencyPrioritizedSampler`, as for the arguments down to `importance`.
        sampler_device: The sampler's `device`.
        sampler: A ready sampler of this package, in place of all those arguments.
        writer: By default, `RecencyWriter()`.
        sync: Has no effect: every process shares the one sampler.
    """

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        alpha: PerRun | None = None,
        beta: PerRun | None = None,
        eps: float | None = None,
        reduction: str | None = None,
        tau: PerRun | str | None = None,
        similarity: str | Callable[[Any], Any] | None = None,
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        min_weight: PerRun | None = None,
        importance: str | None = None,
        sampler_device: torch.device | str | None = None,
        sampler: BaseSampler | Callable[[], BaseSampler] | None = None,
        writer: Writer | Callable[[], Writer] | None = None,
        sync: bool = True,
        **kwargs: Any,
    ) -> None:
        options: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps, "tau": tau}
        options |= {"reduction": reduction, "similarity": similarity, "in_keys": in_keys}
        options |= {"min_weight": min_weight, "importance": importance, "device": sampler_device}
        options |= {"out_keys": out_keys}
        options = {name: value for name, value in options.items() if value is not None}
        storage = self.build_storage(storage, kwargs.get("compilable"))
        if sampler is None:
            if alpha is None or beta is None:
                raise TypeError("RecencyReplayBuffer needs alpha= and beta=, or a sampler=")
            sampler = RecencyPrioritizedSampler(storage.max_size, **options)
        elif options:
            raise TypeError(f"{', '.join(options)} would be ignored: give them to the sampler")
        sampler = _own(self.build_sampler(sampler))
        sampler.check_size(storage)
        writer = RecencyWriter(bool(kwargs.get("compilable"))) if writer is None else writer
        self._collates = kwargs.get("collate_fn") is not None
        self._copier = copying.Copier()
        super().__init__(storage=storage, sampler=sampler, writer=writer, **kwargs)

    def set_sampler(self, sampler: BaseSampler) -> BaseSampler:
        previous = super().set_sampler(_own(sampler))
        self.set_rng(private.generator_of(self))
        return previous

    @whole
    def set_storage(self, storage: Storage, collate_fn: Any = None) -> Storage:
        self.sampler.check_size(storage)
        previous = super().set_storage(storage, collate_fn)
        self._collates = collate_fn is not None
        self.adopt_storage(previous)
        return previous

    @property
    def prioritized_sampler(self) -> BaseSampler:
        return self.sampler

    def sampler_stats(self) -> dict[str, float]:
        """The sampler's `stats()`, where only the buffer's methods are in reach, as on Ray."""
        return self.sampler.stats()

    # Writing

    def add(self, data: TensorDictBase) -> Any:
        if under_compile():
            return eagerly(self.add, data)
        storage, _, _, transform = self.parts()
        _drop_stamp(data)
        if storage.ndim > 1 or not isinstance(data, TensorDictBase):
            return super().add(data)
        if self.has_transforms() and (data := transform.inv(data)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        index = self.write_one(data)
        if index is not None:
            self._label(data, torch.from_numpy(np.array(index)), True)
        return index

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        if under_compile():
            return eagerly(partial(self.extend, update_priority=update_priority), tensordicts)
        storage, _, _, transform = self.parts()
        _drop_stamp(tensordicts)
        if storage.ndim > 1 or not isinstance(tensordicts, TensorDictBase):
            return super().extend(tensordicts, update_priority=update_priority)
        if self.has_transforms() and (tensordicts := transform.inv(tensordicts)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        index = self.write_many(tensordicts)
        self._label(tensordicts, index, update_priority is not False)
        return index

    def _label(self, data: TensorDictBase, index: Tensor, update_priority: bool) -> None:
        """Tell written rows their slots, and apply the priorities that came with them."""
        copying.put(data, "index", index)
        if update_priority and (priority := private.entry(data, self.priority_key)) is not None:
            self._set_priorities(index.view(-1), self._reduced(priority, index.numel()))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Rows that are assigned by position count as newly written."""
        _drop_stamp(value)
        storage = self.storage
        with self.locks()[0], uninterrupted():
            if isinstance(index, str | tuple):
                return super().__setitem__(index, value)
            checks.check_types(storage, value)
            super().__setitem__(index, value)
            self.mark_update(_assigned_slots(storage, self.dim_extend, index))

    @whole
    def empty(self, empty_write_count: bool = True) -> None:
        super().empty(empty_write_count)

    # Drawing

    def _can_gather(self, storage: Storage) -> bool:
        return not self._collates and self.only_gathers() and self._copier.serves(storage)

    def _gather(self, storage: Storage, sampler: BaseSampler, batch_size: int) -> tuple[Any, Any]:
        threads, processes = self.locks()
        with threads, processes:
            index, info = sampler.sample(storage, batch_size)
            slots: Any = index if type(index) is Tensor else index[0]
            info["write_stamp"], info["index"] = slots.write_stamp, index
            return self._copier.gather(info if slots is index else {"index": slots}), info

    def draw(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """One batch and its info, for TorchRL's `sample` and its prefetching threads."""
        storage, sampler, _, _ = self.parts()
        if self._can_gather(storage):
            return self._gather(storage, sampler, batch_size)
        data, info = self.stock_draw(batch_size)
        if self.draws_single_rows:
            index = info["index"]
            info["write_stamp"] = (index[0] if isinstance(index, tuple) else index).write_stamp
        return data, info

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if under_compile():
            return eagerly(partial(self.sample, **kwargs), batch_size, return_info, *args)
        storage, sampler, _, _ = self.parts()
        index: Tensor | None
        size = self.batch_size if batch_size is None else batch_size
        if size and not (args or kwargs) and self.draws_at_once() and self._can_gather(storage):
            data, info = self._gather(storage, sampler, size)
            self.count_draw(size)
            index = copying.put_all(data, info)["index"]
        else:
            data, info = super().sample(batch_size, True, *args, **kwargs)
            index = data.get("index", None) if isinstance(data, TensorDictBase) else None
        # So that update_priority can tell a late priority from the index alone.
        for form in (info["index"], index) if "write_stamp" in info else ():
            by_row = form is info["index"] or data.ndim == 1
            if by_row and isinstance(form, Tensor):
                form.write_stamp = info["write_stamp"]  # type: ignore[attr-defined]
        return (data, info) if return_info else data

    # Priorities

    def _reduced(self, priority: Tensor, count: int) -> Tensor:
        if priority.numel() == count:
            return priority if priority.ndim == 1 else priority.reshape(-1)
        return private.reduce_priorities(priority.reshape(count, -1), self.sampler.reduction, dim=1)

    def _set_priorities(self, index: Any, priority: Any, stamps: Tensor | None = None) -> None:
        (storage, sampler, _, _), (threads, processes) = self.parts(), self.locks()
        with threads, processes:
            sampler.update_priority(index, priority, storage=storage, write_stamp=stamps)

    def update_priority(self, index: Any, priority: Any) -> None:
        if under_compile():
            return eagerly(self.update_priority, index, priority)
        stamps = getattr(
            index[0] if isinstance(index, tuple) and index else index, "write_stamp", None
        )
        if stamps is None and self.parts()[0].ndim > 1:
            return super().update_priority(index, priority)
        return self._set_priorities(index, priority, stamps)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        if under_compile():
            return eagerly(self.update_tensordict_priority, data)
        stamp, priority = private.entry(data, "write_stamp"), private.entry(data, self.priority_key)
        if stamp is None or priority is None or not self.draws_single_rows:
            return super().update_tensordict_priority(data)
        index = private.entry(data, "index")
        if stamp.ndim != 1 or index.ndim != 1:
            if self.storage.ndim == 1 and data.ndim > 1:  # Each row is a sequence.
                index, stamp = index.flatten(1)[:, 0], stamp.flatten(1)[:, 0]
            index, stamp = inputs.slots(index, self.storage), stamp.reshape(-1)
        return self._set_priorities(index, self._reduced(priority, index.numel()), stamp)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The filled rows and all other state, in a form that `weights_only=True` loads."""
        with self.at_rest() as prefetch:
            return buffer_state.pack(self, prefetch, copy=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load all of a state or, if it does not fit, none of it."""
        buffer_state.unpack(self, state_dict)

    def dumps(self, path: str | Path) -> None:
        """Save to one file or, given a checkpointer or its hooks, as TorchRL does."""
        if private.has_own_checkpointer(self.storage):
            with files.folder_lock(Path(path)):
                super().dumps(path)
                Path(path, FILE).unlink(missing_ok=True)
            return
        with self.at_rest() as prefetch:
            buffer_state.check_loadable(state := buffer_state.pack(self, prefetch, copy=False))
            files.write(state, Path(path, FILE))

    def loads(self, path: str | Path) -> None:
        """Load all or none of a save: this class's file, or TorchRL's folders with this sampler."""
        if Path(path, FILE).exists() or not Path(path, "storage").exists():
            self.load_state_dict(files.read(Path(path, FILE)))
            return
        self.sampler.check_state(sampler_state.read(Path(path, "sampler")))
        buffer_state.check_folder(self, Path(path, "storage"))
        before = self.state_dict()
        try:
            super().loads(path)
        except BaseException:  # TorchRL replaces each part as soon as it has read it.
            self.load_state_dict(before)
            raise


def _own(sampler: Any) -> BaseSampler:
    if not isinstance(sampler, BaseSampler):
        raise TypeError(
            f"RecencyReplayBuffer needs a RecencyPrioritizedSampler or one of its rivals, got "
            f"{type(sampler).__name__}; TensorDictReplayBuffer takes any sampler"
        )
    sampler.stamps_draws = True
    return sampler


def _drop_stamp(data: Any) -> None:
    """A batch that is written back has the stamps of the slots that it came from."""
    if isinstance(data, TensorDictBase) and private.entry(data, "write_stamp") is not None:
        with data.unlock_():
            del data["write_stamp"]


def _assigned_slots(storage: Storage, dimension: int, index: Any) -> np.ndarray:
    """The filled slots that `buffer[index] = ...` wrote. A tensor counts from its own end."""
    size = storage.max_size if isinstance(storage, TensorStorage) else len(storage)
    if isinstance(index, int) and storage.ndim == 1:
        slots = np.array([index % size])
    else:
        index = index.numpy(force=True) if isinstance(index, Tensor) else index
        grid = np.arange(size).reshape(-1, *storage.shape[1:])
        slots = np.ravel(grid[(slice(None),) * dimension + (index,)])
    return slots[slots < len(storage)]
