"""Steps the copies of a task for one learner, and gives the transitions to store."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rb_torchrl.agent.evaluation import Act, outcome
from rb_torchrl.agent.off_policy.algorithm import as_float32
from rb_torchrl.agent.task import Task, reward_key


class Collector(Task):
    """`ended` holds the steps and return of each episode that the module has yet to count."""

    def __init__(self, env: EnvBase, seeds: Sequence[int]) -> None:
        observed = env.observation_keys
        outcomes = [*observed, reward_key(env), *env.done_keys]
        self._stored = [*observed, *env.action_keys, *(("next", key) for key in outcomes)]
        specs = [env.observation_spec, env.full_action_spec, env.full_reward_spec]
        self._casts = any(s.dtype is torch.float64 for c in specs for s in c.values(True, True))
        self.transitions, self.ended = 0, deque[tuple[int, float]]()
        super().__init__(env, seeds)

    def restart(self) -> None:
        super().restart()
        self._playing = np.zeros((2, len(self.seeds)))  # Each copy's steps and return so far.

    def step(self, act: Act | None, device: torch.device) -> TensorDictBase:
        """A transition from each copy, on the CPU. Without `act`, the actions are random."""
        env, current = self.env, self.current
        if act is None:
            actions = env.full_action_spec.rand()
        else:
            seen = current.apply(as_float32) if self._casts else current.copy()
            actions = act(seen if device.type == "cpu" and not env.device else seen.to(device))
        for key in env.action_keys:
            current.set(key, actions.get(key).to(env.device or "cpu"))
        stepped, self.current = env.step_and_maybe_reset(current)

        rewards, done = outcome(env, stepped)
        self.transitions += len(done)
        self._playing += np.ones(len(done)), rewards.numpy()
        for copy in done.numpy().nonzero()[0]:
            self.ended.append((int(self._playing[0, copy]), float(self._playing[1, copy])))
            self._playing[:, copy] = 0

        rows = stepped.select(*self._stored)
        rows = rows.apply(as_float32) if self._casts else rows
        return (rows if rows.ndim == 1 else rows.reshape(-1)).cpu()

    def state_dict(self) -> dict[str, Any]:
        counts = {"transitions": self.transitions, "ended": list(self.ended)}
        return super().state_dict() | counts | {"playing": torch.tensor(self._playing)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.transitions, self.ended = state["transitions"], deque(state["ended"])
        self._playing[:] = state["playing"].cpu().numpy()
        super().load_state_dict(state)
