"""Steps the copies of a task for one learner, and gives the transitions to store."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase

from rb_torchrl.agent.evaluation import outcome
from rb_torchrl.agent.off_policy.algorithm import as_float32
from rb_torchrl.agent.task import Task, reward_key
from rb_torchrl.replay import private

Explore = Callable[[TensorDictBase, torch.device], Mapping[NestedKey, torch.Tensor]]


class Collector(Task):
    """`ended` holds the steps and return of each episode that the module has yet to count."""

    def __init__(self, env: EnvBase, seeds: Sequence[int]) -> None:
        self._action_keys = env.action_keys
        self._causes = _top_names([*env.observation_keys, *env.action_keys])
        self._outcomes = _top_names([*env.observation_keys, reward_key(env), *env.done_keys])
        self.transitions, self.ended = 0, deque[tuple[int, float]]()
        super().__init__(env, seeds)

    def restart(self) -> None:
        super().restart()
        self._playing = np.zeros((2, len(self.seeds)))  # Each copy's steps and return so far.

    @property
    def observation_bytes(self) -> int:
        """Of one copy, as it is stored."""
        tensors = filter(torch.is_tensor, map(self.current.get, self.env.observation_keys))
        return sum(as_float32(tensor).nbytes for tensor in tensors) // len(self.seeds)

    def collect(self, steps: int, explore: Explore | None, device: torch.device) -> TensorDictBase:
        """The transitions of `steps` steps of every copy, or up to the first end of an episode.

        Without `explore`, the actions are random.
        """
        waiting, stepped = len(self.ended), list[TensorDictBase]()
        while len(stepped) < steps and len(self.ended) == waiting:
            stepped.append(self._step(explore, device))
        # The shapes are right by construction, and checking them costs more than a step.
        size = torch.Size([len(stepped) * len(self.seeds)])
        outcomes = _columns([step.get("next") for step in stepped], self._outcomes)
        after = private.unchecked(outcomes, size)
        return private.unchecked(_columns(stepped, self._causes) | {"next": after}, size)

    def _step(self, explore: Explore | None, device: torch.device) -> TensorDictBase:
        env, current = self.env, self.current
        actions = env.full_action_spec.rand() if explore is None else explore(current, device)
        for key in self._action_keys:
            current.set(key, actions[key].to(current.device or "cpu"))
        stepped, self.current = env.step_and_maybe_reset(current)

        rewards, done = outcome(env, stepped)
        self.transitions += len(done)
        self._playing += np.ones(len(done)), rewards
        for copy in done.nonzero()[0]:
            self.ended.append((int(self._playing[0, copy]), float(self._playing[1, copy])))
            self._playing[:, copy] = 0
        return stepped

    def state_dict(self) -> dict[str, Any]:
        counts = {"transitions": self.transitions, "ended": list(self.ended)}
        return super().state_dict() | counts | {"playing": torch.tensor(self._playing)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.transitions, self.ended = state["transitions"], deque(state["ended"])
        self._playing[:] = state["playing"].cpu().numpy()
        super().load_state_dict(state)


def _columns(steps: list[TensorDictBase], names: list[str]) -> dict[str, Any]:
    """Those entries on the CPU, with one row for each step of each copy."""
    columns, entries = {}, [dict(step.items()) for step in steps]
    for name in names:
        value: Any = torch.stack([step[name] for step in entries]).cpu()
        value = value.flatten(0, steps[0].ndim) if steps[0].ndim else value
        columns[name] = as_float32(value) if torch.is_tensor(value) else value.apply(as_float32)
    return columns


def _top_names(keys: Iterable[NestedKey]) -> list[str]:
    return list(dict.fromkeys(key if isinstance(key, str) else key[0] for key in keys))
