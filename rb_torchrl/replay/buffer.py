"""`RecencyReplayBuffer`: the sampler and the writer, with TorchRL's per-call overhead cut out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Storage, TensorDictReplayBuffer, TensorStorage, Writer
from torchrl.data.replay_buffers.utils import _reduce

from rb_torchrl.replay import buffer_state, columns, inputs, rows, saving
from rb_torchrl.replay.sampler import PerRun, RecencyPrioritizedSampler
from rb_torchrl.replay.writer import RecencyWriter

FILE = "buffer.pt"


class RecencyReplayBuffer(TensorDictReplayBuffer):
    """The twin of `TensorDictPrioritizedReplayBuffer`, with recency.

    A priority that arrives after its row has been overwritten is dropped. Arguments that are not
    listed go to `TensorDictReplayBuffer`.

    Args:
        storage: Where rows are kept.
        alpha: See `RecencyPrioritizedSampler`, as for the arguments down to `importance`.
        sampler_device: The sampler's `device`.
        sampler: A ready `RecencyPrioritizedSampler`, in place of all those arguments.
        writer: By default, `RecencyWriter()`.
        sync: Has no effect: every process shares the one sampler.
    """

    _sampler: RecencyPrioritizedSampler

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
        min_weight: PerRun | None = None,
        importance: str | None = None,
        sampler_device: torch.device | str | None = None,
        sampler: RecencyPrioritizedSampler | Callable[[], RecencyPrioritizedSampler] | None = None,
        writer: Writer | Callable[[], Writer] | None = None,
        sync: bool = True,
        **kwargs: Any,
    ) -> None:
        options: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps, "tau": tau}
        options |= {"reduction": reduction, "similarity": similarity, "in_keys": in_keys}
        options |= {"min_weight": min_weight, "importance": importance, "device": sampler_device}
        options = {name: value for name, value in options.items() if value is not None}
        storage = self._maybe_make_storage(storage, compilable=kwargs.get("compilable"))
        if sampler is None:
            if alpha is None or beta is None:
                raise TypeError("RecencyReplayBuffer needs alpha= and beta=, or a sampler=")
            sampler = RecencyPrioritizedSampler(storage.max_size, **options)
        elif options:
            raise TypeError(f"{', '.join(options)} would be ignored: give them to the sampler")
        sampler = self._own(self._maybe_make_sampler(sampler))
        sampler._check_size(storage)
        writer = RecencyWriter(bool(kwargs.get("compilable"))) if writer is None else writer
        self._collates = kwargs.get("collate_fn") is not None
        super().__init__(storage=storage, sampler=sampler, writer=writer, **kwargs)

    @staticmethod
    def _own(sampler: Any) -> RecencyPrioritizedSampler:
        if not isinstance(sampler, RecencyPrioritizedSampler):
            raise TypeError(
                f"RecencyReplayBuffer needs a RecencyPrioritizedSampler, got "
                f"{type(sampler).__name__}; TensorDictReplayBuffer takes any sampler"
            )
        sampler._stamps_batches = True
        return sampler

    def set_sampler(self, sampler: RecencyPrioritizedSampler) -> RecencyPrioritizedSampler:
        previous = super().set_sampler(self._own(sampler))
        self.set_rng(self._rng)
        return previous

    def set_storage(self, storage: Storage, collate_fn: Any = None) -> Storage:
        self.sampler._check_size(storage)
        previous = super().set_storage(storage, collate_fn)
        self._collates = collate_fn is not None
        storage.attach(self)
        previous._attached_entities.remove(self)
        self._writer.register_storage(storage)
        self._writer._empty(empty_write_count=False)
        return previous

    @property
    def prioritized_sampler(self) -> RecencyPrioritizedSampler:
        return self.sampler

    def sampler_stats(self) -> dict[str, float]:
        """The sampler's `stats()`, where only the buffer's methods are in reach, as on Ray."""
        return self.sampler.stats()

    def _is_flat(self) -> bool:
        if not self._initialized:
            self._init()
        return self._storage.ndim == 1

    def add(self, data: TensorDictBase) -> Any:
        _drop_stamp(data)
        if not (self._is_flat() and isinstance(data, TensorDictBase)):
            return super().add(data)
        if len(self._transform) and (data := self._transform.inv(data)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        index = self._add(data)
        if index is not None:
            self._label(data, torch.from_numpy(np.array(index)), True)
        return index

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        _drop_stamp(tensordicts)
        if not (self._is_flat() and isinstance(tensordicts, TensorDictBase)):
            return super().extend(tensordicts, update_priority=update_priority)
        if len(self._transform) and (tensordicts := self._transform.inv(tensordicts)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        index = self._extend(tensordicts)
        self._label(tensordicts, index, update_priority is not False)
        return index

    def _label(self, data: TensorDictBase, index: Tensor, update_priority: bool) -> None:
        """Tell written rows their slots, and apply the priorities that came with them."""
        columns.put(data, "index", index)
        if update_priority and (priority := rows.fields(data, self.priority_key)):
            self._update(index.view(-1), self._reduced(priority[0].values, index.numel()), None)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Rows that are assigned by position count as newly written."""
        _drop_stamp(value)
        with self._replay_lock:
            super().__setitem__(index, value)
            if not isinstance(index, str | tuple):
                self.mark_update(_assigned_slots(self._storage, self.dim_extend, index))

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        table = columns.table_of(self._storage)
        special = self._collates or self._pin_memory or self._sample_unit is not None
        if table is None or special or self._writer.tracks_generations or len(self._transform):
            return super()._sample(batch_size)
        with self._replay_lock, self._write_lock:
            index, info = self._sampler.sample(self._storage, batch_size)
            info["index"] = index
            data = columns.gather(table, info)
            data = self._storage.get(index) if data is None else data
        return data, info

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        size = self._batch_size if batch_size is None else batch_size
        waits = self._prefetch or self._sample_dependency is not None or self._service_shutdown
        plain = self._is_flat() and self._sample_unit is None and not len(self._transform)
        if args or kwargs or waits or size is None or not plain:
            data, info = super().sample(batch_size, True, *args, **kwargs)
            index = data.get("index", None) if isinstance(data, TensorDictBase) else None
        else:
            data, info = self._sample(size)
            self._increment_counter("_sample_call_count_value", 1)
            self._increment_counter("_sampled_item_count_value", size)
            index = {key: columns.put(data, key, value) for key, value in info.items()}["index"]
        if self._sample_unit is None:
            # So that update_priority can tell a late priority from the index alone.
            for form in (info["index"], index if data.ndim == 1 else None):
                if isinstance(form, Tensor):
                    form.write_stamp = info["write_stamp"]  # type: ignore[attr-defined]
        return (data, info) if return_info else data

    def _reduced(self, priority: Tensor, count: int) -> Tensor:
        if priority.numel() == count:
            return priority if priority.ndim == 1 else priority.reshape(-1)
        return _reduce(priority.reshape(count, -1), self._sampler.reduction, dim=1)

    def _update(self, index: Any, priority: Any, write_stamp: Tensor | None) -> None:
        with self._replay_lock, self._write_lock:
            self._sampler.update_priority(
                index, priority, storage=self._storage, write_stamp=write_stamp
            )

    def update_priority(self, index: Any, priority: Any) -> None:
        stamps = getattr(index, "write_stamp", None)
        if not self._is_flat() and stamps is None:
            return super().update_priority(index, priority)
        return self._update(index, priority, stamps)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        stamps, priority = data.get("write_stamp", None), rows.fields(data, self.priority_key)
        if stamps is None or self._sample_unit or not priority:
            return super().update_tensordict_priority(data)
        index = data.get("index")
        if stamps.ndim != 1 or index.ndim != 1:
            if self._storage.ndim == 1 and data.ndim > 1:  # Each row is a sequence.
                index, stamps = index.flatten(1)[:, 0], stamps.flatten(1)[:, 0]
            index, stamps = inputs.slots(index, self._storage), stamps.reshape(-1)
        return self._update(index, self._reduced(priority[0].values, index.shape[0]), stamps)

    def state_dict(self) -> dict[str, Any]:
        """The filled rows and all other state, in a form that `weights_only=True` loads."""
        self._init()
        with self._capture_prefetch_state() as prefetch, self._write_lock:
            return buffer_state.pack(self, prefetch, copy=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load all of a state or, if it does not fit, none of it."""
        buffer_state.unpack(self, state_dict)

    def _has_own_checkpointer(self) -> bool:
        checkpointer = self.storage.checkpointer
        stock = type(checkpointer) is self._storage._default_checkpointer
        return not stock or bool(checkpointer._save_hooks or checkpointer._load_hooks)

    def dumps(self, path: str | Path) -> None:
        """Save to one file or, given a checkpointer or its hooks, as TorchRL does."""
        if self._has_own_checkpointer():
            super().dumps(path)
            Path(path, FILE).unlink(missing_ok=True)
            return
        with self._capture_prefetch_state() as prefetch, self._write_lock:
            saving.write_file(buffer_state.pack(self, prefetch, copy=False), Path(path, FILE))

    def loads(self, path: str | Path) -> None:
        """Load all or none of a save: this class's file, or TorchRL's folders with this sampler."""
        if Path(path, FILE).exists() or not Path(path, "storage").exists():
            self.load_state_dict(saving.read_file(Path(path, FILE)))
            return
        self.sampler._check_state(saving.read_sampler(Path(path, "sampler")))
        buffer_state.check_folder(self, Path(path, "storage"))
        before = self.state_dict()
        try:
            super().loads(path)
        except BaseException:  # TorchRL replaces each part as soon as it has read it.
            self.load_state_dict(before)
            raise

    def _load_prefetch_state(self, path: Path) -> None:
        """In TorchRL's folders the prefetched batches are a pickle, so they are drawn anew."""


def _drop_stamp(data: Any) -> None:
    """A batch that is written back has the stamps of the slots that it came from."""
    if isinstance(data, TensorDictBase) and data._get_str("write_stamp", None) is not None:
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
