"""TD targets. A new rule is one function from a `Successor` to its value, listed in `RULES`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.agent.sarsa.exploration import epsilon_greedy
from rb_torchrl.replay.devices import upload


class Successor(NamedTuple):
    """What is known of the next states of a batch. A rule gives a value [runs, rows, 1]."""

    values: Tensor  #: Q(S', .), [runs, rows, actions]
    action: Tensor  #: the A' that was stored, [runs, rows, 1]
    epsilon: np.ndarray  #: of each run's present policy, [runs]
    chance: np.ndarray  #: uniform in [0, 1), [runs, rows]


def sarsa(successor: Successor) -> Tensor:
    """The value of the action that was taken then: the paper's rule."""
    return successor.values.gather(2, successor.action)


def resampled_sarsa(successor: Successor) -> Tensor:
    """The value of an action that the policy picks now."""
    values, _, epsilon, chance = successor
    epsilons = epsilon[:, None].repeat(chance.shape[1], 1)
    action = torch.from_numpy(epsilon_greedy(values.numpy(force=True), epsilons, chance))
    return sarsa(successor._replace(action=upload(action.unsqueeze(2), values.device)))


def expected_sarsa(successor: Successor) -> Tensor:
    """The mean value under the present policy."""
    values = successor.values
    epsilon = upload(
        torch.from_numpy(successor.epsilon[:, None, None]).to(values.dtype), values.device
    )
    return (1 - epsilon) * values.amax(2, keepdim=True) + epsilon * values.mean(2, keepdim=True)


def q_learning(successor: Successor) -> Tensor:
    """The value of the best action."""
    return successor.values.amax(2, keepdim=True)


RULES: dict[str, Callable[[Successor], Tensor]] = {
    rule.__name__: rule for rule in (sarsa, resampled_sarsa, expected_sarsa, q_learning)
}


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """Only termination stops the bootstrap. A truncated episode would have gone on."""
    return torch.where(terminated, reward, reward + gamma * next_value)
