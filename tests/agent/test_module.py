import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, OneHot, TensorDictReplayBuffer
from torchrl.envs import EnvBase

from rb_torchrl import RecencyPrioritizedSampler, RecencyWriter, SarsaModule
from rb_torchrl.agent.config import load_config, train
from rb_torchrl.envs import BlockingMaze, GridWorld

SHORT_MAZE = partial(BlockingMaze, changes=[2], slip=0.2, max_steps=12)
ROOM = partial(GridWorld, maps=[["S.#", "..G"]], slip=0.2, max_steps=9)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def sampler(alpha=0.5, beta=0.5, tau=0.1, **options):
    return partial(RecencyPrioritizedSampler, alpha=alpha, beta=beta, tau=tau, **options)


def small(**options):
    return SarsaModule(**{"env": ROOM, "sampler": sampler(), "capacity": 20, "lr": 0.01} | options)


class Cue(EnvBase):
    """One-step episodes that pay 1 for the action that the observation shows."""

    batch_locked = True

    def __init__(self, copies, kind):
        super().__init__(batch_size=[copies])
        self.key = "pixels" if kind == "pixels" else "observation"
        self.cues, spec = {
            "vectors": (torch.tensor([[1.0, -1, 0], [-1, 1, 0]]), Bounded(-1, 1, (copies, 3))),
            "categories": (torch.arange(2), Categorical(2, (copies,))),
            "pixels": (
                (torch.eye(2, dtype=torch.uint8) * 255).repeat(1, 25).view(2, 5, 5, 2),
                Bounded(0, 255, (copies, 5, 5, 2), dtype=torch.uint8),
            ),
        }[kind]
        self.observation_spec = Composite({self.key: spec}, shape=[copies])
        self.action_spec = OneHot(2, (copies, 2))

    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def _reset(self, tensordict=None):
        self.cue = torch.randint(2, self.batch_size, generator=self.generator)
        return self.observation_spec.zero().set(self.key, self.cues[self.cue])

    def _step(self, tensordict):
        reward = tensordict["action"].gather(1, self.cue[:, None]).float()
        return self.observation_spec.zero().update({"reward": reward, "done": reward >= 0})


def test_defaults_work_with_a_plain_trainer(tmp_path):
    module = SarsaModule(SHORT_MAZE)
    Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path).fit(module)
    assert [episode[:2] for episode in module.episodes] == [(0, 1), (0, 2)]
    assert {".ckpt", ".csv"} <= {path.suffix for path in tmp_path.rglob("*")}
    assert isinstance(SarsaModule().task.env, BlockingMaze)


@pytest.mark.parametrize(("target_period", "bias"), [(None, True), (4, True), (None, False)])
@pytest.mark.parametrize("include_newest", [False, True])
def test_updates_are_algorithm_1s(fit, include_newest, target_period, bias):
    """The same batches, given to `torch.nn` and `torch.optim`, lead to the same weights."""
    options = {"include_newest": include_newest, "target_period": target_period, "bias": bias}
    module, linear = small(seeds=[1], gamma=0.8, **options), partial(nn.Linear, bias=bias)
    q = nn.Sequential(linear(6, 6), nn.ReLU(), linear(6, 3), nn.ReLU(), linear(3, 4))
    for theirs, ours in zip(q.parameters(), [*module.parameters()][:: 2 - bias], strict=True):
        theirs.data = ours[0].detach().T.reshape(theirs.shape).clone()
    frozen = q if target_period is None else copy.deepcopy(q)
    optimiser = torch.optim.Adam(q.parameters(), 0.01)
    module.memory.open(torch.device("cpu"))
    buffer, batches, priorities = module.memory.buffer, [], []
    sample, update = buffer.sample, buffer.update_priority

    def recorded_sample(count):
        batch = sample(count)
        newest = buffer.storage[[len(batches) % 20]].set("priority_weight", torch.ones(1))
        drawn = batch.select(*newest.keys())
        batches.append(torch.cat([drawn, newest]) if include_newest else drawn)
        return batch

    buffer.sample = recorded_sample
    buffer.update_priority = lambda index, new: (priorities.append(new), update(index, new))
    fit(module, 8)

    assert len(batches) == sum(episode.steps for episode in module.episodes)
    for count, (batch, priority) in enumerate(zip(batches, priorities, strict=True), 1):
        after, rows = batch["next"], range(10)
        next_value = frozen(torch.eye(6)[after["observation"]])[rows, after["action"]].detach()
        target = after["reward"][:, 0] + 0.8 * next_value * ~after["terminated"][:, 0]
        error = target - q(torch.eye(6)[batch["observation"]])[rows, batch["action"]]
        torch.testing.assert_close(priority, error.abs()[: 10 - include_newest], atol=1e-4, rtol=0)
        optimiser.zero_grad()
        (batch["priority_weight"] * error**2).mean().backward()
        optimiser.step()
        if target_period and count % target_period == 0:
            frozen.load_state_dict(q.state_dict())
    torch.testing.assert_close(module(torch.arange(6)[None])[0], q(torch.eye(6)), atol=1e-4, rtol=0)


def test_stored_transitions_follow_each_other_and_keep_real_last_states(fit):
    module = fit(small(seeds=[0], capacity=500), 30)
    rows = module.memory.buffer.storage[:]
    last = torch.tensor([episode.steps for episode in module.episodes]).cumsum(0) - 1
    inner = torch.tensor([row for row in range(len(rows)) if row not in last])
    assert torch.equal(rows["next", "observation"][inner], rows["observation"][inner + 1])
    assert torch.equal(rows["next", "action"][inner], rows["action"][inner + 1])
    assert torch.equal(rows["next", "terminated"][:, 0], rows["next", "observation"] == 5)
    assert rows["next", "reward"][last, 0].tolist() == [e.return_ for e in module.episodes]
    assert 0 < rows["next", "terminated"].sum() < 30
    assert (rows["observation"][last[:-1] + 1] == 0).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"env": SHORT_MAZE},
        {"include_newest": True, "target": "expected_sarsa", "replay_period": 3},
        {"include_newest": True, "batch_size": 1, "target": "q_learning"},
        {"target": "resampled_sarsa", "target_period": 3},
        {"writer": partial(RecencyWriter, evict="redundant")},
    ],
)
def test_a_run_depends_on_its_own_seed_and_settings_alone(fit, assert_same_run, options):
    grid = sampler([1, 0.5, 0], [1, 0.4, 0], [0, 0.1, 1], min_weight=[0, 0.01, 0.1])
    own = {"lr": [0.1, 0.01, 0.02], "epsilon": [0.1, 1, 0.5], "epsilon_decay": [1, 0.99, 0.5]}
    crowd = fit(small(seeds=[3, 7, 5], sampler=grid, **own, **options), 6)
    alone = fit(small(seeds=[7], sampler=sampler(0.5, 0.4, 0.1, min_weight=0.01), **options), 6)
    assert_same_run(crowd, 1, alone, 0)


def test_default_seeds_ignore_the_population_and_differ_by_global_seed():
    def seeds(seed, runs):
        torch.manual_seed(seed)
        return small(runs=runs).seeds

    assert seeds(1, 2) == seeds(1, 5)[:2]
    assert len({*seeds(0, 5), *seeds(1, 5)}) == 10


def test_finished_runs_make_no_more_updates(fit):
    module = fit(small(seeds=[0, 1, 2, 3], replay_period=2), 5)
    steps = [sum(e.steps for e in module.episodes if e.run == run) for run in range(4)]
    assert len(set(steps)) > 1
    assert module.learner.updates.tolist() == [count // 2 for count in steps]


def test_a_diverged_run_is_stopped_and_harms_no_other(fit, assert_same_run):
    module = fit(small(seeds=[4, 7], lr=[1e30, 0.01]), 6)
    assert module.diverged == {0: 1}
    assert {episode.run for episode in module.episodes} == {1}
    assert module.memory.sampler.probabilities().isfinite().all()
    assert_same_run(module, 1, fit(small(seeds=[7]), 6), 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["vectors", "categories", "pixels"])
@pytest.mark.slow_to_pretend
def test_learns_any_torchrl_task(fit, kind, device):
    module = small(env=partial(Cue, kind=kind), seeds=[0, 1], hidden=[32], epsilon_decay=1.0)
    fit(module, 100, accelerator=device)
    values = module(torch.stack([module.task.env.cues] * 2))
    torch.testing.assert_close(values, torch.eye(2).expand(2, 2, 2), atol=0.1, rtol=0)
    assert module.memory.buffer.storage[:]["action"].device.type == device
    assert module.memory.sampler.device.type == device


@pytest.mark.parametrize("agent", ["online", "uniform", "cer", "per", "recency"])
def test_each_agent_learns_a_small_room(agent):
    room = {"class_path": "rb_torchrl.envs.GridWorld", "init_args": {"maps": [["S..", "#.G"]]}}
    overrides = {"model.env": room, "model.lr": 0.005, "model.hidden": [32], "model.runs": 4}
    overrides |= {"model.epsilon_decay": 0.9, "model.min_epsilon": 0.1, "model.env.max_steps": 20}
    config = load_config("blocking_maze", f"agents/{agent}", overrides=overrides)
    config["trainer"]["max_epochs"], told = 40, []
    module = train(config, told.append)
    assert told == list(range(1, 41))
    assert np.median([e.steps for e in module.episodes if e.episode > 30]) == 3


def test_a_stock_buffer_can_stand_in(fit, assert_same_run):
    stock = fit(small(seeds=[1, 2], buffer=TensorDictReplayBuffer), 4)
    assert_same_run(stock, 1, fit(small(seeds=[1, 2]), 4), 1)


def test_processor_settings_are_restored(fit):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fit(small(), 1)
        assert torch.get_num_threads() == 2
        assert sys.float_info.min / 2 > 0
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("runs", {"runs": 0}),
        ("runs", {"runs": 3, "seeds": [1, 2]}),
        ("seeds", {"seeds": []}),
        ("lr", {"lr": [0.1, 0.2]}),
        ("lr", {"lr": float("nan")}),
        ("epsilon", {"epsilon": [0.1, 0.2]}),
        ("epsilon_decay", {"runs": 2, "epsilon_decay": [1, 1.5]}),
        ("gamma", {"gamma": 1.5}),
        ("capacity", {"capacity": 0}),
        ("target_period", {"target_period": 0}),
        ("target", {"target": "td"}),
        ("hidden", {"hidden": [0]}),
        ("min_epsilon", {"epsilon": 0.1, "min_epsilon": 0.2}),
        ("env", {"env": lambda copies: BlockingMaze()}),
    ],
)
def test_bad_arguments_are_named(name, options):
    with pytest.raises(ValueError, match=f"^{name} must"):
        small(**options)


@pytest.mark.parametrize(
    "options",
    [{}, {"replay_period": 3, "target_period": 2}, {"batch_size": 1, "include_newest": True}],
)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow_to_pretend
def test_a_checkpoint_continues_as_an_unbroken_fit(fit, assert_same_run, tmp_path, options, device):
    make = partial(small, seeds=[0, 1, 2], **options)
    fit = partial(fit, accelerator=device)
    fit(make(), 4).trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed, unbroken = fit(make(), 9, ckpt_path=tmp_path / "last.ckpt"), fit(make(), 9)
    for run in range(3):
        assert resumed.tally.by_run[run] == unbroken.tally.by_run[run]
        if device == "cpu":  # CUDA adds up gradients in no fixed order
            assert_same_run(resumed, run, unbroken, run)


@pytest.mark.cuda
@pytest.mark.parametrize("resumes", [False, True])
def test_a_second_fit_on_another_device_keeps_the_buffer(fit, tmp_path, resumes):
    module, saved = small(seeds=[0, 1]), None
    for episodes, device in enumerate(("cpu", "cuda", "cpu"), 1):
        module = fit(small(seeds=[0, 1]) if saved else module, episodes, saved, accelerator=device)
        if resumes:
            module.trainer.save_checkpoint(saved := tmp_path / "last.ckpt")
        assert module.sampler.device.type == device
        assert module.sampler.store.writes.tolist() == module.tally.steps.tolist()
        assert module.sampler.store.filled.tolist() == module.tally.steps.clip(max=20).tolist()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the pretend GPU")
@pytest.mark.parametrize(
    "options", [{}, {"target": "expected_sarsa", "target_period": 2, "include_newest": True}]
)
def test_a_step_on_a_gpu_waits_for_its_actions_and_its_errors_alone(fit, gpu, options):
    waits, module = [], small(seeds=[0, 1, 2], sampler=sampler(tau="auto"), **options)
    step = module._step

    def counted(cohort):
        gpu.reset()
        ended = step(cohort)
        waits.append(len(gpu.waits))
        return ended

    module._step = counted
    fit(module, 2, accelerator="cuda")
    assert set(waits[1:]) == {2}
