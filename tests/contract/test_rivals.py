"""The rivals' draws against their published formulas, under every writer."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from rb_torchrl import RecencyReplayBuffer, RecencyWriter
from rb_torchrl.rivals import CombinedSampler, CuriousSampler, GeometricSampler, UniformSampler
from tests.contract.parts import seeded
from tests.contract.test_saving import every_route, run

CAPACITY = 20
WRITERS = [
    TensorDictRoundRobinWriter,
    RecencyWriter,
    partial(TensorDictMaxValueWriter, rank_key="rank"),
]
# Each with the weight of a row, by its age.
BY_AGE = {
    "uniform": (UniformSampler, lambda age: age * 0 + 1.0),
    "short": (partial(UniformSampler, window=5), lambda age: 1.0 * (age < 5)),
    "geometric": (GeometricSampler, lambda age: 0.5 ** (age / 2)),
    "truncated": (
        partial(GeometricSampler, half_life=7, window=9),
        lambda age: 0.5 ** (age / 7) * (age < 9),
    ),
}
every_writer = pytest.mark.parametrize("writer", WRITERS)
both_buffers = pytest.mark.parametrize("kind", [TensorDictReplayBuffer, RecencyReplayBuffer])


def single(sampler, kind=RecencyReplayBuffer, writer=None):
    storage = LazyTensorStorage(sampler.max_size)
    return kind(storage=storage, sampler=sampler, writer=writer, generator=seeded())


def write_some(buffer, rng):
    """One row or a few. Returns the slots that were written, in order."""
    count = int(rng.integers(1, 4))
    rows = TensorDict({"rank": rng.random(count) + buffer.write_count / 20}, [count])
    slots = buffer.add(rows[0]) if count == 1 else buffer.extend(rows)
    return [slot for slot in np.ravel(-1 if slots is None else slots).tolist() if slot >= 0]


def assert_draws(buffer, weights):
    np.testing.assert_allclose(buffer.sampler.probabilities(), weights / weights.sum(), 1e-6)
    with buffer.sampler.frozen():
        batch = buffer.sample(20_000)
    counts, expected = np.bincount(batch["index"], minlength=CAPACITY), weights / weights.sum()
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(counts / 20_000, expected, atol=0.015)
    assert (batch["priority_weight"] == 1).all()


@both_buffers
@every_writer
@pytest.mark.parametrize("rival", BY_AGE)
def test_draws_follow_a_rows_age(rival, writer, kind):
    make, weight = BY_AGE[rival]
    buffer, rng = single(make(CAPACITY), kind, writer), np.random.default_rng(0)
    ages = np.full(CAPACITY, np.inf)
    for step in range(40):
        for slot in write_some(buffer, rng):
            ages += 1
            ages[slot] = 0
        if step % 8 == 3:
            assert_draws(buffer, np.where(ages < np.inf, weight(ages.clip(max=999)), 0))


def test_geometric_weights_survive_thousands_of_half_lives():
    buffer = single(GeometricSampler(CAPACITY, half_life=0.5))
    for _ in range(30):
        buffer.extend(TensorDict({"x": torch.zeros(100)}, [100]))
        buffer.sample(1)
    assert_draws(buffer, 4.0 ** np.arange(CAPACITY))
    np.testing.assert_allclose(buffer.sampler.decay(), np.log(4) * np.arange(20)[::-1], atol=1e-9)


@both_buffers
@every_writer
def test_the_newest_row_is_in_every_combined_batch(writer, kind):
    buffer, rng = single(CombinedSampler(CAPACITY), kind, writer), np.random.default_rng(1)
    draws, newest, others = np.zeros(CAPACITY), None, []
    for _ in range(60):
        for newest in write_some(buffer, rng):
            draws[newest] = 0
        index = buffer.sample(4)["index"].numpy()
        np.add.at(draws, index, 1)
        assert index[0] == newest
        others += list(index[1:] == newest)
    assert np.mean(others) < 0.2
    np.testing.assert_array_equal(buffer.sampler.counts(), draws)


@both_buffers
@every_writer
def test_curious_replay_follows_its_formula_through_repeats_and_overwrites(writer, kind):
    buffer = single(CuriousSampler(CAPACITY, bonus=30, decay_rate=0.4), kind, writer)
    replays, losses, rng = np.zeros(CAPACITY), np.ones(CAPACITY), np.random.default_rng(2)
    for _ in range(50):
        slots = write_some(buffer, rng)
        replays[slots], losses[slots] = 0, 1
        index, errors = buffer.sample(8)["index"], rng.exponential(size=8)
        buffer.update_priority(index, torch.from_numpy(errors))
        for slot, error in zip(index.tolist(), errors, strict=True):
            replays[slot], losses[slot] = replays[slot] + 1, error
    with pytest.raises(ValueError, match="nan"):
        buffer.update_priority(torch.tensor([0, 1]), torch.tensor([5, np.nan]))
    assert_draws(buffer, 30 * 0.4**replays + (losses + 0.01) ** 0.7)


def test_each_run_of_a_population_has_its_own_settings():
    sampler = GeometricSampler(3 * CAPACITY, window=[1000, 5, 1000], half_life=[0, 0, 2])
    sampler.partition(range(3))
    buffer = RecencyReplayBuffer(storage=LazyTensorStorage(3 * CAPACITY), sampler=sampler)
    for time in range(47):
        buffer.extend(TensorDict({"time": [time] * 3, "run": [0, 1, 2]}, [3]))
    batch, ages = buffer.sample(3 * 20_000).view(3, -1), np.arange(CAPACITY)
    for number, weights in enumerate((ages * 0 + 1, ages < 5, 0.5 ** (ages / 2))):
        assert (batch["run"][number] == number).all()
        shares = np.bincount(46 - batch["time"][number], minlength=CAPACITY) / 20_000
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.015)


@every_route
@both_buffers
@pytest.mark.parametrize("rival", [CombinedSampler, CuriousSampler, BY_AGE["truncated"][0]])
def test_a_saved_rival_goes_on_as_its_twin(route, kind, rival, tmp_path):
    def build():
        return single(rival(12), kind)

    buffer, twin = build(), build()
    for one in (buffer, twin):
        run(one, 5)
        setattr(one.sampler, one.sampler.SETTINGS[0], 7)
    assert run(route(buffer, build, tmp_path), 6) == run(twin, 6)


def test_the_default_half_life_does_not_depend_on_the_other_runs():
    (sampler := GeometricSampler(3 * CAPACITY)).partition(range(3))
    assert sampler.half_life == GeometricSampler(CAPACITY).half_life == 2


def test_another_samplers_state_is_refused():
    with pytest.raises(ValueError, match="sampler=CuriousSampler"):
        GeometricSampler(8).load_state_dict(CuriousSampler(8).state_dict())


@pytest.mark.parametrize(
    ("rival", "name", "value"),
    [
        (CombinedSampler, "window", 0),
        (GeometricSampler, "half_life", np.nan),
        (CuriousSampler, "decay_rate", 1.5),
    ],
)
def test_a_bad_setting_is_named(rival, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value}"):
        rival(CAPACITY, **{name: value})
