"""What can be done with a trained module: monitor it, load it, run it and test it."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, SerialEnv, VecNormV2

from rb_torchrl import OffPolicyModule, RecencyPrioritizedSampler, RecencyReplayBuffer, SarsaModule
from rb_torchrl.agent import DQN, MLP
from rb_torchrl.agent.age_chart import AgeChart
from rb_torchrl.agent.config import quiet_lightning
from rb_torchrl.envs import BlockingMaze, GridWorld, GymTask

ROOM = partial(GridWorld, maps=[["S.G"], ["SG."]], changes=[30], max_steps=6)
MAZE = partial(BlockingMaze, max_steps=5)


def sarsa(env=ROOM, **options):
    return SarsaModule(env, **{"seeds": [0, 1], "capacity": 200, "hidden": [16]} | options)


def dqn(env=ROOM, **options):
    algorithm = partial(DQN, network=partial(MLP, hidden=[16]))
    return OffPolicyModule(env, algorithm, seed=0, capacity=200, batch_size=4, warm_up=0, **options)


BOTH = pytest.mark.parametrize("make", [sarsa, dqn])


class OwnRoom(GridWorld):
    def __init__(self, batch_size, width=2):
        super().__init__(batch_size, maps=[["S" + "." * width + "G"]], max_steps=3)


@BOTH
def test_a_checkpoint_opens_on_a_machine_too_small_to_train_it(fit, make, tmp_path, monkeypatch):
    module = fit(make(), 2)
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt")
    monkeypatch.setattr("rb_torchrl.limits.machine_memory", lambda: 1000)
    assert type(module).load_from_checkpoint(tmp_path / "saved.ckpt").episodes == module.episodes
    with pytest.raises(ValueError, match="of memory"):
        make()


@BOTH
def test_every_logged_scalar_reaches_the_callbacks(fit, make, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="episode/steps")
    options = {"logger": True, "enable_checkpointing": True, "default_root_dir": tmp_path}
    module = fit(make(), 5, callbacks=[best], log_every_n_steps=1, **options)
    board = EventAccumulator(module.trainer.log_dir).Reload()
    logged = {tag: board.Scalars(tag)[-1].value for tag in board.Tags()["scalars"]}
    assert logged == {tag: value.item() for tag, value in module.trainer.callback_metrics.items()}
    manual = (Path(__file__).parents[2] / "docs/plots.md").read_text()
    assert [tag for tag in logged if f"`{tag}`" not in manual] == []
    steps = [event.value for event in board.Scalars("episode/steps")]
    with quiet_lightning():
        module.trainer.test(module, ckpt_path="best", verbose=False)
    assert len(module.tally.by_run[0]) >= steps.index(min(steps)) + 1
    assert torch.load(best.best_model_path)["epoch"] == steps.index(min(steps))


@BOTH
def test_early_stopping_needs_no_logger_and_sees_fresh_diagnostics(fit, make):
    stop = EarlyStopping("replay/rows", mode="max", stopping_threshold=20, patience=9)
    steps = [episode.steps for episode in fit(make(), 99, callbacks=[stop]).tally.by_run[0]]
    assert sum(steps) > 20
    assert len(steps) < 9


@pytest.mark.parametrize(
    "env",
    [
        MAZE,
        GymTask,
        partial(GymTask, id="FrozenLake-v1"),
        partial(GymTask, id="MinAtar/Breakout-v1"),
        lambda copies: SerialEnv(copies, lambda: GymEnv("CartPole-v1")),
    ],
)
def test_the_policy_takes_the_best_action_on_the_tasks_own_observations(env):
    module = sarsa(env, bias=False)
    env, policy = module.task.env, module.policy(run=1)
    torch.manual_seed(0)
    observations = env.observation_spec.rand([64])["observation"].transpose(0, 1)
    if module.task.shape == (4,):
        observations = torch.randn_like(observations)
    stored = observations.argmax(2) if module.task.shape == (54,) else observations
    best = module.learner.network(list(module.parameters()), stored)[1].argmax(1)
    assert len(best.unique()) > 1
    assert torch.equal(module(observations)[1].argmax(1), best)
    actions = policy(TensorDict(observation=observations[1], batch_size=[64]))["action"]
    assert torch.equal(actions if actions.ndim == 1 else actions.argmax(1), best)
    assert torch.equal(policy(observations[1, 0]), actions[0])
    exported = torch.export.export(policy.module, (observations[0],)).module()
    assert torch.equal(exported(observations[1]), actions)
    assert env.full_action_spec.is_in(env.rollout(2, policy)[:, 0].select("action"))


@BOTH
def test_a_wrong_shape_is_refused(make):
    policy = make(MAZE).policy()
    assert BlockingMaze().rollout(3, policy)["action"].shape == (3,)
    for wrong in (torch.zeros(53), torch.zeros(54, 1), torch.tensor(3)):
        with pytest.raises(ValueError, match=r"shape \[54\]"):
            policy(wrong)
    with pytest.raises(ValueError, match="run must"):
        make().policy(run=2)


def test_the_modules_own_values_take_the_mazes_observations_and_can_be_traced():
    module, states = sarsa(MAZE), torch.tensor([[3, 50], [7, 0]])
    one_hot = torch.eye(54)[states]
    torch.testing.assert_close(module(one_hot), module(states))
    torch.testing.assert_close(module(one_hot[:, 0]), module(states)[:, 0])
    traced = torch.export.export(module, (states * 0,)).module()
    torch.testing.assert_close(traced(states), module(states))
    for wrong in (one_hot[0, 0], one_hot[:1], one_hot[..., :9], states[0], states[None]):
        with pytest.raises(ValueError, match="observations must"):
            module(wrong)


def test_one_hot_integers_are_not_taken_for_indices():
    module = sarsa(lambda copies: SerialEnv(copies, lambda: GymEnv("FrozenLake-v1")))
    own = module.task.env.reset()["observation"]
    torch.testing.assert_close(module(own), module(own.argmax(1, keepdim=True))[:, 0])
    assert module(torch.arange(16).expand(2, -1)).shape == (2, 16, 4)


def test_the_test_scores_each_runs_policy_on_the_last_task_and_disturbs_nothing(fit):
    make = partial(sarsa, lr=0.01, target="q_learning", gamma=0.5)
    module = fit(make(), 30)
    assert module.score(2)[0].tolist() == [[2, 2], [2, 2]]  # After the change it would be 1.
    with quiet_lightning():
        results = Trainer(logger=False, enable_progress_bar=False).test(module, verbose=False)
    assert results == [{"test/steps": 2, "test/return": 1}]
    assert fit(module, 33).episodes == fit(make(), 33).episodes
    assert module.score(1)[0].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "env",
    [
        partial(GymTask, wrappers=[NormalizeObservation, NormalizeReward], max_episode_steps=9),
        lambda copies: GymTask(copies, max_episode_steps=9).append_transform(
            VecNormV2(["observation"])
        ),
    ],
)
@BOTH
@pytest.mark.filterwarnings("error:the task did not repeat")
def test_resuming_and_testing_keep_running_statistics(fit, make, env, tmp_path):
    fit(make(env), 2).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed, unbroken = fit(make(env), 3, ckpt_path=path), fit(make(env), 3)
    (tested := fit(make(env), 2)).score(1)
    for module in (resumed, fit(tested, 3)):
        assert (module.memory.buffer.storage[:] == unbroken.memory.buffer.storage[:]).all()


def test_a_serial_env_trains_and_resumes_from_new_episodes(fit, tmp_path):
    def env(copies):
        return SerialEnv(copies, lambda: GymEnv("CartPole-v1", max_episode_steps=7))

    fit(sarsa(env), 2).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert [e.steps for e in fit(sarsa(env), 3, ckpt_path=path).episodes] == [7] * 6


@pytest.fixture(scope="module")
def saved(fit, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "last.ckpt"
    (module := fit(sarsa(partial(OwnRoom, width=3)), 2)).trainer.save_checkpoint(path)
    return module, path


def test_a_checkpoint_loads_by_itself_with_the_users_own_class(saved):
    module, path = saved
    loaded = SarsaModule.load_from_checkpoint(path)
    assert (type(loaded.task.env), loaded.episodes) == (OwnRoom, module.episodes)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    with pytest.raises(ValueError, match="of the module 'sarsa'"):
        OffPolicyModule.load_from_checkpoint(path)


def rewritten(path, folder, **arguments):
    checkpoint = torch.load(path)
    checkpoint["rb_torchrl"]["recipe"]["arguments"] |= arguments
    torch.save(checkpoint, folder / "other.ckpt")
    return folder / "other.ckpt"


def call(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": call("not_yet_imported.Room")},
        {"env": call("builtins.print")},
        {"env": call(f"{__name__}.sarsa")},
        {"env": call(f"{__name__}.GymEnv")},
        {"env": call("rb_torchrl.envs.GymTask", id="not_yet_imported:Task-v0")},
        {"env": call("rb_torchrl.envs.GymTask", wrappers=[call("gymnasium.wrappers.RecordVideo")])},
        {"writer": call("pathlib.Path")},
        {"buffer": call("torchrl.data.RayReplayBuffer")},
        {"buffer": call("rb_torchrl.RecencyReplayBuffer", service_backend="no such service")},
    ],
)
def test_a_checkpoint_cannot_choose_code_to_run(saved, tmp_path, monkeypatch, arguments):
    (tmp_path / "not_yet_imported.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="may not choose code"):
        SarsaModule.load_from_checkpoint(rewritten(saved[1], tmp_path, **arguments))
    assert "not_yet_imported" not in sys.modules


def test_a_trusted_module_is_imported(saved, tmp_path, monkeypatch):
    (tmp_path / "my_rooms.py").write_text(
        "from rb_torchrl.envs import GridWorld\nclass OwnRoom(GridWorld): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    path = rewritten(saved[1], tmp_path, env=call("my_rooms.OwnRoom", maps=[["S...G"]]))
    loaded = SarsaModule.load_from_checkpoint(path, trusted=["my_rooms"])
    assert type(loaded.task.env) is sys.modules.pop("my_rooms").OwnRoom


def test_a_change_is_told_at_its_episode(fit, tmp_path):
    def told(module, episodes, ckpt_path=None):
        fit(module, episodes, ckpt_path, logger=True, default_root_dir=tmp_path)
        board = EventAccumulator(module.trainer.log_dir, {"tensors": 0}).Reload()
        return board.Tensors("replay/change/text_summary")

    make = partial(sarsa, seeds=[0], epsilon_decay=1.0, capacity=2000)
    events, change = told(module := make(), 70), module.sampler.changes()[0]
    ends = torch.tensor([episode.steps for episode in module.episodes]).cumsum(0)
    assert 30 < events[0].step == (ends < change.found).sum() + 1
    assert f"transition {change.found}." in events[0].tensor_proto.string_val[0].decode()
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert [event.step for event in told(make(), 71, path)] == [event.step for event in events]


def test_the_chart_shows_the_weight_of_each_age():
    sampler, chart = RecencyPrioritizedSampler(400, alpha=1, beta=0), AgeChart()
    buffer = RecencyReplayBuffer(storage=LazyTensorStorage(400), sampler=sampler)
    for episode, priority in ((1, 1.0), (2, 3.0)):
        buffer.extend(TensorDict(td_error=torch.full([200], priority), batch_size=[200]))
        chart.add(episode, sampler)
    table = torch.from_numpy(chart.table())
    assert table[:70, 0].isnan().all()
    for part, weight in ((table[80:, 0], 1), (table[:70, -1], 0.5), (table[80:, -1], 1.5)):
        torch.testing.assert_close(part, torch.full_like(part, weight))
