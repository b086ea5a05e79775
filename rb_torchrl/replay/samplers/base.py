"""What all samplers here share: one way in for rows, draws from a weight store, and saving."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Storage

from rb_torchrl.replay import inputs
from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.devices import CPU, gpu_of
from rb_torchrl.replay.inputs import FLOATS
from rb_torchrl.replay.private import eagerly, under_compile
from rb_torchrl.replay.samplers import sequences
from rb_torchrl.replay.samplers.sharing import SharedPath
from rb_torchrl.replay.saving import files, sampler_state
from rb_torchrl.replay.stores.base import NEVER, RULE
from rb_torchrl.streams import Streams


class Setting:
    """A number that can be assigned at any time. It reads as a list where partitions differ."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        if sampler is None:
            return self
        values = sampler.setting(self.name)
        return values if isinstance(values, str) or len(set(values)) > 1 else values[0]

    def __set__(self, sampler: Any, value: Any) -> None:
        with sampler.lock:
            sampler.assign(self.name, value)


class BaseSampler(SharedPath):
    """A subclass says what a write means, in `prepare` and `commit`, and names its SETTINGS."""

    SETTINGS: tuple[str, ...] = ()

    def __init__(
        self,
        max_capacity: int,
        settings: dict[str, Any],
        *,
        dtype: torch.dtype = torch.float,
        reduction: str | None = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        reduction = "max" if reduction is None else reduction  # As TorchRL's Hydra configs give it.
        inputs.choice("dtype", dtype, FLOATS)
        inputs.choice("reduction", reduction, ("max", "min", "mean", "median", "sum"))
        super().__init__(max_capacity, max_priority_within_buffer, device)
        self.dtype, self.reduction = dtype, reduction
        self.streams: Streams | None = None
        # Whether a drawn index carries its rows' serials, by which late priorities are told.
        self.stamps_draws = False
        self._frozen, self._uniform_buffer = 0, _room_for(0)
        self.start(max(len(self.checked(*item)) for item in settings.items()), settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.SETTINGS)
        return f"{type(self).__name__}({settings})"

    # Settings

    def checked(self, name: str, value: Any, partitions: int | None = None) -> np.ndarray:
        return inputs.setting(name, value, partitions)

    def setting(self, name: str) -> list[float] | str:
        return self.store.rule[name].tolist()

    @whole
    def assign(self, name: str, value: Any) -> None:
        self.store.assign(name, self.checked(name, value, self.store.partitions.count))

    def rule(self, partitions: int, settings: dict[str, Any]) -> np.ndarray:
        """The store's rule, for these settings."""
        return np.zeros(partitions, RULE)

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        """Build everything that there is one of for each partition."""
        for name, value in settings.items():
            self.checked(name, value, partitions)
        if self.max_size % partitions:
            raise ValueError(
                f"max_capacity={self.max_size} must be a multiple of the {partitions} runs"
            )
        rule = self.rule(partitions, settings)
        self.store = self.new_store(
            self.max_size // partitions, rule, gpu_of(self.wanted_device) or CPU
        )
        self._active = np.arange(partitions)

    @property
    def device(self) -> torch.device:
        return self.store.device

    @property
    def default_priority(self) -> float | Tensor:
        return self.store.max_priority(0)

    # Partitions

    @whole
    def partition(self, seeds: Sequence[int]) -> None:
        """Serve `len(seeds)` independent runs: slot `i` belongs to run `i % len(seeds)`.

        Each has its own weights, groups and random stream. Call this before the first write.
        """
        if self.store.filled.any() or self.shared:
            raise RuntimeError("partition() must come before the sampler is written to or shared")
        self.start(len(seeds), {name: getattr(self, name) for name in self.SETTINGS})
        self.streams = Streams(seeds, "replay")

    @property
    def active(self) -> np.ndarray:
        """The partitions that are drawn from and written to, in equal shares and in this order."""
        return self._active

    @active.setter
    def active(self, partitions: Sequence[int]) -> None:
        self._active = self.store.partitions.chosen(partitions)

    # Drawing and updating

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        if under_compile():
            return eagerly(self.sample, storage, batch_size)
        with self.lock:
            if not self.follow(storage) or batch_size < 1 or self.store.partitions.count > 1:
                self._check_draw(batch_size)
            unit = sequences.unit_of(self.buffer(), storage)
            count = not self._frozen
            slots, weights = self.draw(storage, self.uniforms(batch_size), count and not unit)
            index = slots if storage.ndim == 1 else unravel(slots, storage.shape)
            if unit and count:
                self.count_draws(
                    storage, sequences.rows_around(unit, index, storage).to(self.device)
                )
            if self.stamps_draws:
                first: Any = slots if index is slots else index[0]
                first.write_stamp = self.store.serials_at(slots)
        return index, {"priority_weight": weights}

    def draw(self, storage: Storage, uniforms: Tensor, count: bool) -> tuple[Tensor, Tensor]:
        """A slot and an importance weight for each draw that `uniforms` are enough for."""
        return self.store.draw(self._active, uniforms, count, self.dtype)

    def count_draws(self, storage: Storage, slots: Tensor) -> None:
        """Count rows as drawn. `slots` are on the store's device."""
        self.store.count_draws(slots)

    def _check_draw(self, batch_size: int) -> None:
        if not self.store.filled[self._active].all():
            raise RuntimeError("Cannot sample from an empty storage.")
        if batch_size < 1 or batch_size % len(self._active):
            shares = f" and a multiple of {len(self._active)}" * (len(self._active) > 1)
            raise ValueError(f"batch_size must be positive{shares}, got {batch_size}")

    def uniforms(self, draws: int) -> Tensor:
        count = draws * self.store.numbers_a_draw
        if self.streams is not None:
            share = count // len(self._active)
            return torch.from_numpy(self.streams.uniform(self._active, share).reshape(-1))
        generator = self.generator
        source = self.store.device if generator is None else generator.device
        if source is not CPU and source != CPU:
            return torch.rand(count, dtype=torch.float64, generator=generator, device=source)
        if self._uniform_buffer.numel() != count:
            self._uniform_buffer = _room_for(count)
        if generator is None:
            return self._uniform_buffer.uniform_()
        return self._uniform_buffer.uniform_(generator=generator)

    def update_priority(
        self,
        index: Any,
        priority: Any,
        *,
        storage: Storage | None = None,
        write_stamp: Tensor | None = None,
    ) -> None:
        """Set priorities: all of them, or none. Rows written since `write_stamp` are skipped."""
        if under_compile():
            update = partial(self.update_priority, storage=storage, write_stamp=write_stamp)
            return eagerly(update, index, priority)
        with self.lock:
            if storage is None:
                storage = self.storage()
            if storage is not None:
                self.follow(storage)
            if not (type(index) is Tensor and index.dtype is torch.int64 and index.ndim < 2):
                index = inputs.slots(index, storage)
            if not (
                type(priority) is Tensor
                and priority.dtype in FLOATS
                and priority.shape == index.shape
                and not priority.requires_grad
            ):
                index, priority = index.reshape(-1), inputs.priorities(priority, index.numel())
            self.prioritise(index, priority, write_stamp)

    def prioritise(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        self.store.update(slots, priorities, serials)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Draws made inside this block are not counted, and fade nothing."""
        with self.lock:
            self._frozen += 1
        try:
            yield
        finally:
            with self.lock:
                self._frozen -= 1

    # Looking inside. These take in no new rows: another thread may still be writing them.

    def _by_slot(self, name: str, partition: int | None) -> Tensor:
        with self.lock:
            store = self.store
            chosen = list(store.partitions) if partition is None else [partition]
            table = torch.zeros(
                len(chosen), store.capacity, dtype=torch.float64, device=self.device
            )
            for row, own in zip(table, chosen, strict=True):
                row[: store.filled[own]] = self.column(name, own)
            return table.T.reshape(-1)

    def column(self, name: str, partition: int) -> Tensor:
        """One of the store's columns, or the "probability", of a partition's filled rows."""
        if name == "probability":
            return self.store.probabilities(partition)
        return self.store.column(name, partition)

    def probabilities(self, partition: int | None = None) -> Tensor:
        """Each slot's chance of being drawn: float64, 0 where empty. Or one partition's alone."""
        return self._by_slot("probability", partition)

    def counts(self, partition: int | None = None) -> Tensor:
        """Each slot's draws since it was written, and under a numeric tau those of similar rows."""
        return self._by_slot("count", partition)

    def decay(self, partition: int | None = None) -> Tensor:
        """Each slot's decay: its weight has been multiplied by exp(-decay)."""
        return self._by_slot("decay", partition)

    def stats(self, partition: int = 0) -> dict[str, float]:
        """Numbers for any logger, in O(N). docs/plots.md says what each one means."""
        with self.lock:
            chances, decay = self.column("probability", partition), self.column("decay", partition)
            ages = int(self.store.writes[partition]) - self.column("serial", partition)
        rows = len(chances)
        return {
            "rows": float(rows),
            "effective_sample_size": 1 / float(chances @ chances) if rows else 0.0,
            "sample_age": float(chances @ ages.double()),
            "decay": float(decay[decay < NEVER / 2].mean().nan_to_num()),
            "faded": float((decay > 1).double().mean()) if rows else 0.0,
        }

    # Saving

    def build_arguments(self) -> dict[str, Any]:
        """What must be the same in a sampler that loads this one's state."""
        return {
            "max_capacity": self.max_size,
            "sampler": type(self).__name__,
            "partitions": self.store.partitions.count,
            "max_priority_within_buffer": self.store.max_within_buffer,
        }

    def saved_arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are saved as they are, and loaded in place."""
        arrays = {name: self.store.tally[name] for name in ("writes", "draws")}
        return arrays | ({"streams": self.streams.state} if self.streams else {})

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            return sampler_state.pack(self)

    def check_state(self, state_dict: Any) -> dict[str, Any]:
        """The state in the present format. Raises unless all of it can be loaded."""
        return sampler_state.checked(self, state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.lock:
            self.restore(self.check_state(state_dict))

    @whole
    def restore(self, state: dict[str, Any]) -> None:
        """Load a state that has been checked."""
        self.clear()
        if state["slots"] > self.store.capacity:
            self.replace_store(state["slots"], self.store.rule, self.device)
        self.active = state["active"]
        for name in self.SETTINGS:
            self.assign(name, state["settings"][name])
        for name, array in self.saved_arrays().items():
            saved = state["arrays"][name].numpy(force=True)
            array[: len(saved)] = saved
        for partition, snapshot in enumerate(state["partitions"]):
            self.store.restore(partition, snapshot)
        self.detach()

    def dumps(self, path: str | Path) -> None:
        files.write(self.state_dict(), Path(path, sampler_state.FILE))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(sampler_state.read(Path(path)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray delivers arrays read-only.
        own = {"_active": state["_active"].copy(), "_frozen": 0, "_uniform_buffer": _room_for(0)}
        super().__setstate__(state | own)


def _room_for(count: int) -> Tensor:
    """Room for a batch's random numbers. A new tensor costs more than filling a small one."""
    with torch.inference_mode(False):  # Or it could be filled in that mode alone.
        return torch.empty(count, dtype=torch.float64, device=CPU)


def unravel(index: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    """`torch.unravel_index` without its copy of the shape to the device."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index = index // size
    return (index, *reversed(coordinates))
