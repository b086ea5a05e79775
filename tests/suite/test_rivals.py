"""The rivals' draws against their published formulas."""

import numpy as np
import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from benchmarks.rivals import ByAge, CuriousReplay
from rb_torchrl import RecencyReplayBuffer

CAPACITY = 20


def buffer_of(kind, runs, **settings):
    sampler = kind(runs * CAPACITY, **settings)
    sampler.partition(range(runs))
    return RecencyReplayBuffer(storage=LazyTensorStorage(runs * CAPACITY), sampler=sampler)


def write(buffer, times):
    runs = torch.from_numpy(buffer.sampler.active)
    for time in times:
        buffer.extend(TensorDict({"time": torch.full_like(runs, time), "run": runs}, [len(runs)]))


@pytest.mark.parametrize("written", [13, 47])
def test_each_run_draws_by_its_own_formula(written):
    buffer = buffer_of(ByAge, 3, window=[1000, 5, 1000], half_life=[0, 0, CAPACITY / 10])
    write(buffer, range(written))
    batch = buffer.sample(3 * 40_000).view(3, -1)
    stored = np.arange(max(written - CAPACITY, 0), written)
    uniform, fifo = np.ones(len(stored)), stored >= written - 5
    geometric = 2 ** (10 * np.arange(len(stored)) / CAPACITY)
    for run, weights in enumerate((uniform, fifo, geometric)):
        assert (batch["run"][run] == run).all()
        counts = np.bincount(batch["time"][run], minlength=written)[stored][weights > 0]
        expected = 40_000 * weights[weights > 0] / weights.sum()
        assert stats.chisquare(counts, expected).pvalue > 0.001
    assert (batch["priority_weight"] == 1).all()


def test_cer_has_the_newest_row_of_its_own_run_in_every_batch():
    buffer = buffer_of(ByAge, 3, newest=[0, 0, 1])
    write(buffer, range(9))
    buffer.sampler.active = [2, 0]
    write(buffer, range(9, 31))
    times = torch.stack([buffer.sample(8)["time"].view(2, 4) for _ in range(50)])
    assert (times[:, 0, 0] == 30).all()
    assert (times[:, 0, 1:] == 30).float().mean() < 0.2
    assert (times[:, 1] == 30).float().mean() < 0.2


def test_curious_replay_follows_its_formula_through_repeats_and_overwrites():
    bonus, decay = np.array([1e4, 3.0]), np.array([0.7, 0.4])
    buffer = buffer_of(CuriousReplay, 2, bonus=bonus.tolist(), decay=decay.tolist())
    replays, losses = np.zeros((CAPACITY, 2)), np.ones((CAPACITY, 2))
    rng = np.random.default_rng(0)
    for time in range(50):
        write(buffer, [time])
        replays[time % CAPACITY], losses[time % CAPACITY] = 0, 1
        batch, errors = buffer.sample(8), rng.exponential(size=8)
        assert (batch["priority_weight"] == 1).all()
        buffer.update_priority(batch["index"], torch.from_numpy(errors))
        for slot, error in zip(batch["index"].tolist(), errors, strict=True):
            replays[divmod(slot, 2)] += 1
            losses[divmod(slot, 2)] = error
    weights = bonus * decay**replays + (losses + 0.01) ** 0.7
    found = buffer.sampler.probabilities().view(CAPACITY, 2)
    np.testing.assert_allclose(found, weights / weights.sum(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(ByAge, "window", 0), (ByAge, "half_life", np.nan), (CuriousReplay, "decay", 1.5)],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value}"):
        kind(CAPACITY, **{name: value})
