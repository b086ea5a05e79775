"""tau="auto" finds a change in every kind of row that TorchRL and Gymnasium write, and no other."""

import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform

from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.replay.rows.strides import find_stride

BEFORE, AFTER, EPISODE = 4096, 1024, 50


def rollout(envs=1, motor=-1.0, reward=1.0, seed=0):
    """[envs, time] steps of a damped cart in a plane. Motor and reward change after BEFORE rows."""
    rng, steps = np.random.default_rng(seed), (BEFORE + AFTER) // envs
    changed = np.arange(steps) >= BEFORE // envs
    # The policy drifts, which is no change of the world.
    action = rng.uniform(-1, 1, (envs, steps, 2)) + np.linspace(-0.5, 0.5, steps)[:, None]
    state, following = np.zeros((2, envs, steps, 4))
    for time in range(steps):
        fresh = time % EPISODE == 0
        now = state[:, time] = 3 * rng.normal(size=(envs, 4)) if fresh else following[:, time - 1]
        push = action[:, time] * [motor if changed[time] else 1, 1]
        following[:, time] = now + 0.1 * np.c_[now[:, 2:], 3 * push - now[:, 2:] - now[:, :2]]
    done = np.broadcast_to((np.arange(steps) % EPISODE == EPISODE - 1)[:, None], (envs, steps, 1))
    rewards = np.where(changed, reward, 1)[:, None] * state[..., 2:3]
    after = {
        "observation": following,
        "reward": rewards,
        "done": done.copy(),
        "terminated": done.copy(),
    }
    data = TensorDict({"observation": state, "action": action, "next": after}, [envs, steps])
    count = torch.arange(steps).expand(envs, steps)[..., None] % EPISODE
    data["step_count"], data["next", "step_count"] = count, count + 1
    return data


def flat(data):
    return data.transpose(0, 1).reshape(-1)


def goal_dict(data):
    data = flat(data)
    goal = torch.randn(len(data), 2, generator=torch.Generator().manual_seed(0))
    for part in (data, data["next"]):
        part["achieved_goal"] = part["observation"][:, :2]
        part["desired_goal"] = goal[torch.arange(len(data)) // EPISODE]
    return data


def agents(data):
    """Each of two agents sees half of the state, has one motor, and gets its own reward."""
    data, out = flat(data), TensorDict({"next": {}}, [BEFORE + AFTER])
    for source, target in ((data, out), (data["next"], out["next"])):
        own = {"observation": source["observation"].view(-1, 2, 2).transpose(1, 2)}
        target["agents"] = TensorDict(own, [len(data), 2])
    out["agents", "action"] = data["action"][..., None]
    out["next", "agents", "reward"] = data["next", "reward"][:, None] * torch.tensor([[1], [2]])
    return out


def gym_names(data):
    data = flat(data)
    names = {"obs": "observation", "next_obs": ("next", "observation"), "action": "action"}
    return TensorDict({new: data[old] for new, old in names.items()}, data.shape).update(
        {"reward": data["next", "reward"][:, 0], "done": data["next", "done"]}
    )


def no_next(data):
    return flat(data).exclude(("next", "observation"))


def sequences(data):
    return flat(data).view(-1, 8)


def unmarked_sequences(data):
    return TensorDict(sequences(data).to_dict(), [(BEFORE + AFTER) // 8])


def discrete_sequences(data):
    data = sequences(data)
    return data.set("action", (data["action"][..., 0] > 0).long())


# name: (environments, how the rows are laid out, the buffer's options)
KINDS = {
    "plain": (1, flat, dict),
    "goal dict": (1, goal_dict, dict),
    "agents": (1, agents, dict),
    "gym names": (1, gym_names, dict),
    "environments in turn": (32, flat, dict),
    "two dimensions": (8, lambda data: data, lambda: {"storage": LazyTensorStorage(9000, ndim=2)}),
    "no next state": (1, no_next, dict),
    "no next state, in turn": (8, no_next, dict),
    "no next state, two dimensions": (
        8,
        lambda data: data.exclude(("next", "observation")),
        lambda: {"storage": LazyTensorStorage(9000, ndim=2)},
    ),
    "sequences": (1, sequences, dict),
    "unmarked sequences": (1, unmarked_sequences, dict),
    "sequences of discrete actions": (1, discrete_sequences, dict),
    "sequences with no next state": (1, lambda data: no_next(data).view(-1, 8), dict),
    "three steps": (1, flat, lambda: {"transform": MultiStepTransform(3, 0.9)}),
    "five steps": (1, flat, lambda: {"transform": MultiStepTransform(5, 0.9)}),
}


def written(data, sampler=None, **options):
    """The sampler, after the rows have come in 20 parts."""
    sampler = sampler or RecencyPrioritizedSampler(9000, 0.6, 0.4)
    buffer = ReplayBuffer(**{"storage": LazyTensorStorage(9000)} | options, sampler=sampler)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for part in data.chunk(20, buffer.dim_extend):
            buffer.extend(part.clone())
    return sampler, len(buffer)


@pytest.mark.parametrize("change", ["none", "motor", "reward"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_found_and_nothing_else(kind, change):
    envs, lay_out, options = KINDS[kind]
    data = rollout(envs, **{"motor": 1.0} | ({} if change == "none" else {change: -1.0}))
    sampler, rows = written(lay_out(data), **options())
    old = sampler.probabilities()[: rows * BEFORE // (BEFORE + AFTER)].sum()
    assert old > 0.78 if change == "none" else old < 0.2


def test_a_list_of_dicts_of_numpy_values_is_judged_too():
    sampler, columns = RecencyPrioritizedSampler(9000, 0.6, 0.4), gym_names(rollout()).numpy()
    buffer = ReplayBuffer(storage=ListStorage(9000), sampler=sampler)
    for part in np.split(np.arange(BEFORE + AFTER), 20):
        buffer.extend([{key: column[row] for key, column in columns.items()} for row in part])
    assert sampler.probabilities()[:BEFORE].sum() < 0.2


@pytest.mark.parametrize(
    ("options", "lay_out", "key", "variable"),
    [
        ({}, flat, ("next", "observation"), 2),
        ({}, no_next, "observation", 2),
        ({}, agents, ("next", "agents", "observation"), 1),
        ({"motor": 1.0, "reward": -1.0}, gym_names, "reward", 0),
    ],
)
def test_a_change_says_when_and_where(options, lay_out, key, variable):
    sampler, _ = written(lay_out(rollout(**options)))
    (change,) = sampler.changes()
    assert (change.key, change.variable, change.restored) == (key, variable, 0)
    assert BEFORE - 64 <= change.began <= change.found <= BEFORE + 512
    assert change.began <= BEFORE + 64
    assert change.faded > 0.8 * BEFORE
    assert sampler.change_count() == sampler.stats()["changes"] == 1


def test_with_no_next_state_it_is_the_row_whose_move_changed_that_fades():
    rng, state, rows = np.random.default_rng(0), 0, []
    for time, action in enumerate(rng.integers(2, size=4000).tolist()):
        rows.append((state, action))
        blocked = time >= 3000 and (state, action) == (2, 1)
        state = state if blocked else (state + 2 * action - 1) % 5
    state, action = torch.tensor(rows).T
    sampler, _ = written(TensorDict(observation=state, action=action, batch_size=4000))
    assert torch.equal(sampler.decay()[:2990] > 3, ((state == 2) & (action == 1))[:2990])


@pytest.mark.parametrize("envs", [1, 2, 7, 300])
@pytest.mark.parametrize("motion", ["smooth", "gait", "ring", "noise"])
def test_how_many_environments_take_turns(envs, motion):
    rng = np.random.default_rng(envs)
    actions = rng.choice([-1, 1], (1536 // envs + 1, envs, 3))
    walk = rng.integers(40, size=(envs, 3)) + actions.cumsum(0) - actions
    phase = np.arange(len(walk))[:, None] * np.pi / 2 + rng.normal(0, 9, envs)
    states = {
        "smooth": walk,
        "gait": np.stack([np.sin(phase), np.cos(phase)], -1)
        + rng.normal(0, 0.05, (*phase.shape, 2)),
        "ring": walk % 20,
        "noise": rng.normal(size=walk.shape),
    }[motion]
    found = find_stride(states.reshape(-1, states.shape[-1]), actions.reshape(-1, 3))
    assert found == (1 if motion == "noise" else envs)


def test_goals_that_are_relabelled_in_hindsight_are_no_change():
    data = goal_dict(rollout(motor=1.0))
    data["desired_goal"] = torch.cat([data["desired_goal"][:BEFORE], data["desired_goal"][:AFTER]])
    assert not written(data)[0].changes()


def test_repr_says_which_keys_are_read():
    text = repr(written(goal_dict(rollout()))[0])
    assert "causes=['achieved_goal', 'observation', 'desired_goal', 'action']" in text
    assert "('next', 'reward')" in text
    assert "step_count" not in text


def odd_names():
    data = flat(rollout())
    names = {"x": "observation", "u": "action", "y": ("next", "observation")}
    return TensorDict({new: data[old] for new, old in names.items()}, data.shape)


def test_rows_with_nothing_to_judge_by_warn_once():
    sampler = RecencyPrioritizedSampler(9000, 0.6, 0.4)
    buffer = ReplayBuffer(storage=LazyTensorStorage(9000), sampler=sampler)
    with pytest.warns(UserWarning, match=r"\['u', 'x', 'y'\].*in_keys=.*out_keys=") as caught:
        [buffer.extend(part) for part in odd_names().chunk(20)]
    assert len(caught) == 1
    assert not sampler.decay().any()


def test_transitions_as_tuples_warn_that_they_need_keys():
    sampler = RecencyPrioritizedSampler(9000, 0.6, 0.4)
    buffer = ReplayBuffer(storage=LazyTensorStorage(9000), sampler=sampler)
    with pytest.warns(UserWarning, match="no keys. Store dicts"):
        buffer.extend(tuple(odd_names().values()))


def test_keys_of_any_name_can_be_given():
    sampler = RecencyPrioritizedSampler(9000, 0.6, 0.4, in_keys=["x", "u"], out_keys=["y"])
    written(odd_names(), sampler)
    assert sampler.probabilities()[:BEFORE].sum() < 0.2
    assert sampler.changes()[0].key == "y"
    with pytest.raises(KeyError, match="out_keys names 'z'"):
        written(odd_names(), RecencyPrioritizedSampler(9000, 0.6, 0.4, out_keys=["z"]))


def test_outcomes_that_are_not_named_are_not_watched():
    sampler = RecencyPrioritizedSampler(9000, 0.6, 0.4, out_keys=[("next", "reward")])
    assert not written(flat(rollout()), sampler)[0].decay().any()


def test_readings_that_are_not_finite_are_passed_over():
    data = flat(rollout())
    data["observation"][1000:1064], data["next", "reward"][2000:2064] = np.nan, np.inf
    sampler, _ = written(data)
    assert [change.began > BEFORE - 64 for change in sampler.changes()] == [True]
