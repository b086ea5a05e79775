"""`RecencyPrioritizedSampler`: TorchRL's sampler interface over a weight store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Storage

from rb_torchrl.replay import inputs, saving
from rb_torchrl.replay.following import FollowingSampler
from rb_torchrl.replay.ledger import Ledger
from rb_torchrl.replay.similarity import Grouping
from rb_torchrl.replay.store import CPU, RULE
from rb_torchrl.streams import Streams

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


class RecencyPrioritizedSampler(FollowingSampler):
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
        inputs.choice("dtype", dtype, FLOATS)
        inputs.choice("reduction", reduction, ("max", "min", "mean", "median", "sum"))
        inputs.choice("importance", importance, ("priority", "full"))
        super().__init__(max_capacity, max_priority_within_buffer, device, similarity == "cosine")
        self.dtype, self.reduction = dtype, reduction
        self._similarity, self._in_keys = similarity, in_keys
        self._streams: Streams | None = None
        self._frozen, self._stamps_batches, self._room = 0, False, _room_for(0)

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

    # Drawing and updating

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        with self._lock:
            length = self._follow(storage)
            store, active = self._ledger.store, self._active
            if store.partitions > 1 or batch_size < 1 or not length:
                self._check_draw(batch_size)
            uniforms = self._uniforms(batch_size, store.device)
            draw = store.draw
            if self._cosine:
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
            shares = f" and a multiple of {len(self._active)}" * (len(self._active) > 1)
            raise ValueError(f"batch_size must be positive{shares}, got {batch_size}")

    def _uniforms(self, count: int, device: torch.device) -> Tensor:
        if self._streams is not None:
            share = count // len(self._active)
            return torch.from_numpy(self._streams.uniform(self._active, share).reshape(-1))
        source = device if self._rng is None else self._rng.device
        if source != CPU:
            return torch.rand(count, dtype=torch.float64, generator=self._rng, device=source)
        if self._room.numel() != count:
            self._room = _room_for(count)
        return self._room.uniform_(generator=self._rng)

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
                priority = inputs.priorities(priority, index.numel())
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
        # Takes in no new rows: TorchRL raises a storage's length before it has written them.
        with self._lock:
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

    # Saving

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
            self._detach()

    def dumps(self, path: str | Path) -> None:
        saving.write_file(self.state_dict(), Path(path, saving.SAMPLER_FILE))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(saving.read_sampler(Path(path)))

    def share_memory_(self) -> Self:
        if self._streams is not None or self._ledger.store.partitions > 1:
            raise RuntimeError("a partitioned sampler serves one process; share a plain one")
        return super().share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray delivers arrays read-only.
        own = {"_active": state["_active"].copy(), "_frozen": 0, "_room": _room_for(0)}
        super().__setstate__(state | own)


def _room_for(count: int) -> Tensor:
    """Room for a batch's random numbers. A new tensor costs more than filling a small one."""
    with torch.inference_mode(False):  # Or it could be filled in that mode alone.
        return torch.empty(count, dtype=torch.float64, device=CPU)


def _unravel(index: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    """`torch.unravel_index` without its copy of the shape to the device."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index = index // size
    return (index, *reversed(coordinates))
