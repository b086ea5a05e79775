"""Replay methods that the product does not offer, as samplers that `SarsaModule` can load.

Every setting is one number, or one for each run. Neither method has importance weights.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Storage

from rb_torchrl.replay.sampler import PerRun, RecencyPrioritizedSampler


def _per_run(name: str, value: PerRun, low: float, high: float = math.inf) -> np.ndarray:
    values = np.array(value, np.float64, ndmin=1)
    if not ((low <= values) & (values <= high)).all():
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return values


def _of(values: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    return values if len(values) == 1 else values[partitions]


class ByAge(RecencyPrioritizedSampler):
    """Draws by a row's age alone, from a storage that is overwritten oldest first.

    Of the `window` newest rows, one with `age` rows after it has weight 2 ** (-age / half_life).
    So runs with uniform replay, a small FIFO, CER and truncated geometric replay can share one
    population, which a capacity for each would not allow.

    Args:
        max_capacity: The most rows that the storage holds.
        window: How many of the newest rows can be drawn: the size of a FIFO buffer.
        half_life: The age at which a row's weight has halved. 0 weighs all rows alike.
        newest: How many draws of each batch are the newest row: 1 for CER.
    """

    def __init__(
        self, max_capacity: int, window: PerRun = 1e9, half_life: PerRun = 0, newest: PerRun = 0
    ) -> None:
        super().__init__(max_capacity, alpha=0.0, beta=0.0, tau=0.0, similarity="none")
        self._window = _per_run("window", window, 1).round()
        self._newest = _per_run("newest", newest, 0)
        half_lives = _per_run("half_life", half_life, 0)
        # So slow a decay is none at all in float64, and needs no second formula.
        self._rate = math.log(2) / np.where(half_lives > 0, half_lives, 1e30)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        self._follow(storage)
        self._check_draw(batch_size)
        store, runs = self._ledger.store, self.active[:, None]
        uniforms = self._uniforms(batch_size, torch.device("cpu")).numpy().reshape(len(runs), -1)
        window, rate = np.minimum(_of(self._window, runs), store.filled[runs]), self._rate
        ages = -np.log1p(uniforms * np.expm1(-_of(rate, runs) * window)) / _of(rate, runs)
        ages = np.minimum(ages, window - 1).astype(np.int64)
        ages *= np.arange(ages.shape[1]) >= _of(self._newest, runs)
        rows = (store.writes[runs] - 1 - ages) % store.capacity
        index = torch.from_numpy((rows * store.partitions + runs).ravel())
        weights = torch.ones(batch_size)
        return index, {"priority_weight": weights, "write_stamp": store.write_stamps(index)}

    def update_priority(self, *args: Any, **kwargs: Any) -> None:
        """Priorities play no part."""


class CuriousReplay(RecencyPrioritizedSampler):
    """Weight `bonus * decay ** replays + (loss + 0.01) ** 0.7`, the loss being |TD error|.

    A new row counts as one with no replays and a loss of 1. The defaults are the published ones.

    Args:
        max_capacity: The most rows that the storage holds.
        bonus: The weight of not having been replayed.
        decay: The share of it that each replay leaves.
    """

    def __init__(self, max_capacity: int, bonus: PerRun = 1e4, decay: PerRun = 0.7) -> None:
        super().__init__(max_capacity, alpha=1.0, beta=0.0, eps=0.0, tau=0.0, similarity="none")
        self._bonus, self._decay = _per_run("bonus", bonus, 0), _per_run("decay", decay, 0, 1)
        self._replays = np.zeros(max_capacity, np.int64)

    def _record(self, storage: Storage, slots: np.ndarray, *args: Any) -> None:
        super()._record(storage, slots, *args)
        self._replays[slots] = 0
        self._weigh(slots, np.ones(len(slots)))

    def update_priority(self, index: Tensor, priority: Tensor, **_: Any) -> None:
        """Count one replay for each entry of `index`, whose loss was `priority`."""
        slots = index.numpy()
        np.add.at(self._replays, slots, 1)
        self._weigh(slots, priority.numpy(force=True).astype(np.float64))

    def _weigh(self, slots: np.ndarray, losses: np.ndarray) -> None:
        runs = slots % self._ledger.store.partitions
        novelty = _of(self._bonus, runs) * _of(self._decay, runs) ** self._replays[slots]
        weights = novelty + (losses + 0.01) ** 0.7
        super().update_priority(torch.from_numpy(slots), torch.from_numpy(weights))

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | {"replays": self._replays}
