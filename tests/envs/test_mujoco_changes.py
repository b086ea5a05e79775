"""The changes of MuJoCo tasks, against Gymnasium's own tasks with other settings."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rb_torchrl.envs import GymTask, ScaleGravity, ScaleMasses, ScaleMotors, TurnReward

pytest.importorskip("mujoco")
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (3, 3))


def hopper(**options):
    return gym.make("Hopper-v5", max_episode_steps=3, **options)


def episode(env, actions=ACTIONS):
    """The observations and the rewards."""
    env.reset(seed=0)
    return [np.array(part) for part in zip(*(env.step(a)[:2] for a in actions), strict=True)]


@pytest.mark.parametrize(
    ("schedule", "gains"),
    [
        ({"factor": 0, "after": 1}, [1, 0, 0]),
        ({"factor": -1, "after": 1, "over": 2}, [1, 0, -1, -1]),
        ({"factor": -1, "after": 0, "over": 2, "until": 3}, [0, -1, -1, 0, 1, 1]),
    ],
)
def test_a_motors_gain_acts_as_a_scaled_action(schedule, gains):
    env, plain = ScaleMotors(hopper(), motors=[1], **schedule), hopper()
    for gain in gains:
        np.testing.assert_allclose(episode(env)[0], episode(plain, ACTIONS * [1, gain, 1])[0])


def test_changes_of_the_same_motors_multiply():
    env = ScaleMotors(ScaleMotors(hopper(), factor=0.5, after=0), [0], factor=-1, after=0)
    np.testing.assert_allclose(episode(env)[0], episode(hopper(), ACTIONS * [-0.5, 0.5, 0.5])[0])


@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        (ScaleGravity, "<option ", '<option gravity="0 0 -19.62" '),
        (ScaleMasses, "<geom conaffinity", '<geom density="2000" conaffinity'),
    ],
)
def test_gravity_and_masses_act_as_in_an_edited_model(tmp_path, change, old, new):
    plain = hopper()
    (path := tmp_path / "edited.xml").write_text(
        Path(plain.unwrapped.fullpath).read_text().replace(old, new)
    )
    env = change(hopper(), factor=2, after=0, until=1)
    changed = episode(env)[0]
    np.testing.assert_allclose(changed, episode(hopper(xml_file=str(path)))[0], atol=1e-9)
    assert not np.allclose(changed, episode(plain)[0])
    np.testing.assert_allclose(episode(env)[0], episode(plain)[0], atol=1e-9)


def test_a_turned_reward_is_that_of_a_negative_weight():
    env = TurnReward(hopper(), factor=-1, after=1)
    for weight in (1, -1):
        np.testing.assert_allclose(
            episode(env)[1], episode(hopper(forward_reward_weight=weight))[1]
        )


@pytest.mark.filterwarnings("error:the task did not repeat")
def test_a_restored_task_goes_on_like_its_twin():
    wrappers = [partial(ScaleMasses, factor=2, after=1, over=3)]
    env, twin = (GymTask(2, "Hopper-v5", 4, wrappers=wrappers) for _ in range(2))
    state, action = env.reset(), torch.full((2, 3), 0.3)
    for _ in range(10):
        _, state = env.step_and_maybe_reset(state.set("action", action))
    twin.load_state_dict(env.state_dict())
    for _ in range(4):
        expected, following = env.step_and_maybe_reset(state.clone())
        assert (twin.step_and_maybe_reset(state)[0] == expected).all()
        state = following


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("motors", lambda: ScaleMotors(hopper(), [3], factor=0, after=0)),
        ("bodies", lambda: ScaleMasses(hopper(), ["wing"], factor=2, after=0)),
        ("factor", lambda: ScaleMasses(hopper(), factor=0, after=0)),
        ("until", lambda: ScaleGravity(hopper(), 2, after=5, until=5)),
        ("env", lambda: ScaleGravity(gym.make("CartPole-v1"), 2, after=0)),
        ("env", lambda: episode(TurnReward(gym.make("CartPole-v1"), -1, after=0), [0])),
    ],
)
def test_bad_arguments_are_named(name, make):
    with pytest.raises(ValueError, match=f"^{name} must"):
        make()
