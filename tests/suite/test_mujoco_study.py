"""The MuJoCo study's learner, timetable, oracle and scores."""

import json
import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

pytest.importorskip("mujoco")

from benchmarks import small_sac
from benchmarks.mujoco_study import learner, sac, scores
from benchmarks.mujoco_study.runs import BRANCHES, Tree


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """Compiling the kernels would take far longer than running them as Python."""
    for module in (sac, learner):
        for name, kernel in list(vars(module).items()):
            if hasattr(kernel, "py_func"):
                monkeypatch.setattr(module, name, kernel.py_func)


def network(weights, shapes, inputs):
    sizes = list(map(math.prod, shapes))
    parts = [part.view(shape) for part, shape in zip(weights.split(sizes), shapes, strict=True)]
    for matrix, bias in zip(parts[::2], parts[1::2], strict=True):
        outputs = inputs @ matrix + bias
        inputs = outputs.relu()
    return outputs


def test_an_update_agrees_with_autograd_and_adam():
    torch.manual_seed(0)
    loss, importance = learner.SmallLoss(3, 2), torch.rand(6)
    loss.weights.data += 0.05 * torch.randn_like(loss.weights)  # Unlike the targets, with biases.
    state, action, reward, after = (torch.randn(6, size) for size in (3, 2, 1, 3))
    terminated = torch.arange(6)[:, None] < 2
    outcome = {"observation": after, "reward": reward, "terminated": terminated}
    rows = {"observation": state, "action": action, "priority_weight": importance, "next": outcome}
    agent, rng, loss.agent.rng = loss.agent, np.random.default_rng(1), np.random.default_rng(1)
    weights = loss.weights.detach().clone().requires_grad_()
    actor, critics, log_temperature = weights.split(
        [agent.actor.weights.size, len(loss.targets), 1]
    )
    temperature = log_temperature.exp().item()

    def values(critics, state, action):
        return network(critics, agent.critics.shapes, torch.cat([state, action], 1))[..., 0]

    def soft_value(critics, state):
        mean, log_spread = network(actor, agent.actor.shapes, state)[0].chunk(2, 1)
        normal = torch.distributions.Normal(mean, log_spread.exp())
        raw = mean + normal.scale * torch.from_numpy(rng.standard_normal((6, 2), np.float32))
        log = (normal.log_prob(raw) - (1 - raw.tanh() ** 2).log()).sum(1)
        return values(critics, state, raw.tanh()).amin(0) - temperature * log, log.detach()

    later = soft_value(loss.targets, after)[0].detach() * ~terminated[:, 0]
    errors = values(critics, state, action) - (reward[:, 0] + small_sac.GAMMA * later)
    value, log = soft_value(critics.detach(), state)
    by_row = (errors**2).sum(0) / 2 - value - log_temperature * (log - 2)
    (by_row @ importance / importance.sum()).backward()

    _, priorities = loss.evaluate(TensorDict(rows, [6]))
    torch.testing.assert_close(priorities, errors.abs().amax(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(loss.weights.grad, weights.grad, atol=1e-4, rtol=0)
    weights.grad = loss.weights.grad
    own, adam = learner.SmallAdam([loss.weights]), torch.optim.Adam([weights], small_sac.STEP_SIZE)
    own.step()
    adam.step()
    sizeable = weights.grad.abs() > 1e-3  # The two add their epsilon at different scales.
    torch.testing.assert_close(loss.weights[sizeable], weights[sizeable], atol=2e-6, rtol=0)


def test_changes_fall_on_their_steps_and_the_oracle_follows_them(tmp_path):
    tree = Tree(tmp_path, "Hopper", seed=1, trunk=33, length=17)
    tree.grow("reversed", "uniform")
    assert {33, 50, 67} <= set(np.cumsum(tree.result("reversed", "uniform")["steps"]))

    for stop, factor, drawn in ((50, -1, np.r_[33:50]), (67, 1, np.r_[:33, 50:67])):
        module = tree.fit("reversed", "oracle", 33, stop)[1]
        assert module.sampler.probabilities().nonzero()[:, 0].tolist() == drawn.tolist()
        assert set(module.sampler.factors[stop - 17 :]) == {factor}
    counts = tree.fit("dead", "curious", 33, 50)[1].sampler.counts()
    assert counts[:50].tolist() == [64] * 33 + [0] * 17


def test_regret_is_measured_from_the_oracle_in_each_stretch(tmp_path):
    trees = [Tree(tmp_path, "Task", seed, trunk=2, length=4) for seed in range(3)]
    for tree in trees:
        for sampler, lost in {"oracle": 0, "default": 1, "per": 4, "uniform": 8}.items():
            for branch in BRANCHES:
                steps, returns = [2, 1, 3], [99, 10 * tree.seed - 4 * lost, 0]
                if branch == "reversed":
                    steps, returns = [*steps, 4], [*returns, -8 * lost]
                tree.file(branch, sampler).parent.mkdir(parents=True, exist_ok=True)
                result = {"steps": steps, "returns": returns}
                tree.file(branch, sampler).write_text(json.dumps(result))
    regret = scores.regrets(trees, ["default", "per", "uniform"])
    np.testing.assert_allclose(regret["default"], [[1] * 3, [2] * 3, [1] * 3, [1] * 3, [1] * 3])
    overall = [each.mean(0) for each in regret.values()]
    np.testing.assert_allclose(scores.paired(scores.over_best, *overall), 0.25)
    # Pairing takes out what the seeds share.
    own, oracle = (scores.reward(trees, name, "dead") for name in ("default", "oracle"))
    np.testing.assert_allclose(scores.paired(np.subtract, oracle, own), 1)
