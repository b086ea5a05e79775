"""The small SAC as a TorchRL loss, so that `OffPolicyModule` trains it.

An update with TorchRL's `SACLoss` takes several times as long, and the study makes a million.
"""

from dataclasses import dataclass

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import LossModule

from benchmarks.mujoco_study.sac import Agent, adam
from benchmarks.small_sac import STEP_SIZE
from rb_torchrl import OffPolicyModule
from rb_torchrl.agent import Algorithm


class SmallAdam(torch.optim.Optimizer):
    """Adam for one vector. At this size, most of the time of torch's own is overhead."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": STEP_SIZE})
        (self.weights,) = self.param_groups[0]["params"]
        self.state[self.weights] = {"moments": torch.zeros(2, len(self.weights)), "steps": 0}

    def step(self):
        weights, state = self.weights, self.state[self.weights]
        state["steps"] += 1
        moments = state["moments"].numpy()
        adam(weights.detach().numpy(), weights.grad.numpy(), *moments, state["steps"])

    step.hooked = True  # Or torch wraps it for its profiler, which doubles its cost.

    def zero_grad(self):
        """Each gradient replaces the last."""


class SmallLoss(LossModule):
    """SAC's three losses, each weighed by the importance weights as in TorchRL's `SACLoss`.

    `weights` holds the actor, the critics and the log of the temperature. The small SAC works
    out the gradient in the same memory.
    """

    @dataclass
    class _AcceptedKeys:
        priority_weight: str = "priority_weight"

    default_keys = _AcceptedKeys

    def __init__(self, states, actions):
        super().__init__()
        agent = self.agent = Agent(int(torch.randint(2**31, ())), states, actions)
        parts = agent.actor.weights, agent.critics.weights, [agent.log_temperature]
        weights = np.concatenate(parts, dtype=np.float32)
        agent.actor.weights, agent.critics.weights = np.split(weights[:-1], [len(parts[0])])
        agent.log_temperature = weights[-1:].reshape(())
        self.weights = nn.Parameter(torch.from_numpy(weights))
        self.register_buffer("targets", torch.from_numpy(agent.targets))

    def evaluate(self, batch):
        """Set the gradient. Gives a number that is finite if the loss is, and the priorities."""
        rows, after = dict(batch.items()), dict(batch.get("next").items())
        state, action = rows["observation"].numpy(), rows["action"].numpy()
        reward, terminated = after["reward"].numpy().ravel(), after["terminated"].numpy().ravel()
        # Rows that the module is only ranking have no weights.
        weights = rows["priority_weight"] if "priority_weight" in rows else torch.ones(len(state))
        shares = weights.numpy() / weights.numpy().sum()
        transitions = state, action, reward, after["observation"].numpy(), terminated
        of_critics, errors = self.agent.critic_gradient(transitions, shares)
        of_actor, of_temperature = self.agent.actor_gradient(state, shares)
        gradient = np.concatenate([of_actor, of_critics, [of_temperature]], dtype=np.float32)
        self.weights.grad = torch.from_numpy(gradient)
        return {"loss": torch.from_numpy(np.asarray(errors @ shares))}, torch.from_numpy(errors)


class SmallSAC(Algorithm):
    """For one copy of a task whose actions run from -1 to 1."""

    def __init__(self, env):
        loss = SmallLoss(env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1])
        super().__init__(TensorDictModule(self.act, ["observation"], ["action"]), loss)
        self.agent = loss.agent

    def act(self, observation):
        return torch.from_numpy(self.agent.act(observation.numpy()[0])[None])

    def explore(self, current, device):
        return {"action": self.act(current.get("observation"))}

    def evaluate(self, batch):
        return self.loss.evaluate(batch)

    def finish_update(self):
        super().finish_update()
        self.agent.follow()

    def get_extra_state(self):
        return super().get_extra_state() | {"rng": self.agent.rng.bit_generator.state}

    def set_extra_state(self, state):
        super().set_extra_state(state)
        self.agent.rng.bit_generator.state = state["rng"]


class SmallModule(OffPolicyModule):
    """Leaves out autograd and Lightning's hooks around an update, which change no result."""

    def manual_backward(self, loss):
        """`SmallLoss` has set the gradient already."""

    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)
