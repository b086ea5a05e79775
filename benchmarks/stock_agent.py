"""The paper's PER agent from stock parts: the baseline of `fit_speed.py`.

It has the same environment as `SarsaModule`, fused Adam, and no logging.
"""

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import EnvBase

STORED = (
    "observation",
    "action",
    *(("next", key) for key in ("observation", "action", "reward", "terminated")),
)


class StockAgent(LightningModule):
    """One training step is one environment step and one update; the only epoch has `steps`."""

    def __init__(
        self,
        env: EnvBase,
        steps: int,
        capacity: int = 50_000,
        lr: float = 3.125e-4,
        gamma: float = 0.9,
    ) -> None:
        super().__init__()
        self.env, self.steps, self.lr, self.gamma = env, steps, lr, gamma
        states, self.actions = env.observation_spec["observation"].shape[-1], env.action_spec.n
        self.q = nn.Sequential(
            nn.Linear(states, states),
            nn.ReLU(),
            nn.Linear(states, states // 2),
            nn.ReLU(),
            nn.Linear(states // 2, self.actions),
        )
        self.buffer = TensorDictPrioritizedReplayBuffer(
            alpha=0.5, beta=0.5, storage=LazyTensorStorage(capacity), batch_size=10
        )
        self.epsilon = 1.0
        self.episode_ends: list[int] = []
        self.state = env.reset()
        self.state["action"] = self.choose(self.state)

    @torch.no_grad()
    def choose(self, state: TensorDictBase) -> torch.Tensor:
        if torch.rand(()) < self.epsilon:
            return torch.randint(self.actions, ())
        return self.q(state["observation"]).argmax()

    def training_step(self, step: int) -> torch.Tensor:
        transition, self.state = self.env.step_and_maybe_reset(self.state)
        transition["next", "action"] = self.state["action"] = self.choose(transition["next"])
        if transition["next", "done"]:
            self.episode_ends.append(step + 1)
            self.epsilon *= 0.99
            self.state["action"] = self.choose(self.state)
        self.buffer.add(transition.select(*STORED))

        batch = self.buffer.sample()
        after = batch["next"]
        with torch.no_grad():
            next_value = self.q(after["observation"]).gather(1, after["action"][:, None])
            target = after["reward"] + self.gamma * next_value * ~after["terminated"]
        value = self.q(batch["observation"]).gather(1, batch["action"][:, None])
        errors = (target - value).squeeze(1)
        self.buffer.update_priority(batch["index"], errors.detach().abs())
        return (batch["priority_weight"] * errors**2).mean()

    def train_dataloader(self) -> range:
        return range(self.steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.q.parameters(), self.lr, fused=True)
