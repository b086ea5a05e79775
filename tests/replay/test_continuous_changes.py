"""tau="auto" where states never repeat: quiet, quick, local, and able to take a fade back."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from threadpoolctl import threadpool_info, threadpool_limits
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.replay.change.continuous import ModelDetector, fades
from rb_torchrl.replay.change.continuous.threads import one_thread
from rb_torchrl.replay.change.interface import Transitions


class Replay:
    """A buffer with the default sampler, written to from arrays."""

    def __init__(self, capacity=20_000, size=250):
        self.sampler, self.size = RecencyPrioritizedSampler(capacity, 0.6, 0.4), size
        storage = LazyTensorStorage(capacity)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=self.sampler)

    def write(self, state, action, after, reward, done=None):
        """Returns the least weight that the stored rows had on average, after any write."""
        done = torch.zeros(len(state)) if done is None else torch.tensor(done)
        state, action, after, reward = (
            torch.tensor(part, dtype=torch.float32) for part in (state, action, after, reward)
        )
        outcome = {"observation": after, "reward": reward[:, None], "done": done.bool()[:, None]}
        rows, least = TensorDict(observation=state, action=action, next=outcome), 1.0
        for part in rows.auto_batch_size_(1).split(self.size):
            self.buffer.extend(part)
            least = min(least, self.weights.mean())
        return least

    @property
    def weights(self):
        return np.exp(-self.sampler.decay().numpy()[: len(self.buffer)])


def push(rng, count, gain=1.0, state=None, where=None):
    """A point that is pushed about. Its first motor has a gain, everywhere or in some states."""
    state = rng.uniform(-1, 1, (count, 3)) if state is None else state
    action = rng.uniform(-1, 1, state.shape)
    force = action.copy()
    force[:, 0] *= np.where(where(state), gain, 1) if where else gain
    after = (
        state + 0.1 * force + 0.03 * np.sin(3 * state[:, ::-1]) + rng.normal(0, 0.003, state.shape)
    )
    return [state, action, after, -np.linalg.norm(state, axis=1)]


def reach(rng, episodes, skill, sparse=False, steps=50):
    """A point that goes to a goal, which is part of the state and is new in each episode."""
    place, goal = rng.uniform(-1, 1, (2, episodes, 3))
    skill, rows = np.reshape(skill, (-1, 1)), []
    for step in range(steps):
        noise = (1.05 - skill) * rng.normal(size=place.shape)
        action = (skill * (10 * (goal - place)).clip(-1, 1) + noise).clip(-1, 1)
        after = (place + 0.1 * action).clip(-1, 1)
        distance, done = np.linalg.norm(after - goal, axis=1), np.full(episodes, step == steps - 1)
        reward = 1.0 * (distance < 0.1) if sparse else -distance
        rows.append((np.c_[place, goal], action, np.c_[after, goal], reward, done))
        place = after
    return [np.stack(part, 1).reshape(-1, *part[0].shape[1:]) for part in zip(*rows, strict=True)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("size", [25, 1000])
@pytest.mark.parametrize("gain", [-1, 0])
def test_a_changed_motor_is_found_and_its_return_is_too(rng, size, gain):
    replay = Replay(size=size)
    assert replay.write(*push(rng, 3000)) == 1
    replay.write(*push(rng, 1000, gain))
    assert replay.weights[:2990].max() < 0.01
    replay.write(*push(rng, 500))
    assert replay.weights[:2990].min() == replay.weights[4010:].min() == 1
    assert replay.weights[3010:3990].max() < 0.02
    change, back = replay.sampler.changes()
    assert (change.key, change.variable) == (("next", "observation"), 0)
    assert (change.began, back.began, back.restored) == pytest.approx((3000, 4000, 3000), abs=10)


def test_a_small_buffer_finds_a_change_within_two_dozen_rows(rng):
    replay = Replay(size=1)
    replay.write(*push(rng, 900))
    replay.write(*push(rng, 24, -1))
    assert replay.weights[:890].max() < 0.02


def test_each_of_three_worlds_is_trusted_when_it_comes_back(rng):
    replay, gains = Replay(), []
    for gain in [1, -1, 3, 1, -1, 1, 3]:
        replay.write(*push(rng, 1000, gain))
        gains.append(gain)
        trust = replay.weights.reshape(-1, 1000).mean(1)
        np.testing.assert_allclose(trust, np.equal(gains, gain), atol=0.05)


def test_more_worlds_than_are_kept_apart_all_stay_faded(rng):
    replay = Replay()
    for reward in range(fades.MOST_FADES + 3):
        *rows, _ = push(rng, 500)
        replay.write(*rows, np.full(500, float(reward)))
    assert replay.weights[:-510].max() < 0.03


def test_a_change_is_found_after_the_storage_has_wrapped(rng):
    replay = Replay(capacity=1500, size=50)
    replay.write(*push(rng, 4000))
    replay.write(*push(rng, 300, -1))
    assert np.roll(replay.weights, -1300)[:1190].max() < 0.02


@pytest.mark.parametrize("width", [40, 400])
def test_a_change_along_one_of_many_variables_is_found(rng, width):
    replay = Replay()
    for sign in (1, -1):
        state = rng.normal(size=(1000, width))
        reward = sign * state[:, 0] if width == 40 else np.full(1000, sign)
        replay.write(state, rng.normal(size=(1000, 2)), 0.9 * state, reward)
    assert replay.weights[:990].max() < 0.02
    assert replay.sampler.changes()[0].key == ("next", "reward")


def test_among_hundreds_of_variables_a_motor_is_found_and_a_new_policy_is_no_change(rng):
    replay = Replay()
    for lean, gain in ((0, 1), (1, 1), (1, -1)):
        state, action = rng.normal(size=(1000, 200)), rng.normal(size=(1000, 4))
        state[:, :10] += lean
        after = 0.1 * rng.normal(size=state.shape)
        after[:, 20] += 0.5 * gain * action[:, 0]
        assert (replay.write(state, action, after, np.zeros(1000)) == 1) == (gain == 1)
    assert replay.weights[:1990].max() < 0.02


def test_two_of_many_action_indices_that_swap_are_found(rng):
    replay, moves = Replay(), rng.normal(size=(8, 3))
    for order in ([0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 3, 2, 5, 4, 7, 6]):
        state, action = rng.normal(size=(1000, 3)), rng.integers(8, size=1000)
        replay.write(state, action, state + moves[order][action], np.zeros(1000))
    assert replay.weights[:990].max() < 0.02


def rattle(rng, count, pull=0.0, gain=1.0):
    """A point whose first variable is knocked about far more than any push moves it."""
    state, action, after, reward = push(rng, count, gain)
    after[:, 0] += 0.15 * rng.standard_t(5, count) + pull
    return [state, action, after, reward]


@pytest.mark.parametrize("change", [{"pull": -0.1}, {"gain": -0.6}], ids=["a pull", "a motor"])
def test_a_shift_that_is_smaller_than_the_noise_is_found_and_taken_back(rng, change):
    replay = Replay()
    assert replay.write(*rattle(rng, 3000)) == 1
    replay.write(*rattle(rng, 1500, **change))
    assert replay.weights[:2800].mean() < 0.05
    replay.write(*rattle(rng, 1500))
    assert replay.weights[:2800].min() == 1
    assert replay.weights[3200:4300].max() < 0.05


def test_a_quick_drift_leaves_each_earlier_stage_less_weight_but_some(rng):
    replay = Replay(size=50)
    for gain in [1, 1, 0.5, 0, -0.5, -1]:
        replay.write(*push(rng, 400, gain))
    weights = np.median(replay.weights.reshape(6, -1), axis=1)
    assert (np.diff(weights[1:]) > 0).all()
    assert 0.1 < weights[-2] < 0.3
    assert weights[0] < 0.02
    replay.write(*push(rng, 2000, -1))  # Once the drift has stopped, they all go.
    assert replay.weights[1610:1990].max() < 0.02


def test_behind_a_running_normaliser_only_rows_on_another_scale_fade(rng):
    replay, scale = Replay(), 1 + 2 * np.exp(-np.arange(8000) / 1000)[:, None]
    state, action, after, reward = push(rng, 8000)
    replay.write(scale * state, action, scale * after, reward)
    assert replay.weights[scale[:, 0] > 2].mean() < 0.1
    assert replay.weights[scale[:, 0] < 1.05].mean() > 0.9


def test_a_drift_is_found(rng):
    replay = Replay()
    replay.write(*push(rng, 2000))
    replay.write(*push(rng, 10_000, np.linspace(1, -1, 10_000)))
    assert replay.weights[:4000].max() < 0.01
    assert replay.weights[-500:].min() > 0.5


def test_rows_that_are_slightly_wrong_fade_slightly(rng):
    replay = Replay()
    replay.write(*push(rng, 1000))
    replay.write(*push(rng, 1000, 0.75))
    assert 0.05 < replay.weights[:950].mean() < 0.6


REGIONS = {
    "half": lambda state: state[:, 1] > 0,
    "disc": lambda state: ((state[:, :2] - 0.4) ** 2).sum(1) < 0.16,
}


@pytest.mark.parametrize("region", REGIONS)
def test_a_local_change_fades_locally_and_can_be_taken_back(rng, region, monkeypatch):
    monkeypatch.setattr(fades, "NUMBERS_READ", 30_000)  # So that the sweep takes several calls.
    replay, rows, where = Replay(), push(rng, 5000), REGIONS[region]
    replay.write(*rows)
    replay.write(*push(rng, 3000, -2, where=where))
    assert replay.weights[:5000][where(rows[0])].mean() < 0.2
    assert replay.weights[:5000][rows[0][:, 1] < -0.3].mean() > 0.99
    on_record = sum(change.faded - change.restored for change in replay.sampler.changes())
    assert on_record == (replay.sampler.decay() > 1).sum()
    replay.write(*push(rng, 3000))
    assert replay.weights[:5000].mean() > 0.99


def test_a_change_turns_out_to_be_local_when_the_agent_walks_out_of_it(rng):
    replay, rows, where = Replay(), push(rng, 3000), REGIONS["half"]
    replay.write(*rows)
    for low, high in ((0, 1), (-1, 0)):
        state = rng.uniform([-1, low, -1], [1, high, 1], (750, 3))
        replay.write(*push(rng, 750, -1, state, where))
    assert replay.weights[:3000][rows[0][:, 1] > 0.1].max() < 0.02
    assert replay.weights[:3000][rows[0][:, 1] < -0.1].min() == 1
    assert replay.weights[3010:].min() == 1


def test_rows_stay_faded_when_the_agent_moves_to_where_they_say_nothing(rng):
    replay = Replay()
    for low, high, sign in (
        (0, 1, 1),
        (0, 1, -1),
        (-0.4, 0.3, -1),
        (-0.4, -0.1, -1),
        (-0.4, -0.1, -1),
    ):
        *rows, _ = push(rng, 1500, state=rng.uniform([low, -1, -1], [high, 1, 1], (1500, 3)))
        replay.write(*rows, sign * rows[0][:, 0])
    assert replay.weights[:1490].max() < 0.02


@pytest.mark.parametrize("count", [16, 300])
@pytest.mark.parametrize("fault", ["reward", "frozen", "junk"])
def test_old_rows_are_back_after_a_burst_of_bad_ones(rng, fault, count):
    replay, (state, action, after, reward) = Replay(size=32), push(rng, 4000 + count)
    bad = slice(3000, 3000 + count)
    if fault == "reward":
        reward[bad] = -100
    elif fault == "frozen":
        state[bad] = after[bad] = state[3000]
    else:
        after[bad] = rng.normal(0, 10, (count, 3))
    replay.write(state, action, after, reward)
    assert replay.weights[:3000].mean() > 0.95


def test_huge_outliers_do_not_make_it_deaf(rng):
    replay, rows = Replay(), push(rng, 3000)
    rows[3][[100, 2900]], rows[2][2950], rows[0][2950] = -1e30, 3e38, -3e38
    assert replay.write(*rows) == 1
    *rows, reward = push(rng, 500)
    replay.write(*rows, -reward)
    assert replay.weights[:2990].max() < 0.01


def test_noise_is_no_change(rng):
    replay, (state, after) = Replay(size=1000), rng.normal(size=(2, 60_000, 8))
    replay.write(state, rng.integers(4, size=60_000), after, rng.standard_cauchy(60_000))
    assert not replay.sampler.changes()


def test_a_policy_that_learns_to_reach_sparse_goals_is_no_change():
    for seed in range(3):
        rows = reach(np.random.default_rng(seed), 240, np.linspace(0, 1, 240), sparse=True)
        assert Replay().write(*rows) == 1


def test_a_reward_that_turns_is_found_among_goals(rng):
    replay = Replay()
    replay.write(*reach(rng, 60, 0.5))
    state, action, after, reward, done = reach(rng, 20, 0.5)
    replay.write(state, action, after, -reward, done)
    assert replay.weights[:2990].mean() < 0.05


def test_a_new_goal_is_no_change(rng):
    replay = Replay()
    for goal in (0.2, 0.21, 0.22, 0.23, 0.24, 0.205, 0.235):
        state, action, after, _ = push(rng, 750)
        extra = np.full(750, goal)
        reward = np.sin(300 * goal) * state[:, 0]
        assert replay.write(np.c_[state, extra], action, np.c_[after, extra], reward) == 1


def test_a_robot_that_falls_on_its_back_is_no_change(rng):
    replay = Replay()
    for share in (0, 0, 0.3, 1, 0.5):  # Of the rows in which it is upside down.
        state, action = rng.normal(size=(1000, 16)), rng.normal(size=(1000, 4))
        fallen = np.arange(1000) % 250 < 250 * share
        state[:, 0] = 0.1 * state[:, 0] + 3 * fallen
        after = state + rng.normal(0, 0.01, state.shape)
        after[:, 1] += np.where(fallen, -1, 1) * action[:, 0]
        assert replay.write(state, action, after, after[:, 1]) == 1


def test_an_object_that_slides_with_an_unseen_speed_is_no_change(rng):
    replay, (state, action, after, reward) = Replay(), push(rng, 5000)
    after[:, 2] = state[:, 2]
    after[3000:3400, 2] += np.linspace(0.1, 0.02, 400)
    assert replay.write(state, action, after, reward) == 1


@pytest.mark.parametrize("resets_stored", [False, True])
def test_many_episodes_that_end_together_are_no_change(rng, resets_stored):
    replay = Replay(size=256)
    for episode in range(2):
        assert replay.write(*push(rng, 2560)) == 1
        state, action, last, _ = push(rng, 256)
        assert replay.write(state, action, last, np.full(256, 100.0 * episode), [True] * 256) == 1
        if resets_stored:
            assert replay.write(last, action, push(rng, 256)[0], np.zeros(256)) == 1


def test_episodes_of_one_step_are_judged(rng):
    replay = Replay()
    for gain in (1, -1):
        replay.write(*push(rng, 1000, gain), [True] * 1000)
    assert replay.weights[:990].max() < 0.02


def test_rows_faded_by_mark_change_stay_faded(rng):
    replay = Replay()
    replay.write(*push(rng, 1000))
    replay.sampler.mark_change()
    for gain in (1, -1, 1):
        replay.write(*push(rng, 1000, gain))
    np.testing.assert_allclose(replay.weights.reshape(4, -1).mean(1), [0, 1, 0, 1], atol=0.03)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_rows_that_others_faded_do_not_vouch_for_a_later_world(rebuilt):
    rng, replay = np.random.default_rng(0), Replay()
    replay.write(*push(rng, 6000))
    if not rebuilt:
        replay.sampler.mark_change()
    replay.write(*push(rng, 400, -1))
    if rebuilt:
        replay.sampler.tau = 0
        replay.sampler.tau = "auto"
    replay.write(*push(rng, 400, -1))
    replay.write(*push(rng, 4000))
    assert not any(change.restored for change in replay.sampler.changes())
    assert replay.weights[6000:6800].mean() < 0.05


class Stored:
    """A storage of arrays for a detector alone. Each row holds `steps` transitions."""

    def __init__(self, rows, capacity, steps=1, group=None):
        self.parts = [np.float32(part).reshape(len(part), part.size // len(part)) for part in rows]
        self.ended = np.zeros(len(rows[0]), bool)
        self.capacity, self.steps, self.group, self.written = capacity, steps, group, 0
        self.serials, self._decays = np.zeros(0, np.int64), np.zeros(capacity)

    def decays(self):
        return self._decays[: len(self.serials)].copy()

    def read(self, rows):
        serials = self.serials[rows]
        at = (self.steps * (serials[:, None] - 1) + np.arange(self.steps)).ravel()
        group = None if self.group is None else self.group[at]
        labels = rows.repeat(self.steps), serials.repeat(self.steps)
        return Transitions(*labels, *(part[at] for part in self.parts), self.ended[at], group)

    def write(self, count):
        serials = np.arange(self.written, self.written + count)[-self.capacity :] + 1
        self.written += count
        self.serials = np.resize(self.serials, min(self.written, self.capacity))
        rows = (serials - 1) % self.capacity
        self.serials[rows], self._decays[rows] = serials, 0
        return self.read(rows)

    def apply(self, revisions):
        for revision in revisions:
            self._decays[revision.rows] = revision.decays


def test_groups_are_a_further_cause(rng):
    group = np.r_[np.repeat([5, 6, 7], 1000), rng.integers(5, 8, 3000)]
    gain = np.where((group == 6) & (np.arange(6000) >= 4000), 3, 6 - group)
    stored, detector = Stored(push(rng, 6000, gain), 6000, group=group), ModelDetector()
    for _ in range(24):
        stored.apply(detector.judge(stored.write(250), stored))
        assert not stored.decays()[group[: stored.written] != 6].any() or stored.written > 4000
    np.testing.assert_array_equal(stored.decays()[:3900] > 3, group[:3900] == 6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    widths=st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 3), st.integers(0, 1)),
    capacity=st.sampled_from([1, 50, 300, 2000]),
    steps=st.sampled_from([1, 1, 4]),
    unit=st.sampled_from([0, 1e-30, 1, 1, 1e37]),
    ending=st.sampled_from([0, 0.1, 1]),
    writes=st.lists(st.sampled_from([1, 9, 40, 130, 300]), min_size=6, max_size=12),
)
def test_revisions_are_well_formed_and_a_saved_detector_goes_on_equally(
    seed, widths, capacity, steps, unit, ending, writes
):
    rng, count = np.random.default_rng(seed), steps * sum(writes)
    gain = rng.choice([-1, 1], len(writes)).repeat(steps * np.array(writes))
    *rows, reward = push(rng, count, gain, where=REGIONS["half"] if seed % 2 else None)
    widths = (*widths[:2], min(widths[0], widths[2]), widths[3])
    rows = [*rows, (reward * gain)[:, None]]
    rows = [unit * part[:, :width] for part, width in zip(rows, widths, strict=True)]
    stored, detector, twin = Stored(rows, capacity, steps), ModelDetector(), ModelDetector()
    stored.ended = rng.random(count) < ending
    for size in writes:
        new, twin = stored.write(size), ModelDetector.from_state(twin.state_dict())
        revisions = detector.judge(new, stored)
        np.testing.assert_equal(twin.judge(new, stored), revisions)
        for changed, decays, _, column in revisions:
            assert len(set(changed)) == len(changed) == len(decays)
            assert np.isfinite(decays).all()
            assert decays.min() >= 0
            assert 0 <= column < widths[2] + widths[3]
        assert 1 <= detector.block <= 256
        stored.apply(revisions)


def test_the_number_of_blas_threads_is_put_back():
    def counts():
        return {
            info["num_threads"]
            for info in threadpool_info()
            if info["internal_api"] == "openblas" and "numpy" in info["filepath"]
        }

    with threadpool_limits(2, user_api="blas"):
        before = counts()
        with one_thread():
            assert counts() <= {1}
        assert counts() == before
