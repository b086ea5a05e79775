"""Rows, buffers, and the sampling rule in NumPy."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer, RecencyWriter

ALPHA, BETA, TAU, EPS = 0.7, 0.5, 0.1, 1e-8
BUFFERS = {
    "plain": ReplayBuffer,
    "tensordict": TensorDictReplayBuffer,
    "tensordict+writer": lambda **kwargs: TensorDictReplayBuffer(writer=RecencyWriter(), **kwargs),
    "recency": RecencyReplayBuffer,
}


def rows(groups, **more):
    """A transition for each number. Equal numbers make alike rows."""
    groups = torch.as_tensor(groups)
    data = {"observation": torch.stack([groups // 2, groups * 0], -1).float(), "action": groups % 2}
    return TensorDict(data | {"next": {"reward": groups[..., None].float()}} | more, groups.shape)


def groups_of(data):
    return (data["observation"][..., 0] * 2 + data["action"]).long().cpu()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def new_sampler(capacity=8, make=RecencyPrioritizedSampler, **options):
    return make(capacity, ALPHA, BETA, **{"tau": TAU} | options)


def new_buffer(kind="recency", capacity=8, make=None, **options):
    """`make` is the `make_sampler` fixture, where the store matters."""
    options.setdefault(
        "storage", LazyTensorStorage(capacity, device=make.device if make else "cpu")
    )
    options.setdefault("sampler", new_sampler(capacity, make or RecencyPrioritizedSampler))
    options.setdefault("generator", seeded())
    return BUFFERS[kind](**options)


def numbers(values):
    return torch.as_tensor(values).cpu().reshape(-1).numpy()


class Model:
    def __init__(self, capacity=8, alpha=ALPHA, tau=TAU):
        self.alpha, self.tau, self.largest = alpha, tau, 1.0
        self.group = np.full(capacity, -1)
        self.priority, self.count, self.decay = np.zeros((3, capacity))

    def write(self, slots, groups):
        for slot, group in zip(numbers(slots), numbers(groups), strict=True):
            if slot >= 0:
                self.group[slot], self.priority[slot] = group, self.largest
                self.count[slot] = self.decay[slot] = 0

    def draw(self, slots):
        """Returns the importance weights."""
        assert (self.group[numbers(slots)] >= 0).all()
        similar = (self.group[:, None] == self.group[numbers(slots)]).sum(1)
        self.count += similar
        self.decay += self.tau * similar
        weights = (self.priority[numbers(slots)] + EPS) ** (-self.alpha * BETA)
        return weights / weights.max()

    def update(self, slots, priorities):
        for slot, priority in zip(numbers(slots), numbers(priorities), strict=True):
            self.priority[slot], self.largest = priority, max(self.largest, priority)

    def check(self, sampler):
        weights = np.exp(-self.decay) * (self.priority + EPS) ** self.alpha * (self.group >= 0)
        np.testing.assert_allclose(numbers(sampler.probabilities()), weights / weights.sum(), 1e-6)
        np.testing.assert_array_equal(numbers(sampler.counts()), self.count)


def exercise(buffer, model, steps=6, make=rows, read=groups_of, sampler=None):
    """Write, draw and update, holding the buffer to the model after each."""
    random, sampler = np.random.default_rng(1), sampler or buffer.sampler
    for step in range(steps):
        groups = torch.tensor(random.integers(0, 4, 3))
        if step % 3 == 1:
            model.write(buffer.add(make(groups[0])), groups[0])
        else:
            model.write(buffer.extend(make(groups)), groups)
        batch, info = buffer.sample(5, return_info=True)
        np.testing.assert_array_equal(numbers(read(batch)), model.group[numbers(info["index"])])
        np.testing.assert_allclose(
            numbers(info["priority_weight"]), model.draw(info["index"]), 1e-5
        )
        priorities = torch.tensor(random.random(5) * 3)
        buffer.update_priority(info["index"], priorities)
        model.update(info["index"], priorities)
        model.check(sampler)


def observed(buffer):
    """All that a refused call must leave as it was."""
    stored = groups_of(buffer[:]).tolist() if len(buffer) else []
    sampler = buffer.sampler
    return stored, buffer.write_count, sampler.probabilities().tolist(), sampler.counts().tolist()
