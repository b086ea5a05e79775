"""`GymTask` and its changes, against plain Gymnasium environments."""

import sys
from functools import partial
from importlib.util import find_spec
from io import BytesIO

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from rb_torchrl import SarsaModule
from rb_torchrl.agent.config import load_config, train
from rb_torchrl.cli import main
from rb_torchrl.envs import GymTask, PermuteActions, RotateObservations

BREAKOUT = "MinAtar/Breakout-v1"
MINATAR = pytest.mark.skipif(not find_spec("minatar"), reason="needs the minatar extra")
IDS = ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", pytest.param(BREAKOUT, marks=MINATAR)]


class Counter(gym.Env):
    """Observes 10 plus its steps, and pays its action, which is -1 or 0."""

    observation_space = gym.spaces.Discrete(9, start=10)
    action_space = gym.spaces.Discrete(2, start=-1)

    def __init__(self, fatal=None, leaks=False):
        self.fatal, self.leaks, self.steps = fatal, leaks, 0

    def reset(self, *, seed=None, options=None):
        self.steps = self.steps if self.leaks else 0
        return 10 + self.steps, {}

    def step(self, action):
        self.steps += 1
        return 10 + self.steps, action, action == self.fatal, False, {}


gym.register("SuiteCounter-v0", Counter, max_episode_steps=3)


def play(env, state, actions):
    outcomes = []
    for action in actions:
        stepped, state = env.step_and_maybe_reset(state.set("action", action))
        outcomes.append(stepped["next"].clone())
    return torch.stack(outcomes), state


def started(seeds, **options):
    env = GymTask(len(seeds), **options)
    env.seed_copies(seeds)
    return env, env.reset()


def random_actions(steps, copies):
    return torch.randint(2, (steps, copies), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("id", IDS)
def test_specs_hold_and_the_agent_trains(id):
    check_env_specs(GymTask(2, id))
    overrides = {"model.env.id": id, "model.runs": 2, "trainer.max_epochs": 2}
    assert len(train(load_config("cartpole", overrides=overrides)).episodes) == 4


def test_steps_are_those_of_gymnasium():
    env, state = started([3])
    plain = gym.make("CartPole-v1")
    plain.reset()
    plain.unwrapped.state = state["observation"][0].double().numpy()
    outcomes, _ = play(env, state, torch.ones(12, 1, dtype=torch.int64))
    for outcome in outcomes[:, 0]:
        observation, reward, terminated, *_ = plain.step(1)
        np.testing.assert_allclose(outcome["observation"], observation, atol=1e-5)
        assert (outcome["reward"], outcome["terminated"]) == (reward, terminated)
        if terminated:
            break
    assert terminated


def test_an_ended_episode_shows_its_last_observation_and_how_it_ended():
    env, state = started([0, 1], id="SuiteCounter-v0", options={"fatal": -1})
    outcomes, _ = play(env, state, torch.tensor([[1, 1], [1, 0], [1, 1], [1, 1]]))
    assert outcomes["observation"].T.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert outcomes["reward"][:, 1, 0].tolist() == [0, -1, 0, 0]
    assert outcomes["truncated"][..., 0].nonzero().tolist() == [[2, 0]]
    assert outcomes["terminated"][..., 0].nonzero().tolist() == [[1, 1]]


def test_a_copy_that_is_left_out_is_not_stepped():
    env, state = started([0, 1], id="SuiteCounter-v0")
    for _ in range(2):
        _, state = play(env, state.set("_step", torch.tensor([False, True])), random_actions(1, 2))
    assert [copy.unwrapped.steps for copy in env.copies.envs] == [0, 2]


@pytest.mark.parametrize("id", IDS)
def test_a_copy_depends_on_its_own_seed_alone(id):
    actions = random_actions(60, 1)
    together, _ = play(*started([5, 7], id=id), actions.expand(-1, 2))
    alone, _ = play(*started([7], id=id), actions)
    assert (together[:, 1] == alone[:, 0]).all()
    assert not torch.equal(together["observation"][:, 0], alone["observation"][:, 0])


@pytest.mark.parametrize(
    "options",
    [
        {"wrappers": [partial(RotateObservations, after=1, over=5)]},
        {"id": "FrozenLake-v1"},
        pytest.param(
            {"id": BREAKOUT, "wrappers": [partial(PermuteActions, after=2)]}, marks=MINATAR
        ),
    ],
)
@pytest.mark.filterwarnings("error:the task did not repeat")
def test_a_restored_task_goes_on_like_its_twin(options):
    actions = random_actions(110, 16)
    env, state = started(range(16), **options)
    _, state = play(env, state, actions[:50])
    torch.save(dict(env.state_dict()), file := BytesIO())
    twin, _ = started(range(20, 36), **options)
    twin.load_state_dict(torch.load(BytesIO(file.getvalue()), weights_only=True))
    expected, _ = play(env, state.clone(), actions[50:])
    assert (play(twin, state, actions[50:])[0] == expected).all()


def test_a_task_that_does_not_repeat_itself_is_reported():
    env, state = started([0], id="SuiteCounter-v0", options={"leaks": True})
    play(env, state, random_actions(1, 1))
    with pytest.warns(UserWarning, match="did not repeat an episode"):
        env.load_state_dict(env.state_dict())


def test_a_resumed_fit_equals_a_whole_one(tmp_path):
    def fit(name, episodes, *more):
        change = "[{class_path: rb_torchrl.envs.PermuteActions, init_args: {after: 3}}]"
        options = ["--config=cartpole", "--model.runs=2", f"--model.env.wrappers={change}"]
        options += [f"--trainer.default_root_dir={tmp_path / name}"]
        main(["fit", *options, f"--trainer.max_epochs={episodes}", *more])
        return next((tmp_path / name).rglob("episodes.csv")).read_text()

    fit("half", 4)
    resumed = fit("rest", 8, f"--ckpt_path={next(tmp_path.rglob('*.ckpt'))}")
    assert resumed == fit("whole", 8)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("id=CartPol-v1", "id must name a Gymnasium task"),
        ("id=Pendulum-v1", "Discrete actions, got 'Pendulum-v1'"),
        ("id=no_such_package:Task-v0", "needs a package that is missing"),
        ("options={gravity: 1}", "options must be arguments of CartPole-v1"),
        ("max_episode_steps=0", "max_episode_steps must be at least 1, got 0"),
    ],
)
def test_a_task_that_cannot_work_is_refused_by_name(option, message, tmp_path, capsys):
    folder = f"--trainer.default_root_dir={tmp_path}"
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=cartpole", f"--model.env.{option}", folder])
    assert message in capsys.readouterr().err


def test_an_id_in_the_wrong_place_is_refused_with_the_right_one():
    with pytest.raises(ValueError, match="id='CartPole-v1'"):
        GymTask("CartPole-v1")
    with pytest.raises(ValueError, match=r"env must be .*partial\(GymTask"):
        SarsaModule("CartPole-v1")


def test_without_gymnasium_the_message_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    for name in ("gym_task", "copies", "changes", "extras"):
        monkeypatch.delitem(sys.modules, f"rb_torchrl.envs.{name}")
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=cartpole"])
    assert '".[gym]"' in capsys.readouterr().err


def test_actions_are_permuted_once_enough_episodes_have_ended():
    env, paid = PermuteActions(gym.make("SuiteCounter-v0", max_episode_steps=1), after=2), []
    for _ in range(4):
        env.reset()
        env.reset()
        paid.append(env.step(-1)[1])
    assert paid == [-1, -1, 0, 0]


def test_observations_turn_by_equal_angles_and_then_stay():
    plain = gym.make("CartPole-v1", max_episode_steps=1)
    env = RotateObservations(gym.make("CartPole-v1", max_episode_steps=1), after=2, over=4)
    for degrees in (0, 0, 45, 90, 135, 180, 180):
        seen = np.array([env.reset(seed=1)[0], env.step(0)[0]])
        true = np.array([plain.reset(seed=1)[0], plain.step(0)[0]])
        turned = (true[:, :2] + 1j * true[:, 2:]) * np.exp(1j * np.radians(degrees))
        np.testing.assert_allclose(seen[:, :2] + 1j * seen[:, 2:], turned, atol=1e-6)
