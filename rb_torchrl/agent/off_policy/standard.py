"""SAC, TD3 and DQN from TorchRL's parts, sized for a task, so that a config can name them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs import EnvBase
from torchrl.modules import (
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DQNLoss, HardUpdate, LossModule, SACLoss, SoftUpdate, TD3Loss
from torchrl.objectives.utils import TargetNetUpdater

from rb_torchrl.agent.checks import require, require_counts
from rb_torchrl.agent.layers import MLP, BestAction, Features, Squash, frozen_policy
from rb_torchrl.agent.off_policy.algorithm import Algorithm
from rb_torchrl.agent.task import observation_key

#: Makes a network, given the sizes of its input and its output.
MakeNetwork = Callable[[int, int], nn.Module]


class _Standard(Algorithm):
    """One that acts through plain layers, at a fraction of the cost of TorchRL's modules.

    `layers` are the policy's own network, and what makes the greedy action of its output.
    """

    def __init__(
        self,
        policy: TensorDictModule,
        loss: LossModule,
        target_updater: TargetNetUpdater,
        layers: Sequence[nn.Module],
        gamma: float,
    ) -> None:
        _require_shares(gamma=gamma)
        loss.make_value_estimator(gamma=gamma)
        super().__init__(policy, loss, target_updater)
        self.layers, self.key, self.explored = nn.Sequential(*layers), policy.in_keys[0], 0

    def perturb(self, outputs: Tensor) -> Tensor:
        """The action to train with, given the network's outputs."""
        raise NotImplementedError

    def explore(self, current: TensorDictBase, device: torch.device) -> Mapping[NestedKey, Tensor]:
        with torch.no_grad():
            action = self.perturb(self.layers[0](current.get(self.key).to(device)))
        self.explored += current.numel()
        return {"action": action}

    def greedy(self, env: EnvBase) -> TensorDictModule:
        return frozen_policy(self.layers, [self.key])

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"explored": self.explored}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.explored = state["explored"]


class SAC(_Standard):
    """Soft actor-critic, with two critics and a learned temperature.

    Args:
        env: The task, whose actions must be a bounded vector.
        actor: Makes the network from an observation to each action's mean, and then its scale.
        critic: Makes a network from an observation and an action to one value.
        gamma: The discount.
        target_rate: The share of the way that the target networks move at each update.
        temperature: The first weight of the entropy bonus.
        target_entropy: What the temperature steers toward. By default, minus the action's size.
    """

    def __init__(
        self,
        env: EnvBase,
        actor: MakeNetwork = MLP,
        critic: MakeNetwork = MLP,
        gamma: float = 0.99,
        target_rate: float = 0.005,
        temperature: float = 1.0,
        target_entropy: float | None = None,
    ) -> None:
        _require_shares(target_rate=target_rate)
        require(0 < temperature < math.inf, "temperature", temperature, "finite and above 0")
        require(math.isfinite(target_entropy or 0), "target_entropy", target_entropy, "finite")
        spec, key = _continuous_actions(env), observation_key(env)
        network, split = _on_features(env, actor, 2 * spec.shape[0]), NormalParamExtractor()
        policy = ProbabilisticActor(
            TensorDictModule(nn.Sequential(network, split), [key], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            spec=spec,
            distribution_class=TanhNormal,
            distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        )
        loss = SACLoss(
            policy,
            _critics(env, critic),
            loss_function="l2",
            alpha_init=temperature,
            target_entropy="auto" if target_entropy is None else target_entropy,
        )
        layers = network, Squash(spec)
        super().__init__(policy, loss, SoftUpdate(loss, tau=target_rate), layers, gamma)
        self.split = split

    def perturb(self, outputs: Tensor) -> Tensor:
        mean, scale = self.split(outputs)
        return self.layers[1](mean + scale * torch.randn_like(mean))


class TD3(_Standard):
    """Twin delayed DDPG. Noise is measured in halves of the actions' range.

    Args:
        env: The task, whose actions must be a bounded vector.
        actor: Makes the network from an observation to an action, before its tanh.
        critic: Makes a network from an observation and an action to one value.
        gamma: The discount.
        target_rate: The share of the way that the target networks move when the actor is updated.
        noise: The standard deviation of exploration.
        target_noise: That of the target's action. It is clipped at 2.5 times this.
        policy_period: The critics' updates for each of the actor's.
    """

    def __init__(
        self,
        env: EnvBase,
        actor: MakeNetwork = MLP,
        critic: MakeNetwork = MLP,
        gamma: float = 0.99,
        target_rate: float = 0.005,
        noise: float = 0.1,
        target_noise: float = 0.2,
        policy_period: int = 2,
    ) -> None:
        _require_shares(target_rate=target_rate, noise=noise, target_noise=target_noise)
        require_counts(policy_period=policy_period)
        spec = _continuous_actions(env)
        layers = _on_features(env, actor, spec.shape[0]), (squash := Squash(spec))
        policy = TensorDictModule(nn.Sequential(*layers), [observation_key(env)], ["action"])
        radius = squash.radius.mean().item()
        loss = TD3Loss(
            policy,
            _critics(env, critic),
            action_spec=spec,
            loss_function="l2",
            policy_noise=target_noise * radius,
            noise_clip=2.5 * target_noise * radius,
        )
        super().__init__(policy, loss, SoftUpdate(loss, tau=target_rate), layers, gamma)
        self.noise, self.policy_period, self.actor_rests = noise, policy_period, False

    def perturb(self, outputs: Tensor) -> Tensor:
        squash: Any = self.layers[1]
        noisy = outputs.tanh() + self.noise * torch.randn_like(outputs)
        return squash.middle + squash.radius * noisy.clamp(-1, 1)

    def evaluate(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], Tensor | None]:
        if not self.actor_rests:
            return super().evaluate(batch)
        loss, details = self.loss.value_loss(batch)
        return {"loss_qvalue": loss}, details["td_error"].detach().amax(0)

    def finish_update(self) -> None:
        if self.actor_rests:
            self.updates += 1
        else:
            super().finish_update()
        # A flag, since compiled code would be compiled again for each value of a count.
        self.actor_rests = self.updates % self.policy_period != 0

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.actor_rests = self.updates % self.policy_period != 0


class DQN(_Standard):
    """Deep Q-learning with a target network.

    Args:
        env: The task, whose actions must be discrete.
        network: Makes the network from an observation to each action's value.
        gamma: The discount.
        target_period: The updates between copies to the target network.
        double: Whether the target's action is chosen by the trained network.
        epsilon: The first probability of a random action.
        min_epsilon: The last one.
        epsilon_steps: The transitions after the warm-up in which it falls from one to the other.
    """

    def __init__(
        self,
        env: EnvBase,
        network: MakeNetwork = MLP,
        gamma: float = 0.99,
        target_period: int = 500,
        double: bool = True,
        epsilon: float = 1.0,
        min_epsilon: float = 0.05,
        epsilon_steps: int = 10_000,
    ) -> None:
        _require_shares(epsilon=epsilon)
        require(0 <= min_epsilon <= epsilon, "min_epsilon", min_epsilon, f"from 0 to {epsilon}")
        require_counts(target_period=target_period, epsilon_steps=epsilon_steps)
        spec = env.action_spec_unbatched
        if not (type(spec) is OneHot or (type(spec) is Categorical and not spec.shape)):
            raise ValueError(
                f"env must have one discrete action for DQN, got a {type(spec).__name__} spec of "
                f"shape {list(spec.shape)}; SAC and TD3 take continuous actions"
            )
        values = _on_features(env, network, spec.space.n)
        policy = QValueActor(values, in_keys=[observation_key(env)], spec=spec)
        loss = DQNLoss(policy, action_space=spec, double_dqn=double)
        updater = HardUpdate(loss, value_network_update_interval=target_period)
        super().__init__(policy, loss, updater, [values, BestAction(spec)], gamma)
        self.schedule = epsilon, min_epsilon, epsilon_steps

    @property
    def epsilon(self) -> float:
        first, last, steps = self.schedule
        return first + (last - first) * min(self.explored / steps, 1)

    def perturb(self, outputs: Tensor) -> Tensor:
        at_random = torch.rand_like(outputs[..., :1]) < self.epsilon
        return self.layers[1](torch.where(at_random, torch.rand_like(outputs), outputs))


class _Critic(nn.Module):
    def __init__(self, features: Features, network: nn.Module) -> None:
        super().__init__()
        self.features, self.network = features, network

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.network(torch.cat([self.features(observation), action], -1))


def _features(env: EnvBase) -> Features:
    return Features(env.observation_spec_unbatched[observation_key(env)])


def _on_features(env: EnvBase, make: MakeNetwork, outputs: int) -> nn.Module:
    features = _features(env)
    return nn.Sequential(features, _network(make, features.size, outputs))


def _critics(env: EnvBase, make: MakeNetwork) -> list[ValueOperator]:
    features, keys = _features(env), [observation_key(env), "action"]
    inputs = features.size + env.action_spec_unbatched.shape[0]
    return [ValueOperator(_Critic(features, _network(make, inputs, 1)), keys) for _ in range(2)]


def _network(make: MakeNetwork, inputs: int, outputs: int) -> nn.Module:
    if isinstance(make, nn.Module):
        raise ValueError(
            f"a network must be given as a class or function of (inputs, outputs), got a built "
            f"{type(make).__name__}; Algorithm takes built networks"
        )
    network = make(inputs, outputs)
    with torch.no_grad():  # This also builds lazy layers.
        shape = list(network.eval()(torch.zeros(2, inputs)).shape)
    name = f"the output of {type(network).__name__} for a batch of 2"
    require(shape == [2, outputs], name, shape, f"of shape {[2, outputs]}")
    return network.train()


def _continuous_actions(env: EnvBase) -> Bounded:
    spec = env.action_spec_unbatched
    bounded = isinstance(spec, Bounded) and spec.ndim == 1 and spec.dtype.is_floating_point
    if not (bounded and (spec.space.high - spec.space.low).isfinite().all()):
        raise ValueError(
            f"env must have a vector of bounded continuous actions, got a {type(spec).__name__} "
            f"spec of shape {list(spec.shape)}; DQN takes discrete actions"
        )
    return spec.to(torch.float32)


def _require_shares(**values: float) -> None:
    for name, value in values.items():
        require(0 <= value <= 1, name, value, "from 0 to 1")
