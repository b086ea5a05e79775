"""What `OffPolicyModule` trains: a policy, a TorchRL loss, and what goes with them."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from rb_torchrl.agent.layers import batch_shape, frozen_policy
from rb_torchrl.replay import private


class Algorithm(nn.Module):
    """A policy and the loss that trains it.

    Args:
        policy: Writes the action. A stochastic one is sampled while training.
        loss: Any TorchRL loss of single transitions. Its outputs named "loss..." are added up.
        target_updater: Stepped after each update.
        exploration: Follows the policy while training, as `EGreedyModule` does. If it has a
            `step`, that is told the number of new transitions.
    """

    def __init__(
        self,
        policy: TensorDictModuleBase,
        loss: LossModule,
        target_updater: TargetNetUpdater | None = None,
        exploration: TensorDictModuleBase | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(loss, LossModule):
            raise ValueError(f"loss must be a TorchRL LossModule, got {type(loss).__name__}")
        self.policy, self.loss, self.exploration = policy, loss, exploration
        self.target_updater, self.updates = target_updater, 0
        self.priority_key: NestedKey = getattr(loss.tensor_keys, "priority", "td_error")
        self.weight_key: NestedKey | None = getattr(loss.tensor_keys, "priority_weight", None)
        if loss.default_value_estimator is not None:
            loss.value_estimator  # noqa: B018 It is built on first use, and must be in every save.

    @property
    def epsilon(self) -> float | None:
        """The present probability of a random action, if that is how it explores."""
        epsilon = getattr(self.exploration, "eps", None)
        return None if epsilon is None else float(epsilon)

    def explore(self, current: TensorDictBase, device: torch.device) -> Mapping[NestedKey, Tensor]:
        """The actions to train with, by key. `current` is left as it is."""
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            current = self.policy(current.apply(as_float32).to(device))
            if self.exploration is not None:
                current = self.exploration(current)
                if hasattr(self.exploration, "step"):
                    self.exploration.step(current.numel())
        return current

    def evaluate(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], Tensor | None]:
        """The loss's outputs, and each row's priority if it gives any. This is what is compiled."""
        outputs = dict(self.loss(batch).items())
        return outputs, batch.get(self.priority_key, None)

    def finish_update(self) -> None:
        self.updates += 1
        if self.target_updater is not None:
            self.target_updater.step()

    def greedy(self, env: EnvBase) -> TensorDictModule:
        """A frozen copy of the policy, without its exploration."""
        specs = env.observation_spec_unbatched
        shapes = {key: tuple(specs[key].shape) for key in self.policy.in_keys if key in specs}
        network = _Deterministic(self.policy, shapes, env.action_keys)
        return frozen_policy(network, list(shapes), env.action_keys)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """After a move to another device, the actor must not learn from the critics left behind."""
        private.forget_views(self)
        return super()._apply(*args, **kwargs)

    def get_extra_state(self) -> dict[str, Any]:
        updater = {} if self.target_updater is None else self.target_updater.state_dict()
        return {"updates": self.updates, "target_updater": updater}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state["target_updater"])


def as_float32(tensor: Tensor) -> Tensor:
    """MuJoCo observes in float64, and networks compute in float32."""
    return tensor.float() if tensor.dtype is torch.float64 else tensor


class _Deterministic(nn.Module):
    """Any TorchRL policy, as a function from observations of the given shapes to actions."""

    def __init__(
        self, policy: nn.Module, shapes: dict[NestedKey, tuple[int, ...]], actions: list[NestedKey]
    ) -> None:
        super().__init__()
        self.policy, self.shapes, self.actions = policy, shapes, actions

    def forward(self, *observations: Tensor) -> tuple[Tensor, ...]:
        batches = list(map(batch_shape, observations, self.shapes.values()))
        inputs = dict(zip(self.shapes, map(as_float32, observations), strict=True))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            outputs = self.policy(TensorDict(inputs, batches[0]))
        return tuple(outputs.get(key) for key in self.actions)
