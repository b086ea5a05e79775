"""tau="auto" where states repeat: quiet under noise, quick after a change, and able to undo it."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.replay.change.discrete import EqualRowsDetector, review

STRIDES = np.array([1, 2, -2, -1])


def rows(state, action, next_state, reward, done=False):
    count = len(state)
    outcome = {
        "observation": next_state,
        "reward": np.broadcast_to(reward, count).astype(np.float32)[:, None],
        "done": np.broadcast_to(done, count).copy()[:, None],
    }
    return TensorDict({"observation": state, "action": action, "next": outcome}, [count])


class Ring:
    """A buffer, and a world of states on a ring in which each action has its own stride."""

    def __init__(self, states, capacity=30_000, slip=0.0, noise=0.0, **options):
        self.rng, self.states = np.random.default_rng(states), states
        self.slip, self.noise = slip, noise
        self.rewards = self.rng.choice([-2, -1, 1, 2], (states, 4))
        self.sampler = RecencyPrioritizedSampler(capacity, 0.6, 0.4, **options)
        storage = LazyTensorStorage(capacity)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=self.sampler)

    def rows(self, count, swapped=0, scale=1, visited=None):
        """The first `swapped` states have their actions swapped."""
        rng = self.rng
        state, action = (
            rng.integers(visited or self.states, size=count),
            rng.integers(4, size=count),
        )
        move = np.where(state < swapped, 3 - action, action)
        move = np.where(rng.random(count) < self.slip, rng.integers(4, size=count), move)
        reward = scale * self.rewards[state, action] + self.noise * rng.normal(size=count)
        return rows(state, action, (state + STRIDES[move]) % self.states, reward)

    def write(self, data, size=250):
        """Gives every row's weight."""
        for part in data.split(size):
            self.buffer.extend(part)
        return self.sampler.decay()[: len(self.buffer)].neg().exp().numpy()

    def run(self, count, size=250, **change):
        return self.write(self.rows(count, **change), size)

    def stored(self, key):
        return self.buffer[key].numpy()


@pytest.mark.parametrize("states", [3, 50, 2000])
@pytest.mark.parametrize(
    "noise",
    [
        lambda rng, n: rng.standard_cauchy(n),
        lambda rng, n: rng.random(n) < 0.01,
        lambda rng, n: rng.random(n) < 0.5,
    ],
    ids=["heavy tails", "rare", "coin"],
)
def test_noise_is_no_change(states, noise):
    ring = Ring(states, slip=0.2)
    data = ring.rows(60_000)
    data["next", "reward"] = torch.tensor(noise(ring.rng, (60_000, 1)), dtype=torch.float32)
    assert ring.write(data, 2000).min() == 1
    assert not ring.sampler.changes()


@pytest.mark.parametrize("states", [5, 30, 500])
def test_three_step_rows_under_a_drifting_policy_are_no_change(states):
    ring, count = Ring(states), 30_000
    moves = np.where(ring.rng.random((3, count)) < np.linspace(0.5, 0.95, count), 1, -1)
    state = ring.rng.integers(states, size=count)
    data = rows(state, (moves[0] > 0) * 1, (state + moves.sum(0)) % states, moves.sum(0))
    assert ring.write(data).mean() > 0.98


@pytest.mark.parametrize("stored", ["final score", "reset step"])
def test_episodes_that_end_together_are_no_change(stored):
    ring = Ring(20)
    for step in range(1, 121):
        data = ring.rows(200)
        data["next", "done"][:] = step % 40 == 0
        if stored == "final score" and step % 40 == 0:
            data["next", "reward"] += 100
        if stored == "reset step" and step % 40 == 1 and step > 1:
            data["next", "observation"][:] = data["next", "reward"][:] = 0
        ring.write(data)
    assert not ring.sampler.changes()


def test_rows_that_all_end_an_episode_are_still_judged():
    ring = Ring(10)
    for count, scale in ((8000, 1), (1000, -1)):
        data = ring.rows(count, scale=scale)
        data["next", "done"][:] = True
        weights = ring.write(data)
    assert weights[:8000].max() < 1e-3


@pytest.mark.parametrize(("states", "size"), [(4, 32), (50, 32), (50, 1000), (1500, 250)])
@pytest.mark.parametrize("noise", [0.0, 0.2])
@pytest.mark.parametrize("key", ["reward", "observation"])
def test_a_change_everywhere_is_found_and_a_return_undoes_it(states, size, noise, key):
    ring = Ring(states + 1, slip=noise, noise=noise)
    change = {"scale": -1} if key == "reward" else {"swapped": ring.states}
    ring.run(20_000, 4000)
    weights = ring.run(1000, size, **change)
    assert weights[:20_000].sum() < weights.sum() / 5
    assert ring.sampler.changes()[0].key == ("next", key)
    assert abs(ring.sampler.changes()[0].began - 20_000) < 100
    assert ring.run(2000, **change)[20_000:].mean() > 0.9
    weights = ring.run(1500, size)
    assert weights[:20_000].mean() > 0.9
    assert weights[20_000:23_000].mean() < 0.1
    assert weights[23_000:].mean() > 0.85


def test_a_change_among_thousands_of_groups_is_found_after_one_bulk_write():
    ring = Ring(5000, 101_000)
    ring.run(100_000, 100_000)
    assert ring.run(1000, scale=-1)[:100_000].max() < 1e-3


def test_a_third_world_leaves_both_others_faded():
    ring = Ring(200)
    for scale in (1, -1, 5):
        weights = ring.run(5000, scale=scale)
    assert weights[:10_000].mean() < 0.01
    np.testing.assert_allclose(ring.run(5000).reshape(4, -1).mean(1), [1, 0, 0, 1], atol=0.01)


def test_when_most_of_a_few_groups_change_the_rest_fade_too():
    ring = Ring(5)
    ring.run(5000)
    assert ring.run(1000, swapped=4)[:5000].max() < 1e-3
    assert ring.run(1000)[:5000].min() == 1


@pytest.mark.parametrize("states", [1, 5, 50, 1000])
@pytest.mark.parametrize("bad", [16, 64, 500])
def test_a_burst_of_bad_rows_is_undone(states, bad):
    ring = Ring(states)
    ring.run(20_000, 4000)
    ring.run(bad, 16, scale=-100)
    assert ring.run(2000, 100)[:20_000].mean() > 0.95


def test_a_huge_outlier_does_not_deafen_it():
    ring = Ring(2, noise=0.3)
    ring.run(3000)
    ring.run(1, scale=1e30)
    ring.run(2000)
    assert ring.run(500, scale=-1)[:5000].mean() < 0.01


@pytest.mark.parametrize("visited", [None, 20], ids=["roaming", "kept there"])
@pytest.mark.parametrize("slip", [0.0, 0.2])
def test_a_local_change_fades_locally_and_is_undone_locally(visited, slip):
    ring = Ring(100, 40_000, slip)
    ring.run(20_000, 4000)
    inside = ring.stored("observation") < 20
    for _ in range(16):
        weights = ring.run(500, swapped=20, visited=visited)[:20_000]
        assert weights[~inside].min() >= 0.5
    assert weights[inside].mean() < 0.05
    weights = ring.run(8000, visited=visited)
    assert weights[:20_000].mean() > 0.98
    assert weights[20_000:28_000][ring.stored("observation")[20_000:28_000] < 20].mean() < 0.2


def one_group(ring, stride):
    return rows(np.array([0]), np.array([0]), np.array([stride]), ring.rewards[0, 0])


def doors(states, strides, repeats):
    """Action 0 in each of some states, with that state's stride."""
    state, stride = np.tile(states, repeats), np.tile(strides, repeats)
    return rows(state, 0 * state, state + stride, np.zeros(len(state)))


@pytest.mark.parametrize("together", [True, False])
def test_groups_that_changed_together_are_expected_to_return_together(together):
    ring = Ring(10)
    ring.write(doors(range(10), [1] * 10, 100))
    ring.write(doors([0], [5], 30))
    ring.write(doors(range(2, 10), [1] * 8, 10 if together else 400))
    ring.write(doors([1], [5], 30))
    ring.write(doors(range(2, 10), [1] * 8, 200))
    weights = ring.write(doors([0], [1], 30))  # The second door is not tried again.
    assert weights[0:1000:10].min() == 1
    assert weights[1:1000:10].mean().round() == together
    weights = ring.write(doors([1], [5], 30))  # It turns out not to have changed back.
    assert weights[1:1000:10].max() < 0.01
    assert weights[0:1000:10].min() == 1


@pytest.mark.parametrize("slip", [0.0, 0.2])
def test_other_rows_keep_half_their_weight_for_a_while_and_then_all(slip):
    ring = Ring(10, slip=slip)
    ring.run(4000)
    state, action = ring.stored("observation"), ring.stored("action")
    for _ in range(14):
        weights = ring.write(one_group(ring, 5))[:4000]
    assert weights[(state == 0) & (action == 0)].mean() < 0.05
    assert (
        np.median(weights[state != 0]) == weights[state != 0].min() == pytest.approx(0.53, abs=0.01)
    )
    assert (weights[(state == 0) & (action != 0)].mean() < 0.1) == bool(slip)
    later = ring.rows(1200)
    weights = ring.write(later[later["observation"] != 0])[:4000]
    assert weights[(state != 0) | (action != 0)].min() == 1


def test_a_second_change_in_a_world_without_noise_takes_one_row():
    ring = Ring(50)
    ring.run(20_000, 4000)
    while not ring.sampler.changes():
        ring.write(one_group(ring, 5))
    ring.write(rows(np.array([7]), np.array([0]), np.array([7]), ring.rewards[7, 0]))
    ring.write(one_group(ring, 5).expand(20, 1).reshape(20))
    assert len(ring.sampler.changes()) == 2


def test_one_odd_row_is_outvoted_by_three():
    ring = Ring(50)
    ring.run(20_000, 4000)
    while not ring.sampler.changes():
        ring.write(one_group(ring, 5))
    for stride, restored in ((0, False), (1, True)):
        for _ in range(1 + 2 * restored):
            ring.write(
                rows(np.array([7]), np.array([0]), np.array([7 + stride]), ring.rewards[7, 0])
            )
        weights = ring.write(one_group(ring, 5).expand(20, 1).reshape(20))
        assert (weights[:20_000][ring.stored("observation")[:20_000] == 7].min() > 0.5) == restored


def test_a_large_storage_is_reviewed_over_several_calls(monkeypatch):
    monkeypatch.setattr(review, "MOST_READ", 1000)
    ring = Ring(10, capacity=4000)
    ring.run(6000)
    faded = [(ring.write(one_group(ring, 5)) < 1e-3).sum() for _ in range(20)]
    assert len(set(faded)) >= 5
    first = (ring.stored("observation") == 0) & (ring.stored("action") == 0)
    assert faded[-1] == first.sum() - 20


@pytest.mark.parametrize("moved", ["policy", "world"])
def test_in_the_users_groups_outcomes_may_follow_their_causes(moved):
    ring = Ring(1, similarity=lambda data: data["observation"].floor().long())
    for late in (0, 1):
        within = ring.rng.random(3000) / 2
        state = ring.rng.integers(4, size=3000) + within + late * (moved == "policy") / 2
        reward = state + late * (moved == "world")
        weights = ring.write(rows(state, np.zeros(3000, int), state, reward))
    assert weights[:3000].mean() == pytest.approx(float(moved == "policy"), abs=0.01)


def test_rows_from_before_a_marked_change_are_never_restored():
    ring = Ring(200)
    ring.run(5000)
    ring.sampler.mark_change()
    for scale in (1, -1, 1):
        weights = ring.run(4000, scale=scale)
    assert weights[:5000].max() < 1e-4
    assert weights[5000:9000].min() == 1


def test_a_rebuilt_detector_leaves_earlier_fades_alone():
    ring = Ring(50)
    ring.run(4000)
    ring.run(4000, scale=-1)
    ring.sampler.tau = 0.0
    ring.sampler.tau = "auto"
    weights = ring.run(3000, scale=-1, swapped=5)
    assert weights[4000:8000].min() < 1e-6
    assert np.median(weights[:4000]) < 1e-6


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    states=st.sampled_from([1, 6, 60]),
    capacity=st.sampled_from([50, 3000]),
    noise=st.sampled_from([0.0, 0.3]),
    phases=st.lists(
        st.tuples(st.integers(1, 900), st.integers(0, 60), st.sampled_from([1, -1, 1e38, 0])),
        max_size=6,
    ),
)
def test_a_copy_goes_on_equally_whatever_it_is_shown(states, capacity, noise, phases):
    ring, twin = (Ring(states, capacity, noise, noise) for _ in range(2))
    for count, swapped, scale in [(900, 0, 1), *phases]:
        data = ring.rows(count, swapped, scale)
        weights = ring.write(data, 50)
        assert np.array_equal(twin.write(data, 50), weights)
        assert ((weights > 0) & (weights <= 1)).all()
        run = twin.sampler.watcher.runs[0]
        run.detector = pickle.loads(pickle.dumps(run)).detector
        assert isinstance(run.detector, EqualRowsDetector)
    assert twin.sampler.changes() == ring.sampler.changes()
