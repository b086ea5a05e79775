"""Long runs under "cosine", in which faded rows sleep, against the rule written out in NumPy."""

import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ListStorage

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer
from rb_torchrl.replay.rows.cosine_cpu import Cosine


def rows(observation, action):
    return TensorDict(observation=observation, action=action, batch_size=len(action))


def new_buffer(size, storage=LazyTensorStorage, **options):
    sampler = RecencyPrioritizedSampler(size, 1.0, 0.5, eps=0, similarity="cosine", **options)
    generator = torch.Generator().manual_seed(1)
    return RecencyReplayBuffer(storage=storage(size), sampler=sampler, generator=generator)


class Twins:
    """A buffer, and the rule applied to every row after every draw."""

    def __init__(self, size, **options):
        self.buffer = new_buffer(size, **options)
        self.sampler, self.numbers = self.buffer.sampler, torch.Generator().manual_seed(1)
        self.rng, self.largest, self.state = np.random.default_rng(0), 1.0, np.zeros((size, 3))
        self.action, self.priority, self.count, self.decay = np.zeros((4, size))
        self.write(size)

    def write(self, count=1, slots=None):
        state, action = self.rng.normal(0.5, size=(count, 3)), self.rng.integers(2, size=count)
        if slots is None:
            slots = self.buffer.extend(rows(state, action)).numpy()
        else:
            self.buffer[slots] = rows(state, action)
        self.state[slots], self.action[slots], self.priority[slots] = state, action, self.largest
        self.count[slots] = self.decay[slots] = 0

    def draw(self, count=16):
        floor = np.log(self.sampler.min_weight) if self.sampler.min_weight else -np.inf
        weights = np.maximum(np.log(self.priority) - self.decay, floor)
        uniforms = torch.rand(count, dtype=torch.float64, generator=self.numbers)
        drawn = softmax(weights).cumsum().searchsorted(uniforms.numpy())
        assert self.buffer.sample(count)["index"].tolist() == drawn.tolist()
        cosines = (1 - cdist(self.state[drawn], self.state, "cosine")).clip(0)
        added = (cosines * (self.action[drawn, None] == self.action)).sum(0)
        self.count, self.decay = self.count + added, self.decay + self.sampler.tau * added
        return drawn

    def run(self, steps, written=1):
        for _ in range(steps):
            if written:
                self.write(written)
            drawn = self.draw()
        return drawn

    def update(self, slot, priority):
        self.priority[slot], self.largest = priority, max(self.largest, priority)
        self.buffer.update_priority(torch.tensor([slot]), np.array([priority]))

    def check(self, sampler=None):
        sampler = sampler or self.sampler
        np.testing.assert_allclose(sampler.counts(), self.count, rtol=1e-11, atol=1e-11)
        np.testing.assert_allclose(sampler.decay(), self.decay, rtol=1e-11, atol=1e-11)


def overwrite_drawn_rows(twins):
    drawn = np.unique(twins.run(4))
    twins.write(len(drawn), drawn)


def raise_an_old_rows_priority(twins):
    twins.update(twins.decay.argmax(), np.exp(twins.decay.max() + 3))


def stop_writing(twins):
    twins.run(60, written=0)


def change_tau(twins):
    twins.sampler.tau = 0.1


def change_the_floor(twins):
    twins.sampler.min_weight = 0.0 if twins.sampler.min_weight else 1e-3


def mark_a_change(twins):
    twins.sampler.mark_change()
    twins.decay += np.log(4 * len(twins.decay))


def restore_an_old_row(twins):
    slot = twins.decay.argmax(keepdims=True)
    twins.sampler.store.set_decay(slot, np.zeros(1))
    twins.decay[slot] = 0


def copy_it(twins):
    twins.check(copy.deepcopy(twins.sampler))


def go_back_to_a_save(twins):
    state = twins.buffer.state_dict()
    for _ in range(5):
        twins.buffer.sample(16)
    twins.buffer.load_state_dict(state)


def share_it(twins):
    twins.sampler.share_memory_()


@pytest.mark.parametrize("min_weight", [0.0, 1e-4])
@pytest.mark.parametrize(
    "event",
    [
        overwrite_drawn_rows,
        raise_an_old_rows_priority,
        stop_writing,
        change_tau,
        change_the_floor,
        mark_a_change,
        restore_an_old_row,
        copy_it,
        go_back_to_a_save,
        share_it,
    ],
)
def test_sleeping_rows_change_no_draw_and_miss_no_count(event, min_weight):
    twins = Twins(600, tau=1.0, min_weight=min_weight)
    twins.run(40)
    assert twins.sampler.store.awake.mean() < 0.5
    event(twins)
    twins.run(10)
    twins.check()


def test_the_work_does_not_grow_with_the_faded_rows(monkeypatch):
    compared, summed = [], Cosine.summed

    def counting(self, draws, slots, keys):
        compared.append(len(slots) * len(draws.keys))
        return summed(self, draws, slots, keys)

    twins = Twins(1500, tau=0.5)
    twins.run(120)
    monkeypatch.setattr(Cosine, "summed", counting)
    twins.run(300)
    assert max(map(len, twins.sampler.store.missed)) < 256
    twins.check()
    assert sum(compared) < 300 * 16 * 1500 / 5


def test_a_batch_of_more_rows_than_a_tile_and_a_list_of_rows():
    for twins, batch in (Twins(900, tau=0.1), 900), (Twins(20, tau=0.1, storage=ListStorage), 9):
        twins.draw(batch)
        twins.check()


def test_rows_with_no_direction_are_similar_only_to_each_other():
    states = torch.tensor([[0, 0], [torch.nan, 1], [torch.inf, 1], [1, 0], [2, 0]])
    (buffer := new_buffer(5, tau=0.0)).extend(rows(states, torch.zeros(5, dtype=torch.long)))
    without = int((buffer.sample(50)["index"] < 3).sum())
    assert buffer.sampler.counts().tolist() == [without] * 3 + [50 - without] * 2


def test_each_run_of_a_population_draws_as_it_would_alone():
    data = rows(np.random.default_rng(0).normal(1, size=(240, 3)), np.zeros(240, int))

    def counts(seeds, data):
        buffer = new_buffer(100 * len(seeds), tau=1.0)
        buffer.sampler.partition(seeds)
        for part in data.split(len(seeds)):
            buffer.extend(part)
            buffer.sample(8 * len(seeds))
        return buffer.sampler.counts(len(seeds) - 1)

    assert torch.equal(counts([3, 4], data), counts([4], data[1::2]))
