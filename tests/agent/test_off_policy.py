"""`OffPolicyModule`, against updates worked out with plain torch."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import (
    Bounded,
    Composite,
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import EnvBase, ExplorationType, GymEnv, SerialEnv, set_exploration_type
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, ValueOperator
from torchrl.objectives import DDPGLoss, SoftUpdate

from rb_torchrl import OffPolicyModule, RecencyPrioritizedSampler, RecencyPrioritizedSliceSampler
from rb_torchrl.agent import DQN, MLP, SAC, TD3, Algorithm
from rb_torchrl.envs import GridWorld, GymTask
from rb_torchrl.rivals import GeometricSampler, UniformSampler

TINY = partial(MLP, hidden=[8])
ROOM = partial(GridWorld, maps=[["S.G"]], slip=0.2, max_steps=5)
PENDULUM = partial(GymTask, id="Pendulum-v1", max_episode_steps=4)
AGENTS = {
    "dqn": {"env": ROOM, "algorithm": partial(DQN, network=TINY, target_period=3, epsilon_steps=9)},
    "sac": {"env": PENDULUM, "algorithm": partial(SAC, actor=TINY, critic=TINY)},
    "td3": {"env": PENDULUM, "algorithm": partial(TD3, actor=TINY, critic=TINY, policy_period=3)},
}


def small(agent="dqn", **options):
    sizes = {"capacity": 12, "batch_size": 6, "warm_up": 3, "seed": 0}
    return OffPolicyModule(**AGENTS[agent] | sizes | options)


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def rows_by_age(module):
    return module.memory.buffer.storage[:][module.sampler.column("serial", 0).argsort()]


class Aim(EnvBase):
    """One-step episodes whose best action, from 0 to 4, is 2 plus the observation."""

    batch_locked = True

    def __init__(self, copies):
        super().__init__(batch_size=[copies])
        self.observation_spec = Composite(observation=Bounded(-1, 1, (copies, 1)), shape=[copies])
        self.action_spec = Bounded(0, 4, (copies, 1))

    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def _reset(self, tensordict=None):
        cue = torch.randint(2, (*self.batch_size, 1), generator=self.generator) * 2.0 - 1
        return self.observation_spec.zero().set("observation", cue)

    def _step(self, tensordict):
        reward = -(tensordict["action"] - 2 - tensordict["observation"]).abs()
        return self.observation_spec.zero().update({"reward": reward, "done": reward <= 0})


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_updates_are_weighted_q_learning(fit, max_grad_norm):
    module = small(
        algorithm=partial(DQN, network=TINY, gamma=0.8, target_period=3, double=False),
        optimizer=partial(torch.optim.SGD, lr=0.3),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
        sampler=partial(RecencyPrioritizedSampler, alpha=1, beta=1),
        max_grad_norm=max_grad_norm,
        updates_per_step=0.5,
    )
    (ours,) = (part for part in module.algorithm.policy.modules() if isinstance(part, MLP))
    q, frozen, seen, buffer = copy.deepcopy(ours), copy.deepcopy(ours), [], module.memory.buffer
    update = buffer.update_priority

    def record(index, priorities):
        weight = module.sampler.probabilities()[index].reciprocal().float()
        seen.append((buffer[index].clone(), weight, priorities, len(module.episodes)))
        update(index, priorities)

    buffer.update_priority = record
    fit(module, 8)

    assert len(seen) == (sum(episode.steps for episode in module.episodes) - 3) // 2
    assert max(weight.max() / weight.min() for _, weight, *_ in seen) > 2
    for count, (batch, weight, priorities, episodes) in enumerate(seen, 1):
        after = batch["next"]
        best = frozen(after["observation"]).amax(1).detach() * ~after["terminated"][:, 0]
        value = q(batch["observation"])[range(6), batch["action"]]
        squared = (after["reward"][:, 0] + 0.8 * best - value) ** 2
        torch.testing.assert_close(priorities, squared, atol=1e-5, rtol=0)
        grads = torch.autograd.grad(weight @ squared / weight.sum(), [*q.parameters()])
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        size = 0.3 * 0.5**episodes * min(1, (max_grad_norm or norm) / norm)
        for parameter, grad in zip(q.parameters(), grads, strict=True):
            parameter.data -= size * grad
        if count % 3 == 0:
            frozen.load_state_dict(q.state_dict())
    torch.testing.assert_close(weights(ours), weights(q), atol=1e-5, rtol=0)


@pytest.mark.parametrize("agent", ["sac", "td3"])
def test_a_row_of_weight_zero_teaches_the_critics_nothing(fit, agent):
    def trained(spoiled):
        module = small(agent)
        sample = module.memory.sample

        def weighted_sample():
            batch, _ = sample()
            batch["next", "reward"][spoiled] += 100
            return batch, torch.tensor([0.0, 1, 1, 1, 1, 1])

        module.memory.sample, module.memory.prioritized = weighted_sample, False
        return weights(fit(module, 1))

    assert torch.equal(trained([0]), trained([]))
    assert not torch.equal(trained([1]), trained([]))


@pytest.mark.parametrize("algorithm", [partial(SAC, temperature=0.05), TD3])
def test_continuous_actions_are_learned(fit, algorithm):
    networks = dict.fromkeys(("actor", "critic"), partial(MLP, hidden=[32]))
    module = small(
        env=Aim,
        algorithm=partial(algorithm, **networks),
        optimizer=partial(torch.optim.Adam, lr=0.02),
        copies=20,
        capacity=400,
        batch_size=64,
        warm_up=100,
        updates_per_step=1.0,
    )
    fit(module, 230, barebones=True)
    actions = module.policy()(torch.tensor([[-1.0], [1.0]]))
    torch.testing.assert_close(actions, torch.tensor([[1.0], [3.0]]), atol=0.4, rtol=0)


@pytest.mark.parametrize(
    ("agent", "exploration"),
    [
        ("sac", lambda spec: None),
        ("td3", lambda spec: AdditiveGaussianModule(spec, sigma_init=0.2)),
        ("dqn", lambda spec: EGreedyModule(spec, eps_init=0.3)),
    ],
)
def test_exploration_is_that_of_torchrls_modules(agent, exploration):
    module = small(agent)
    ours, current = module.algorithm, module.task.current[0].expand(4000).clone()
    ours.schedule = 0.3, 0.3, 1
    theirs = Algorithm(ours.policy, ours.loss, None, exploration(module.task.env.action_spec[0]))
    torch.manual_seed(0)
    actions = [each.explore(current, module.device)["action"].float() for each in (ours, theirs)]
    spread = actions[1].std().item()
    torch.testing.assert_close(*map(torch.std_mean, actions), atol=0.08 * spread, rtol=0)


def test_td3s_actor_waits_for_the_critics(fit):
    module, actors = small("td3"), []
    note = LambdaCallback(on_after_backward=lambda *_: actors.append(weights(module.policy())))
    fit(module, 3, callbacks=[note])
    moved = [not torch.equal(*pair) for pair in pairwise(actors)]
    assert moved == [True, False, False] * 2 + [True, False]


def test_copies_feed_one_learner_and_every_episode_is_counted_once(fit):
    module = fit(small(copies=3, capacity=500, replay_period=2), 10)
    rows = module.memory.buffer.storage[:].reshape(-1, 3)
    expected, begun = [], [0] * 3
    for step, one in rows["next", "done"][..., 0].nonzero().tolist():
        expected.append((step + 1 - begun[one], rows["next", "reward"][step, one].item()))
        begun[one] = step + 1
    assert [episode[2:] for episode in module.episodes] == expected[:10]
    goes_on = ~rows["next", "done"][:-1, :, 0]
    assert torch.equal(rows["next", "observation"][:-1][goes_on], rows["observation"][1:][goes_on])
    at_goal = rows["next", "observation"][..., 2] == 1
    assert torch.equal(rows["next", "terminated"][..., 0], at_goal)
    assert module.algorithm.updates == rows.numel() - 3
    assert 0 < at_goal.sum() < len(expected)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("dqn", {"copies": 2, "scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=2)}),
        ("sac", {"replay_period": 3}),
        ("td3", {"copies": 2, "sampler": GeometricSampler, "updates_per_step": 0.4}),
    ],
)
def test_a_checkpoint_continues_as_an_unbroken_fit(fit, tmp_path, agent, options):
    fit(small(agent, **options), 3).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = fit(small(agent, **options), 6, ckpt_path=path)
    disturb = LambdaCallback(on_train_epoch_end=lambda *_: torch.rand(3))
    unbroken = fit(small(agent, **options), 6, callbacks=[disturb])
    loaded = OffPolicyModule.load_from_checkpoint(path)
    loaded.score(1)
    for module in (resumed, fit(loaded, 6)):
        assert module.episodes == unbroken.episodes
        assert torch.equal(weights(module), weights(unbroken))


@pytest.fixture(scope="module")
def trunk(fit, tmp_path_factory):
    """A module whose buffer has wrapped, and its checkpoint."""
    path = tmp_path_factory.mktemp("trunk") / "last.ckpt"
    (module := fit(small(), 7)).trainer.save_checkpoint(path)
    assert module.task.transitions % 12 and module.task.transitions > 12  # noqa: PT018
    return module, path


def test_settings_apply_on_resuming(fit, trunk):
    before, path = trunk
    module = small(
        algorithm=partial(DQN, network=TINY, gamma=0.5),
        optimizer=partial(torch.optim.Adam, lr=1e-30),
        sampler=partial(RecencyPrioritizedSampler, alpha=0.1, beta=0.5),
    )
    fit(module, 8, ckpt_path=path)
    assert module.algorithm.updates > before.algorithm.updates
    assert torch.equal(weights(module.policy()), weights(before.policy()))
    assert (module.algorithm.loss.value_estimator.gamma, module.sampler.alpha) == (0.5, 0.1)
    assert module.algorithm.epsilon == pytest.approx(1 - 0.95e-4 * (module.task.transitions - 3))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("seed", {"seed": 1}),
        ("copies", {"copies": 2}),
        ("algorithm", {"algorithm": DQN}),
        ("optimizer", {"optimizer": torch.optim.SGD}),
    ],
)
def test_settings_that_cannot_apply_are_refused(trunk, name, change):
    with pytest.raises(ValueError, match=f"model.{name}.* cannot change"):
        OffPolicyModule.load_from_checkpoint(trunk[1], **change)


def test_other_samplers_branch_from_one_checkpoint(fit, trunk):
    before, path = trunk
    branch = partial(OffPolicyModule.load_from_checkpoint, path)
    rows = rows_by_age(before).exclude("index")

    geometric = branch(sampler=partial(GeometricSampler, half_life=1))
    assert (geometric.memory.buffer.storage[:].exclude("index") == rows).all()
    chances = geometric.sampler.probabilities()
    torch.testing.assert_close(chances[1:], 2 * chances[:-1])

    short = branch(sampler=UniformSampler, capacity=5)
    assert (rows_by_age(short).exclude("index") == rows[-5:]).all()
    assert len(fit(short, 9).episodes) == 9
    assert short.episodes[:7] == before.episodes

    ranked = fit(
        branch(sampler=partial(RecencyPrioritizedSampler, alpha=1, beta=0), capacity=20), 1
    )
    errors = before.algorithm.evaluate(rows)[1][:, 0].double()
    torch.testing.assert_close(ranked.sampler.probabilities()[:12], errors / errors.sum())


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": partial(PrioritizedSampler, alpha=0.5, beta=0.5)},
        lambda: {"sampler": RandomSampler},
        lambda: {"buffer": TensorDictReplayBuffer},
        lambda: {"buffer": ReplayBuffer(storage=LazyTensorStorage(12))},
    ],
)
def test_any_torchrl_buffer_trains_and_resumes(fit, tmp_path, options):
    (first := fit(small(**options()), 5)).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    loaded = OffPolicyModule.load_from_checkpoint(path, **options())
    assert len(loaded.memory.buffer) == len(first.memory.buffer) == 12
    assert fit(loaded, 7).algorithm.updates > first.algorithm.updates


def own_ddpg(env):
    """Built as in a TorchRL script, with an optimiser for each network."""
    torch.manual_seed(0)
    actor = TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Tanh()), ["observation"], ["action"])

    class Critic(nn.Linear):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1))

    loss = DDPGLoss(actor, ValueOperator(Critic(4, 1), ["observation", "action"]))
    noise = AdditiveGaussianModule(env.action_spec_unbatched)
    parts = loss.actor_network_params, loss.value_network_params
    return {
        "env": env,
        "algorithm": Algorithm(actor, loss, SoftUpdate(loss, tau=0.1), noise),
        "optimizer": [torch.optim.Adam(part.parameters()) for part in parts],
    }


@pytest.mark.parametrize("copies", [None, 2])
def test_a_users_own_loss_networks_and_environment(fit, tmp_path, copies):
    def make():
        pendulum = partial(GymEnv, "Pendulum-v1", max_episode_steps=4)
        return own_ddpg(SerialEnv(copies, pendulum) if copies else pendulum())

    module = small(**make())
    start = weights(module)
    fit(module, 2).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert (weights(module) != start)[:9].all()
    policy, observations = module.policy(), torch.randn(5, 3, dtype=torch.float64)
    expected = module.algorithm.policy(observations.float())
    torch.testing.assert_close(policy(observations), expected)
    torch.testing.assert_close(
        torch.export.export(policy.module, (observations * 0,)).module()(observations)[0], expected
    )
    with pytest.raises(ValueError, match="env and algorithm and optimizer"):
        OffPolicyModule.load_from_checkpoint(path)
    resumed = fit(small(**make()), 4, ckpt_path=path)
    assert [episode.steps for episode in resumed.episodes] == [4] * 4
    assert resumed.score(3)[0].tolist() == [[4, 4, 4]]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_greedy_policy_is_torchrls_deterministic_one(agent):
    module = small(agent, copies=3)
    steps, policy = module.task.env.rollout(4, break_when_any_done=False), module.policy()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = module.algorithm.policy(steps.clone())["action"]
    torch.testing.assert_close(policy(steps)["action"], expected)
    example = {"observation": steps["observation"] * 0}
    exported = torch.export.export(policy, (), example).module()
    torch.testing.assert_close(exported(observation=steps["observation"]), expected)


def test_a_compiled_loss_trains_the_same_weights(fit):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = fit(small(compile={"backend": backend}), 3)
    assert graphs
    torch.testing.assert_close(weights(compiled), weights(fit(small(), 3)))


def test_lightnings_step_count_and_monitor_of_step_sizes(fit, tmp_path):
    module = small("sac", scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    options = {"logger": True, "default_root_dir": tmp_path, "max_steps": 6}
    fit(module, 99, callbacks=[LearningRateMonitor("epoch")], **options)
    assert (len(module.episodes), module.global_step) == (3, 9)
    assert module.trainer.callback_metrics["lr-Adam"] == pytest.approx(1e-3 / 4)


@pytest.mark.parametrize("agent", AGENTS)
def test_divergence_stops_the_fit_before_it_reaches_the_sampler(fit, agent):
    module = fit(small(agent, optimizer=partial(torch.optim.SGD, lr=1e30)), 20)
    assert module.diverged == {0: len(module.episodes) + 1}
    assert module.sampler.probabilities().isfinite().all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("warm_up", {"warm_up": -1}),
        ("updates_per_step", {"updates_per_step": 0}),
        ("max_grad_norm", {"max_grad_norm": float("nan")}),
        ("copies", {"env": GridWorld(2, maps=[["SG"]]), "copies": 3}),
        ("sampler", {"sampler": UniformSampler, "buffer": ReplayBuffer()}),
        ("env", {"algorithm": SAC}),
        ("env", {"env": PENDULUM}),
        ("gamma", {"algorithm": partial(DQN, gamma=2)}),
        ("target_entropy", AGENTS["sac"] | {"algorithm": partial(SAC, target_entropy=torch.nan)}),
        ("the output of Linear", {"algorithm": partial(DQN, network=lambda n, _: nn.Linear(n, 1))}),
        ("optimizer", {"optimizer": torch.optim.Adam(nn.Linear(1, 1).parameters())}),
    ],
)
def test_bad_arguments_are_named(name, options):
    with pytest.raises(ValueError, match=f"^{name} .*must"):
        small(**options)


def test_it_learns_from_slices_and_gives_each_row_its_own_priority(fit):
    sampler = partial(RecencyPrioritizedSliceSampler, alpha=1, beta=1, slice_len=2)
    module = small("sac", sampler=sampler, warm_up=8)
    update, updates = module.memory.buffer.update_priority, []
    module.memory.buffer.update_priority = lambda *given: (updates.append(given), update(*given))
    fit(module, 3)
    index, priorities = updates[-1]
    assert (index.view(3, 2).diff() == 1).all()
    assert len(priorities.unique()) > 1
    with pytest.raises(ValueError, match="1 for a slice sampler"):
        small("sac", sampler=sampler, copies=2)


@pytest.mark.cuda
@pytest.mark.parametrize("agent", AGENTS)
def test_a_fit_on_a_gpu_goes_on_on_the_cpu(fit, agent):
    before = weights(module := small(agent))
    trained = weights(fit(module, 2, accelerator="cuda"))
    assert module.algorithm.updates
    assert not torch.equal(before, trained)
    assert not torch.equal(trained, weights(fit(module, 3)))
