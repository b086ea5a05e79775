"""`RecencyPrioritizedSampler`: TorchRL's sampler interface over a weight store."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import ListStorage, PrioritizedSampler, Storage

from rb_torchrl.replay import inputs, locks, saving
from rb_torchrl.replay.dense import DenseStore
from rb_torchrl.replay.ledger import Ledger, Reading
from rb_torchrl.replay.similarity import Grouping
from rb_torchrl.replay.store import RULE, WeightStore
from rb_torchrl.replay.tree import TreeStore
from rb_torchrl.streams import Streams

CPU = torch.device("cpu")
FLOATS = (torch.float32, torch.float64)
PerRun = float | Sequence[float]


class _Setting:
    """A number of the rule: checked when assigned, and a list where partitions differ."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        if sampler is None:
            return self
        if self.name == "tau" and sampler._ledger.auto:
            return "auto"
        values = sampler._ledger.store.rule[self.name].tolist()
        return values[0] if len(set(values)) == 1 else values

    def __set__(self, sampler: Any, value: Any) -> None:
        with sampler._lock:
            store = sampler._ledger.store
            store.assign(self.name, inputs.setting(self.name, value, store.partitions))
            if self.name == "tau":
                sampler._ledger.set_auto(inputs.is_auto(value))


def _no_storage() -> None:
    return None


class RecencyPrioritizedSampler(PrioritizedSampler):
    """Prioritized replay that fades a row each time a similar one is replayed.

    Row j is drawn in proportion to `max(exp(-tau * g) * (priority + eps) ** alpha, min_weight)`,
    where `g` counts the draws of similar rows since j was written.

    Args:
        max_capacity: The most rows that the storage holds.
        alpha: How much priorities count; 0 ignores them.
        beta: How much importance weights correct for them; 1 corrects in full.
        eps: Added to each priority, so that a row of priority 0 can be drawn.
        dtype: The type of the importance weights: float32 or float64. Sums are always float64.
        reduction: How a row's several priorities become one: max, min, mean, median or sum.
        max_priority_within_buffer: Give new rows the largest priority that is stored now, rather
            than the largest ever given.
        device: Where weights are kept. By default, with the storage.
        tau: The decay for each draw of a similar row; 0 is plain prioritized replay. "auto" fades
            rows only when newer ones show that they are out of date.
        similarity: "auto", "exact", "hashed", "cosine", "none", or a function from a batch of
            rows to one integer each, equal where rows are alike.
        in_keys: The keys that are compared. By default "observation" (or "pixels") and "action".
        min_weight: A floor under every row's weight.
        importance: What importance weights undo: the "priority" alone, or the "full" bias.
    """

    alpha, beta, eps, tau, min_weight = (_Setting() for _ in range(5))
    _lock: Any
    _rng: torch.Generator | None

    def __init__(
        self,
        max_capacity: int,
        alpha: PerRun,
        beta: PerRun,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
        *,
        tau: PerRun | str = "auto",
        similarity: str | Callable[[Any], Any] = "auto",
        in_keys: Sequence[NestedKey] | None = None,
        min_weight: PerRun = 0.0,
        importance: str = "priority",
    ) -> None:
        # The parent's constructor builds C++ trees. It is a parent for TorchRL's isinstance checks.
        inputs.choice("dtype", dtype, FLOATS)
        inputs.choice("reduction", reduction, ("max", "min", "mean", "median", "sum"))
        inputs.choice("importance", importance, ("priority", "full"))
        self._max_capacity = inputs.capacity(max_capacity)
        self.dtype, self.reduction = dtype, reduction
        self._max_priority_within_buffer = bool(max_priority_within_buffer)
        self._device = None if device is None else torch.device(device)
        self._similarity, self._in_keys = similarity, in_keys
        self._streams: Streams | None = None
        self._storage: Callable[[], Storage | None] = _no_storage
        self._frozen, self._shared, self._stamps_batches = 0, False, False
        locks.lock_for_threads(self)

        given = {"alpha": alpha, "beta": beta, "eps": eps, "tau": tau, "min_weight": min_weight}
        rule = np.zeros(max(len(inputs.setting(*item)) for item in given.items()), RULE)
        for name, value in given.items():
            rule[name] = inputs.setting(name, value, len(rule))
        rule["full_importance"], rule["auto"] = importance == "full", inputs.is_auto(tau)
        self._start(rule)

    def _start(self, rule: np.ndarray) -> None:
        if self._max_capacity % len(rule):
            raise ValueError(
                f"max_capacity={self._max_capacity} must be a multiple of the {len(rule)} runs"
            )
        store = self._new_store(self._max_capacity // len(rule), rule, self._device or CPU)
        self._ledger = Ledger(store, Grouping(self._similarity, self._in_keys, len(rule)))
        self._active = np.arange(len(rule))

    def _new_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> WeightStore:
        if device.type == "cpu" and self._similarity != "cosine":
            return TreeStore(capacity, rule, self._max_priority_within_buffer)
        return DenseStore(capacity, rule, self._max_priority_within_buffer, device)

    def __repr__(self) -> str:
        names = ("alpha", "beta", "eps", "tau", "min_weight")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({settings}, similarity={self._similarity!r})"

    @property
    def device(self) -> torch.device:
        return self._ledger.store.device

    @property
    def default_priority(self) -> float | Tensor:
        return self._ledger.store.max_priority(0)

    # Partitions

    def partition(self, seeds: Sequence[int]) -> None:
        """Serve `len(seeds)` independent runs: slot `i` belongs to run `i % len(seeds)`.

        Each has its own weights, groups and random stream. Call this before the first write.
        """
        store = self._ledger.store
        if store.filled.any() or self._shared:
            raise RuntimeError("partition() must come before the sampler is written to or shared")
        for name in saving.SETTINGS:
            inputs.setting(name, getattr(self, name), len(seeds))
        self._start(np.resize(store.rule, len(seeds)))
        self._streams = Streams(seeds, "replay")

    @property
    def active(self) -> np.ndarray:
        """The partitions that are drawn from and written to, in equal shares and in this order."""
        return self._active

    @active.setter
    def active(self, partitions: Sequence[int]) -> None:
        active, count = np.array(partitions, np.int64), self._ledger.store.partitions
        if not len(active) or len(np.intersect1d(active, np.arange(count))) != active.size:
            raise ValueError(f"active needs different partitions below {count}, got {partitions}")
        self._active = active

    # Following the storage

    def _check_size(self, storage: Storage) -> int:
        """The slots that the storage needs. One of several dimensions rounds its size up."""
        size, shape = storage.max_size, storage.shape if storage.ndim > 1 else None
        if size - self._max_capacity >= (1 if shape is None else shape[1:].numel()):
            raise ValueError(
                f"the storage holds up to {size} rows, but the sampler's max_capacity is "
                f"{self._max_capacity}; give both the same size"
            )
        return max(size, self._max_capacity)

    def _attach(self, storage: Storage) -> None:
        """Choose the store that suits a storage, on first seeing it."""
        size, old = self._check_size(storage), self._ledger.store
        if self._storage is not _no_storage:  # Another storage: these are other rows.
            self._ledger.clear()
        device = self._device or getattr(storage, "device", None) or CPU
        device = device if isinstance(device, torch.device) and device.type == "cuda" else CPU
        if device.type != old.device.type or size > old.capacity * old.partitions:
            self._replace_store(size // old.partitions, device)
        if self._shared:
            _share_rows(storage)
        self._storage = weakref.ref(storage)
        for buffer in storage._attached_entities:  # set_sampler does not pass the generator on.
            if self._rng is None and getattr(buffer, "_sampler", None) is self:
                self._rng = getattr(buffer, "_rng", None)

    def _replace_store(self, capacity: int, device: torch.device) -> None:
        if self._shared:
            raise RuntimeError(
                "the sampler was shared between processes before it had seen this storage; "
                "write one batch to the buffer before starting them"
            )
        old = self._ledger.store
        self._ledger.move_to(self._new_store(capacity, old.rule, device))

    def _follow(self, storage: Storage, incoming: np.ndarray | None = None) -> None:
        """Take in the rows that nobody reported, such as those that were there first."""
        if self._storage() is not storage:
            self._attach(storage)
        store, length = self._ledger.store, len(storage)
        if length == store.filled[0] or store.partitions > 1:
            return
        if length < store.filled[0]:
            self._ledger.clear()
        unknown = np.arange(store.filled[0], length)
        if incoming is None or not np.array_equal(incoming[: len(unknown)], unknown):
            self._ledger.record_stored(storage, unknown)

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """Treat the rows at `index` as newly written."""
        with self._lock:
            storage = self._storage() if storage is None else storage
            if storage is None:
                raise TypeError("mark_update needs storage=, from which it reads the rows")
            if type(index) is int:
                slots, lowest, highest = np.array([index]), index, index
            else:
                slots = np.array(inputs.slots(index, storage).numpy(force=True))
                lowest, highest = slots.min(initial=0), slots.max(initial=-1)
            if lowest < -1 or highest >= len(storage):
                outside = lowest if lowest < -1 else highest
                raise IndexError(f"index {outside} is outside the {len(storage)} filled slots")
            slots = slots[slots >= 0] if lowest < 0 else slots
            self._follow(storage, slots)
            self._ledger.record_stored(storage, slots)

    def _record(self, storage: Storage, slots: np.ndarray, reading: Reading) -> None:
        """`mark_update`, for a writer that has had the rows read already."""
        self._follow(storage, slots)
        self._ledger.record(storage, slots, reading)
        self._ledger.review(storage)

    def add(self, index: Any) -> None:
        """Nothing is left to do: `mark_update` has seen the row."""

    extend = add

    def _empty(self) -> None:
        with self._lock:
            self._ledger.clear()

    # Drawing and updating

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        with self._lock:
            self._follow(storage)
            store, active = self._ledger.store, self._active
            if store.partitions > 1 or batch_size < 1 or not store.filled[0]:
                self._check_draw(batch_size)
            uniforms = self._uniforms(batch_size, store.device)
            draw = store.draw
            if self._similarity == "cosine":
                draw = partial(draw, overlap=self._ledger.overlap(storage))  # type: ignore[call-arg]
            index, weights = draw(active, uniforms, not self._frozen, self.dtype)
            info = {"priority_weight": weights}
            if self._stamps_batches:
                info["write_stamp"] = store.write_stamps(index)
        if storage.ndim > 1:
            return _unravel(index, storage.shape), info
        return index, info

    def _check_draw(self, batch_size: int) -> None:
        if not self._ledger.store.filled[self._active].all():
            raise RuntimeError("Cannot sample from an empty storage.")
        if batch_size < 1 or batch_size % len(self._active):
            raise ValueError(
                f"batch_size must be a positive multiple of {len(self._active)}, got {batch_size}"
            )

    def _uniforms(self, count: int, device: torch.device) -> Tensor:
        if self._streams is not None:
            share = count // len(self._active)
            return torch.from_numpy(self._streams.uniform(self._active, share).reshape(-1))
        if self._rng is None and device is CPU:
            return torch.rand(count, dtype=torch.float64)
        source = device if self._rng is None else self._rng.device
        return torch.rand(count, dtype=torch.float64, generator=self._rng, device=source)

    def update_priority(
        self,
        index: Any,
        priority: Any,
        *,
        storage: Storage | None = None,
        write_stamp: Tensor | None = None,
    ) -> None:
        """Set priorities: all of them, or none. Rows written since `write_stamp` are skipped."""
        with self._lock:
            if storage is None:
                storage = self._storage()
            if storage is not None:
                self._follow(storage)
            if not (type(index) is Tensor and index.dtype is torch.int64 and index.ndim == 1):
                index = inputs.slots(index, storage)
            if not (
                type(priority) is Tensor
                and priority.dtype in FLOATS
                and priority.shape == index.shape
                and not priority.requires_grad
            ):
                priority = inputs.priorities(priority, len(index))
            self._ledger.store.update(index, priority, write_stamp)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Draws made inside this block fade nothing."""
        with self._lock:
            self._frozen += 1
        try:
            yield
        finally:
            with self._lock:
                self._frozen -= 1

    # Looking inside

    def _by_slot(self, values: Callable[[int], Tensor], partition: int | None) -> Tensor:
        with self._lock:
            if (storage := self._storage()) is not None:
                self._follow(storage)
            store = self._ledger.store
            chosen = range(store.partitions) if partition is None else [partition]
            table = torch.zeros(
                store.capacity, len(chosen), dtype=torch.float64, device=self.device
            )
            for column, own in enumerate(chosen):
                table[: store.filled[own], column] = values(own)
            return table.view(-1)

    def probabilities(self, partition: int | None = None) -> Tensor:
        """Each slot's chance of being drawn: float64, 0 where empty. Or one partition's alone."""
        return self._by_slot(lambda own: self._ledger.store.probabilities(own), partition)

    def counts(self, partition: int | None = None) -> Tensor:
        """Each slot's summed similarity to the rows drawn since it was written."""
        return self._by_slot(lambda own: self._ledger.store.column("count", own), partition)

    def stats(self, partition: int = 0) -> dict[str, float]:
        """Numbers for any logger, in O(N). docs/method.md says what each one means."""
        with self._lock:
            return self._ledger.stats(partition)

    # Saving and sharing

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = self._ledger.learned() | {"writes": self._ledger.store.writes}
        return arrays | ({"streams": self._streams.state} if self._streams else {})

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            state = saving.state_of(self._ledger, self._max_capacity, self._arrays())
            return state | {"slots": self._ledger.store.capacity, "active": self._active.tolist()}

    def _check_state(self, state_dict: dict[str, Any]) -> None:
        saving.check(state_dict, self._ledger, self._max_capacity, self._arrays())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._lock:
            self._check_state(state_dict)
            if state_dict["slots"] > self._ledger.store.capacity:
                self._replace_store(state_dict["slots"], self.device)
            self.active = state_dict["active"]
            self._ledger.clear()
            for name in saving.SETTINGS:
                setattr(self, name, state_dict["settings"][name])
            for name, array in self._arrays().items():
                array[...] = state_dict["arrays"][name].numpy(force=True)
            for partition, snapshot in enumerate(state_dict["partitions"]):
                self._ledger.restore(partition, snapshot)
            self._storage = _no_storage  # The rows belong to whichever storage comes next.

    def dumps(self, path: str | Path) -> None:
        saving.write_file(self.state_dict(), Path(path, "sampler.pt"))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(saving.read_file(Path(path, "sampler.pt")))

    def share_memory_(self) -> Self:
        """Make this one sampler for all processes started from now on. Spawning does it itself."""
        with self._lock:
            if self._streams is not None:
                raise RuntimeError("a partitioned sampler serves one process; share a plain one")
            if not self._shared:
                _share_rows(self._storage())
                self._ledger.share_memory_()
                self._shared = True
                locks.lock_for_processes(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        unsaved = {"_rng": None, "_storage": _no_storage, "_frozen": 0}
        if get_spawning_popen() is not None:
            return vars(self.share_memory_()) | unsaved
        with self._lock:  # A copy made now, since another thread may write while it is pickled.
            copied = {"_ledger": self._ledger.copy(), "_lock": None, "_shared": False}
            return vars(self) | unsaved | copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._active = self._active.copy()  # Ray delivers arrays read-only.
        if not self._shared:
            locks.lock_for_threads(self)


def _share_rows(storage: Storage | None) -> None:
    """A shared sampler over private rows would describe rows that other processes lack."""
    if storage is None:
        return
    if isinstance(storage, ListStorage) or storage._compilable:
        raise RuntimeError(
            f"processes cannot share this {type(storage).__name__}; use a LazyTensorStorage or a "
            "LazyMemmapStorage with compilable=False, or a RayReplayBuffer"
        )
    storage._share_memory_()


def _unravel(index: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    """`torch.unravel_index` without its copy of the shape to the device."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index = index // size
    return (index, *reversed(coordinates))
