"""tau="auto": it leaves a steady stream alone, and fades what a change makes wrong."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer

NOISES = {
    "none": lambda rng, n: np.zeros(n),
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "rare": lambda rng, n: rng.random(n) < 0.01,
    "coin": lambda rng, n: rng.random(n) < 0.1,
    "skewed": lambda rng, n: rng.lognormal(sigma=1.5, size=n),
}


def transitions(state, reward, next_state=None, action=None):
    state = torch.as_tensor(state)
    action = torch.zeros(len(state), dtype=torch.long) if action is None else torch.tensor(action)
    outcome = {
        "observation": state if next_state is None else torch.as_tensor(next_state),
        "reward": torch.tensor(reward, dtype=torch.float32).view(-1, 1),
    }
    return TensorDict({"observation": state, "action": action, "next": outcome}, [len(state)])


def buffer(capacity, make=None, **options):
    storage = LazyTensorStorage(capacity, device=make.device if make else "cpu")
    make = make or RecencyPrioritizedSampler
    return TensorDictReplayBuffer(storage=storage, sampler=make(capacity, 0.6, 0.4, **options))


def effective_size(replay):
    return 1 / replay.sampler.probabilities().square().sum().item()


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("groups", [1, 20, "continuous"])
@pytest.mark.parametrize(("written", "batch"), [(10, 1024), (500, 16)])
def test_a_steady_stream_keeps_the_effective_sample_size_of_per(noise, groups, written, batch):
    rng = np.random.default_rng(0)
    ours, per = buffer(3000), buffer(3000, tau=0.0)
    for step in range(5000 // written if written > 10 else 150):
        if groups == "continuous":
            state = rng.normal(100, [1, 50, 0.01], (written, 3))
            following = state + rng.normal(size=(written, 3))
        else:
            state, following = rng.integers(groups, size=(2, written))
        rows = transitions(state, NOISES[noise](rng, written), following)
        ours.extend(rows), per.extend(rows)
        index, priority = ours.sample(batch)["index"], rng.exponential(size=batch)
        ours.update_priority(index, priority), per.update_priority(index, priority)
        if step % 5 == 4:
            assert effective_size(ours) > 0.8 * effective_size(per)


@pytest.mark.parametrize("noise", ["heavy tails", "coin", "skewed"])
@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_in_many_variables_are_not_a_change_everywhere(noise, seed):
    rng = np.random.default_rng(seed)
    replay, state = buffer(8000), rng.normal(size=(8000, 8))
    following = state + NOISES[noise](rng, (8000, 8))
    for part in transitions(state, NOISES[noise](rng, 8000), following, np.arange(8000) % 4).split(
        400
    ):
        replay.extend(part)
        assert effective_size(replay) > 0.8 * len(replay)


def test_draws_without_writes_fade_nothing():
    replay = buffer(101)
    replay.extend(transitions(np.zeros(100, int), np.zeros(100)))
    for _ in range(20):
        replay.sample(4096)
    replay.extend(transitions(np.zeros(1, int), np.zeros(1)))
    torch.testing.assert_close(replay.sampler.probabilities(), torch.full([101], 1 / 101).double())
    assert replay.sampler.counts().sum() == 20 * 4096


@pytest.mark.parametrize("similarity", ["auto", "cosine"])
@pytest.mark.parametrize("written", [10, 2000])
@pytest.mark.parametrize(("noise", "shift"), [(0.0, 1.0), (1.0, -1.5)])
@pytest.mark.slow_to_pretend
def test_only_the_group_that_changed_is_faded(make_sampler, similarity, written, noise, shift):
    rng = np.random.default_rng(1)
    replay = buffer(4000, make_sampler, similarity=similarity)
    state = rng.integers(10, size=4000)
    changed = (state == 3) & (np.arange(4000) >= 2000)
    rows = transitions(np.eye(10)[state], noise * rng.normal(size=4000) + shift * changed)
    for part in rows.split(written):
        replay.extend(part)
    weights = replay.sampler.probabilities().cpu().numpy()
    weights /= weights.max()
    assert weights[(state == 3) & ~changed].sum() < 0.1
    assert weights[changed].mean() > 0.6
    assert weights[state != 3].min() == 1
    assert replay.sampler.stats()["changes"] == 1


def test_a_new_next_state_is_a_change_though_moves_are_slippery():
    rng = np.random.default_rng(2)
    replay, state = buffer(3000), rng.integers(1, 9, size=3000)
    intended = np.where((state == 4) & (np.arange(3000) >= 2000), 0, 1)
    following = state + np.where(rng.random(3000) < 0.2, rng.integers(-1, 2, 3000), intended)
    for part in transitions(np.eye(10)[state], np.zeros(3000), np.eye(10)[following]).split(50):
        replay.extend(part)
    weights = replay.sampler.probabilities().numpy()[:2000]
    assert weights[state[:2000] == 4].max() < 1e-3 * weights[state[:2000] != 4].min()


def drive(rng, state, gain):
    """A cart whose motor has the given gain."""
    action = rng.integers(2, size=len(state))
    push = np.stack([0.02 * state[:, 1], gain * (action - 0.5)], 1)
    return transitions(state, np.ones(len(state)), state + push, action)


def test_a_reversed_motor_fades_the_rows_from_before_it():
    rng = np.random.default_rng(3)
    replay = buffer(10_000)
    for gain in [0.4] * 60 + [-0.4] * 30:
        replay.extend(drive(rng, rng.normal(size=(100, 2)), gain))
    assert replay.sampler.probabilities()[:6000].sum() < 0.02


def test_a_policy_that_settles_in_one_corner_is_not_a_change():
    rng = np.random.default_rng(4)
    replay = buffer(10_000)
    for step in range(90):
        spread, centre = (1.0, 0.0) if step < 60 else (0.01, 1.9)
        replay.extend(drive(rng, rng.normal(centre, spread, (100, 2)), 0.4))
    assert replay.sampler.stats()["faded"] < 0.02


def test_one_new_row_does_not_fill_the_batch_when_everything_is_one_group():
    replay = buffer(2000)
    replay.extend(transitions(np.zeros(1000, int), np.zeros(1000)))
    for _ in range(200):
        replay.extend(transitions(np.zeros(1, int), np.ones(1)))
        assert replay.sampler.probabilities().max() < 0.1
    assert replay.sampler.probabilities()[:1000].sum() < 0.1


def test_auto_can_be_assigned_and_then_knows_the_stored_rows():
    replay = buffer(600, tau=0.0)
    replay.extend(transitions(np.arange(500) % 10, np.zeros(500)))
    replay.sampler.tau = "auto"
    for _ in range(30):
        replay.extend(transitions(np.zeros(1, int), np.ones(1)))
    assert replay.sampler.tau == "auto"
    assert replay.sampler.probabilities()[:500:10].sum() < 1e-3


def test_evidence_survives_saving(tmp_path):
    def build():
        return RecencyReplayBuffer(storage=LazyTensorStorage(600), alpha=0.6, beta=0.4)

    original, twin = build(), build()
    original.extend(transitions(np.arange(500) % 10, np.zeros(500)))
    original.extend(transitions(np.zeros(4, int), np.ones(4)))
    original.dumps(tmp_path)
    twin.loads(tmp_path)
    for replay in (original, twin):
        assert replay.sampler.stats()["changes"] == 0
        replay.extend(transitions(np.zeros(4, int), np.ones(4)))
        assert replay.sampler.stats()["changes"] == 1
    assert torch.equal(twin.sampler.probabilities(), original.sampler.probabilities())


def test_a_similarity_function_finds_a_change_along_one_of_many_variables():
    rng = np.random.default_rng(5)
    replay = buffer(4000, similarity=lambda rows: (rows["observation"][:, 0] * 2).floor().long())
    for sign in [1] * 40 + [-1] * 40:
        state = rng.normal(size=(50, 17))
        replay.extend(transitions(state, sign * state[:, 0], state + 0.1))
    assert replay.sampler.probabilities()[:2000].sum() < 0.05


def steady(rng, count, reward, width=4):
    state = rng.normal(size=(count, width))
    return transitions(state, reward(state), state + 0.1)


def test_a_change_everywhere_fades_all_older_rows_before_each_place_is_visited_again():
    rng, replay = np.random.default_rng(6), buffer(10_000)
    for level in [0.0] * 80 + [1.0] * 2:
        replay.extend(steady(rng, 100, lambda state, level=level: np.full(len(state), level)))
    assert replay.sampler.probabilities()[:8000].sum() < 0.2


def test_a_local_change_in_continuous_states_fades_locally():
    rng, replay = np.random.default_rng(7), buffer(10_000)
    for level in [0.0] * 60 + [1.0] * 30:
        replay.extend(steady(rng, 100, lambda state, level=level: level * (state[:, 0] > 1.3), 1))
    weights = replay.sampler.probabilities()
    weights, state = weights[:6000] / weights.max(), replay["observation"][:6000, 0]
    assert weights[state < 0].min() >= 0.5
    assert weights[state > 1.5].mean() < 0.1


@pytest.mark.parametrize("written", [100, 5000])
def test_a_change_is_found_however_many_rows_came_before(written):
    rng, replay = np.random.default_rng(8), buffer(80_000)
    for level in [0.0] * (70_000 // written) + [1.0] * (10_000 // written):
        replay.extend(transitions(rng.integers(4, size=written), np.full(written, level)))
    assert replay.sampler.probabilities()[:70_000].sum() < 0.05


@pytest.mark.parametrize("tau", ["auto", 0.0])
def test_a_marked_change_fades_every_older_row_and_stays(make_sampler, tau):
    rng, replay = np.random.default_rng(9), buffer(3000, make_sampler, tau=tau)
    replay.extend(steady(rng, 1000, lambda state: state[:, 0]))
    replay.update_priority(torch.arange(1000), torch.rand(1000))
    before = replay.sampler.probabilities()
    replay.sampler.mark_change()
    torch.testing.assert_close(replay.sampler.probabilities(), before)
    assert replay.sampler.changes() == [(1000, 1000, None, None, 1000, 0)]
    for _ in range(20):
        replay.extend(steady(rng, 100, lambda state: state[:, 0]))
        decay = replay.sampler.decay().cpu()
        assert decay[:1000].min() >= np.log(4000) - 1e-9
        assert not decay[1000:].any()


def test_changes_count_rows_from_when_the_buffer_was_emptied():
    replay = buffer(100)
    for count in (70, 20):
        replay.empty()
        replay.extend(transitions(np.zeros(count, int), np.zeros(count)))
        replay.sampler.mark_change()
    assert [change[:2] for change in replay.sampler.changes()] == [(20, 20)]


def test_each_run_of_a_population_has_its_own_changes():
    sampler = RecencyPrioritizedSampler(3000, 0.6, 0.4)
    sampler.partition([0, 1, 2])
    replay = RecencyReplayBuffer(storage=LazyTensorStorage(3000), sampler=sampler)
    for step in range(400):
        replay.extend(transitions([step % 2] * 3, [0, step >= 300, 0]))
    sampler.mark_change(partition=2)
    assert [bool(sampler.changes(run)) for run in range(3)] == [False, True, True]
    faded = (sampler.decay().view(-1, 3) > 1).sum(0)
    assert faded.tolist() == [0, pytest.approx(300, abs=5), 400]
