"""The targets, the policy, the network and Adam, each against a reference of its own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rb_torchrl.agent.sarsa import targets
from rb_torchrl.agent.sarsa.adam import Adam
from rb_torchrl.agent.sarsa.exploration import epsilon_greedy, epsilon_schedule
from rb_torchrl.agent.sarsa.network import QNetwork

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("sarsa", [2, 2]),
        ("q_learning", [10, 10]),
        ("expected_sarsa", [0.7 * 10 + 0.3 * 5, 10]),
        ("resampled_sarsa", [3, 10]),  # 0.25 is in the last third of the exploring 0.3
    ],
)
def test_rules_by_hand(rule, expected, device):
    values = torch.tensor([[[2.0, 10.0, 3.0]]] * 2, device=device)
    stored = torch.zeros(2, 1, 1, dtype=torch.int64, device=device)
    successor = targets.Successor(values, stored, np.array([0.3, 0.0]), np.full((2, 1), 0.25))
    assert targets.RULES[rule](successor)[:, 0, 0].tolist() == pytest.approx(expected)


def test_truncation_bootstraps_and_termination_does_not():
    terminated = torch.tensor([False, True])
    target = targets.td_target(torch.ones(2), terminated, torch.full((2,), 10.0), 0.9)
    assert target.tolist() == [10, 1]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(-1, 1), min_size=1, max_size=5), st.floats(0, 1))
def test_epsilon_greedy_has_the_right_shares(values, epsilon):
    count = 2000
    chance = np.r_[np.arange(count - 1) / (count - 1), np.nextafter(1, 0)][None]
    table = np.tile(np.float32(values), (1, count, 1))
    actions = epsilon_greedy(table, np.full((1, count), epsilon), chance)[0]
    best = np.equal(values, max(values))
    expected = epsilon / len(values) + (1 - epsilon) * best / best.sum()
    assert np.bincount(actions, minlength=len(values)) / count == pytest.approx(expected, abs=2e-3)


def test_what_underflow_leaves_of_an_order_is_a_tie():
    values = np.float32([[[-3.33e-34, -3.36e-34]] * 2, [[2e-12, 1e-12]] * 2])
    chance = np.array([[0.25, 0.75]] * 2)
    assert epsilon_greedy(values, np.zeros((2, 2)), chance).tolist() == [[0, 1], [0, 0]]


def test_epsilon_decays_by_episode_to_its_floor():
    schedules = np.array([[1, 0.5, 0.2], [1, 0.5, 0.2], [0.1, 1, 0]])
    epsilon = epsilon_schedule(np.array([0, 2, 7]), schedules)
    assert epsilon.tolist() == [[1, 0.5], [0.25, 0.2], [0.1, 0.1]]


def reference_network(network, weights, run):
    """One run's network, from `torch.nn`."""
    layers, convolutions = [], len(network.strides)
    for position, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        weight, bias = weight[run].detach().cpu(), bias[run].detach().cpu()
        if position < convolutions:
            layer = nn.Conv2d(1, 1, 1, stride=network.strides[position])
        else:
            layers.append(nn.Flatten())
            layer, weight = nn.Linear(1, 1), weight.T
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias.flatten())
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["states", "no hidden", "vectors", "channels first", "pixels"])
def test_values_and_gradients_match_torch_nn(kind, device):
    torch.manual_seed(0)
    shape = {"channels first": (2, 6, 7), "pixels": (40, 44, 3)}.get(kind, (11,))
    indexed = kind in ("states", "no hidden")
    if indexed:
        observations = torch.randint(11, (3, 8))
        inputs = torch.eye(11)[observations]
    elif kind == "pixels":
        observations = torch.randint(256, (3, 8, *shape), dtype=torch.uint8)
        inputs = observations.permute(0, 1, 4, 2, 3) / 255
    else:
        observations = inputs = torch.randn(3, 8, *shape)
    network = QNetwork(shape, 4, [] if kind == "no hidden" else None, indexed)
    weights = [weight.to(device) for weight in network.initial_weights([5, 6, 7])]
    without_graph = network.evaluator(weights)(observations.to(device)).cpu()
    values = network([weight.requires_grad_() for weight in weights], observations.to(device))
    grads = torch.autograd.grad(values.square().sum(), weights)

    close = {"atol": 1e-5, "rtol": 1e-4} if device == "cpu" else {"atol": 1e-2, "rtol": 1e-2}
    for run in range(3):
        reference = reference_network(network, weights, run)
        expected = reference(inputs[run])
        expected.square().sum().backward()
        torch.testing.assert_close(values[run].cpu(), expected, **close)
        torch.testing.assert_close(without_graph[run], expected, **close)
        for ours, theirs in zip(grads, reference.parameters(), strict=True):
            theirs = theirs.grad.T if theirs.ndim == 2 else theirs.grad
            torch.testing.assert_close(ours[run].cpu().view(theirs.shape), theirs, **close)


def test_default_network_is_the_papers_with_torchs_initialisation():
    weights = QNetwork((54,), 4, None, True).initial_weights([0])[::2]
    assert [tuple(weight.shape[1:]) for weight in weights] == [(54, 54), (54, 27), (27, 4)]
    for weight in weights:
        assert 0.9 < -weight.min() * weight.shape[1] ** 0.5 <= 1
        assert 0.9 < weight.max() * weight.shape[1] ** 0.5 <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [True, False])
def test_adam_matches_torch_with_a_step_size_and_count_for_each_run(compiled, device):
    torch.manual_seed(0)
    lr, counts = np.array([0.1, 0.003]), np.array([0, 40])
    weight = torch.randn(2, 3, 7, device=device)
    references = [nn.Parameter(row.clone()) for row in weight]
    optimisers = [torch.optim.Adam([p], size) for p, size in zip(references, lr, strict=True)]
    for _ in range(counts[1]):
        references[1].grad = torch.zeros_like(weight[1])
        optimisers[1].step()
    adam = Adam(lr, counts, [weight], [torch.zeros_like(weight)], [torch.zeros_like(weight)])
    if not compiled:
        adam.arrays = None  # as on any other device
    for grad in torch.randn(20, 2, 3, 7, device=device):
        adam.step([grad])
        for reference, optimiser, own in zip(references, optimisers, grad, strict=True):
            reference.grad = own
            optimiser.step()
    torch.testing.assert_close(weight, torch.stack(references).detach())


@pytest.mark.parametrize("rows", [1, 2, 3, 10])
@pytest.mark.parametrize("hidden", [None, [5, 33], [201, 1]])
def test_a_gridworld_run_rounds_alike_at_every_place_in_a_population(rows, hidden):
    network = QNetwork([54], 4, hidden, indexed=True)

    def results(runs):
        weights = [weight.requires_grad_() for weight in network.initial_weights([3] * runs)]
        values = network(weights, (5 * torch.arange(rows)).repeat(runs, 1))
        return values, *torch.autograd.grad(values.square().sum(), weights)

    for alone, crowd in zip(results(1), results(17), strict=True):
        assert torch.equal(alone.expand_as(crowd), crowd)
