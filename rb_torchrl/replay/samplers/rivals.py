"""Other replay methods for a world that changes, on the same base as the recency sampler.

Every setting is one number, or one for each run of a population. No rival has importance weights:
"priority_weight" is always 1.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Storage

from rb_torchrl.replay.concurrency.interrupts import whole
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.inputs import LARGEST_CAPACITY, PerRun
from rb_torchrl.replay.samplers.base import BaseSampler, Setting
from rb_torchrl.replay.stores.by_age import weigh_by_age
from rb_torchrl.replay.stores.flat import FlatStore

# The least and the most that each setting may be. The others may be anything from 0 up.
RANGES = {"window": (1, math.inf), "decay_rate": (0, 1)}


class _Arrays(Shareable):
    """A rival's own arrays, as attributes."""


class Rival(BaseSampler):
    """Keeps its settings itself, and its weights on the CPU wherever the rows are."""

    store: FlatStore

    def __init__(self, max_capacity: int, settings: dict[str, Any]) -> None:
        super().__init__(max_capacity, settings, device="cpu")

    def checked(self, name: str, value: Any, partitions: int | None = None) -> np.ndarray:
        values, (least, most) = (
            super().checked(name, value, partitions),
            RANGES.get(name, (0, math.inf)),
        )
        if not ((least <= values) & (values <= most)).all():
            raise ValueError(f"{name} must be from {least} to {most}, got {value}")
        return values

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        super().start(partitions, settings)
        self.own: Any = _Arrays()
        for name, value in settings.items():
            setattr(self.own, name, np.full(partitions, self.checked(name, value)))

    def setting(self, name: str) -> list[float]:
        return getattr(self.own, name).tolist()

    @whole
    def assign(self, name: str, value: Any) -> None:
        getattr(self.own, name)[:] = self.checked(name, value, self.store.partitions.count)
        for partition in self.store.partitions:
            self.weigh(self.store.slots(partition))

    def weigh(self, slots: np.ndarray) -> None:
        """Give filled slots the weights that they should have now."""
        raise NotImplementedError

    @whole
    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for partition in self.store.partitions if state.get("migrated") else ():
            self.adopt(partition)

    def adopt(self, partition: int) -> None:
        """Complete a partition that was loaded from format 1."""
        self.weigh(self.store.slots(partition))


class UniformSampler(Rival):
    """Uniform replay over the newest rows, as from a short first-in-first-out buffer.

    Args:
        max_capacity: The most rows that the storage holds.
        window: Only rows among this many latest writes are drawn. At the storage's size or more,
            every stored row is.
    """

    SETTINGS: tuple[str, ...] = ("window",)
    window = Setting()

    def __init__(self, max_capacity: int, window: PerRun = LARGEST_CAPACITY) -> None:
        super().__init__(max_capacity, {"window": window})

    def log_growths(self) -> np.ndarray:
        """By how much, in logs, a row of each run outweighs the one written just before it."""
        return np.zeros(self.store.partitions.count)

    def _weigh_by_age(self, slots: np.ndarray) -> bool:
        store = self.store
        return weigh_by_age(store.places, store.serial, slots, self.own.window, self.log_growths())

    def weigh(self, slots: np.ndarray) -> None:
        self._weigh_by_age(slots)

    @whole
    def commit(self, storage: Storage, slots: np.ndarray, prepared: None) -> None:
        self.store.write(slots, None)
        if not self._weigh_by_age(slots):  # The rows that left the window could be anywhere.
            for partition, _ in self.store.partitions.split(slots):
                self.weigh(self.store.slots(partition))

    def prioritise(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        """Priorities play no part."""

    def column(self, name: str, partition: int) -> Tensor:
        values = super().column(name, partition)
        if name == "decay":
            values += self.log_growths()[partition] * self.store.writes[partition]
        return values


class CombinedSampler(UniformSampler):
    """Combined experience replay (Zhang and Sutton, 2017): the newest row is in every batch.

    `probabilities()` describes the other draws, which are uniform.

    Args:
        max_capacity: The most rows that the storage holds.
        window: As in `UniformSampler`.
        newest: How many draws of each batch are the newest row.
    """

    SETTINGS = ("window", "newest")
    newest = Setting()

    def __init__(
        self, max_capacity: int, window: PerRun = LARGEST_CAPACITY, newest: PerRun = 1
    ) -> None:
        Rival.__init__(self, max_capacity, {"window": window, "newest": newest})

    @whole
    def draw(self, storage: Storage, uniforms: Tensor, count: bool) -> tuple[Tensor, Tensor]:
        store, active = self.store, self.active[:, None]
        slots, weights = store.draw(self.active, uniforms, False, self.dtype)
        shares = slots.numpy().reshape(len(active), -1)
        newest = store.partitions.slots(active, store.tally["newest"][active])
        np.copyto(shares, newest, where=np.arange(shares.shape[1]) < self.own.newest[active])
        if count:
            store.count_draws(slots)
        return slots, weights


class GeometricSampler(UniformSampler):
    """Truncated geometric replay: a row with `age` writes after it weighs 2 ** (-age / half_life).

    Args:
        max_capacity: The most rows that the storage holds.
        half_life: The age at which a row's weight has halved; 0 weighs all rows alike. By default,
            a tenth of a run's capacity.
        window: As in `UniformSampler`.
    """

    SETTINGS = ("window", "half_life")
    half_life = Setting()

    def __init__(
        self,
        max_capacity: int,
        half_life: float | Sequence[float] | None = None,
        window: PerRun = LARGEST_CAPACITY,
    ) -> None:
        self._by_capacity = half_life is None
        settings = {"window": window, "half_life": 0 if half_life is None else half_life}
        Rival.__init__(self, max_capacity, settings)

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        default = {"half_life": self.max_size / partitions / 10} if self._by_capacity else {}
        super().start(partitions, settings | default)

    def log_growths(self) -> np.ndarray:
        half_life = self.own.half_life
        # Below a hundredth of a row, only the newest row is drawn anyway.
        return (half_life > 0) * math.log(2) / np.maximum(half_life, 0.01)


class CuriousSampler(Rival):
    """Curious Replay (Kauvar et al., 2023): `bonus * decay_rate ** replays + (loss + 0.01) ** 0.7`.

    A row's replays are its draws. Its loss is the priority that it is given, and 1 until then.

    Args:
        max_capacity: The most rows that the storage holds.
        bonus: The weight of not having been replayed.
        decay_rate: The share of it that each replay leaves.
    """

    SETTINGS = ("bonus", "decay_rate")
    bonus, decay_rate = Setting(), Setting()

    def __init__(self, max_capacity: int, bonus: PerRun = 1e4, decay_rate: PerRun = 0.7) -> None:
        super().__init__(max_capacity, {"bonus": bonus, "decay_rate": decay_rate})

    def rule(self, partitions: int, settings: dict[str, Any]) -> np.ndarray:
        rule = super().rule(partitions, settings)
        rule["alpha"] = 1  # The store's priority is the whole weight.
        return rule

    @property
    def default_priority(self) -> float:
        return 1.0

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        super().start(partitions, settings)
        self._make_room()

    def replace_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> None:
        super().replace_store(capacity, rule, device)
        self._make_room()

    def _make_room(self) -> None:
        """For each slot's (loss + 0.01) ** 0.7."""
        old = getattr(self.own, "surprise", np.zeros(0))
        self.own.surprise = np.pad(old, (0, len(self.store.serial) - len(old)))

    def saved_arrays(self) -> dict[str, np.ndarray]:
        return super().saved_arrays() | {"surprise": self.own.surprise}

    def _novelty(self, slots: np.ndarray) -> np.ndarray:
        owners = self.store.partitions.of(slots)
        return self.own.bonus[owners] * self.own.decay_rate[owners] ** self.store.draws_of(slots)

    def weigh(self, slots: np.ndarray) -> None:
        self.store.refresh(slots, self._novelty(slots) + self.own.surprise[slots])

    def adopt(self, partition: int) -> None:
        slots, weights = self.store.slots(partition), self.store.column("priority", partition)
        self.own.surprise[slots] = (weights.numpy() - self._novelty(slots)).clip(0)

    def _set_losses(self, slots: np.ndarray, losses: Any) -> None:
        self.own.surprise[slots] = (np.asarray(losses, np.float64) + 0.01) ** 0.7
        self.weigh(slots)

    @whole
    def commit(self, storage: Storage, slots: np.ndarray, prepared: None) -> None:
        self.store.write(slots, None)
        self._set_losses(slots, self.default_priority)

    @whole
    def draw(self, storage: Storage, uniforms: Tensor, count: bool) -> tuple[Tensor, Tensor]:
        slots, weights = super().draw(storage, uniforms, count)
        self.weigh(slots.numpy())
        return slots, weights

    @whole
    def count_draws(self, storage: Storage, slots: Tensor) -> None:
        super().count_draws(storage, slots)
        self.weigh(slots.numpy(force=True))

    @whole
    def prioritise(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        # The store checks the losses and drops the late ones. Its weights are then set anew.
        self.store.update(slots, priorities, serials)
        index = slots.numpy(force=True).ravel()
        taken = index != -1
        if serials is not None:
            taken &= self.store.serial[index] == serials.numpy(force=True)
        self._set_losses(index[taken], priorities.numpy(force=True).ravel()[taken])
