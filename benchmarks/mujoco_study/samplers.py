"""The samplers that are compared. A name such as "short=300" gives a setting."""

from functools import partial

import numpy as np
import torch

from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.replay.stores.base import NEVER
from rb_torchrl.rivals import CuriousSampler, GeometricSampler, UniformSampler

TITLES = {
    "oracle": "oracle",
    "default": "the default",
    "unprioritized": "the default, alpha=0, beta=0",
    "short": "short buffer",
    "geometric": "geometric replay",
    "curious": "Curious Replay",
    "per": "prioritized replay",
    "uniform": "uniform replay",
}
RIVALS = ("short", "geometric", "curious", "per", "uniform")
# The sizes and the half-lives to tune over, in rows.
CANDIDATES = {
    "short": ("short=300", "short=1000", "short=3000"),
    "geometric": ("geometric=30", "geometric=100", "geometric=300", "geometric=1000"),
}
# The oracle takes a row to be of the present world if their factors differ by no more than this.
ALIKE = 0.3


class Oracle(UniformSampler):
    """Uniform over the rows of the present world. `factors` tells it each row's world."""

    def __init__(self, capacity, factors):
        super().__init__(capacity)
        self.factors, self.present = factors, 1.0

    def commit(self, storage, slots, prepared):
        super().commit(storage, slots, prepared)
        if self.present != self.factors[slots[-1]]:
            self.present, rows = self.factors[slots[-1]], np.arange(slots[-1] + 1)
            alike = abs(np.array(self.factors)[rows] - self.present) <= ALIKE
            self.store.set_decay(rows, np.where(alike, 0, NEVER))


class SeasonedCurious(CuriousSampler):
    """Curious Replay in which the first `old` rows come with the `draws` that each would have had.

    A branch's buffer is filled anew, so otherwise they would all look as new as the new ones.
    """

    def __init__(self, capacity, old, draws):
        super().__init__(capacity)
        self.old, self.draws = old, draws

    def commit(self, storage, slots, prepared):
        super().commit(storage, slots, prepared)
        if slots[0] < self.old:
            self.count_draws(storage, torch.from_numpy(slots.repeat(self.draws)))


def kind_of(name):
    return name.partition("=")[0]


def named(name, factors, draws):
    """What makes that sampler, for a branch whose rows so far have those `factors`."""
    kind, _, setting = name.partition("=")
    recency = partial(RecencyPrioritizedSampler, alpha=0.5, beta=0.5)  # The module's default.
    return {
        "default": recency,
        "unprioritized": partial(recency, alpha=0, beta=0),
        "uniform": UniformSampler,
        "per": partial(recency, tau=0, similarity="none"),
        "short": lambda capacity: UniformSampler(capacity, window=int(setting)),
        "geometric": lambda capacity: GeometricSampler(capacity, half_life=int(setting)),
        "curious": partial(SeasonedCurious, old=len(factors), draws=draws),
        "oracle": partial(Oracle, factors=factors),
    }[kind]
