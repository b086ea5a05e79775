"""A Gymnasium vector environment whose copies can wait, and can be saved and restored."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rb_torchrl.envs.changes import Change, wrappers_of
from rb_torchrl.envs.extras import gym
from rb_torchrl.envs.wrapper_state import WrapperState
from rb_torchrl.streams import Streams


class Copies(gym.vector.VectorEnv):
    """`step` and `reset` act on the copies in `selected`. None resets by itself.

    Every episode has a seed of its own. So a copy's whole state is that seed, what its wrappers
    carried into the episode, and the actions since: no simulator is pickled. Discrete actions and
    observations count from 0.
    """

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self.num_envs = envs, len(envs)
        self.autoreset_mode = gym.vector.AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_action_space, self._first_action = _from_zero(envs[0].action_space)
        self.single_observation_space, self._first_state = _from_zero(envs[0].observation_space)
        space, batch = self.single_observation_space, gym.vector.utils.batch_space
        self.action_space = batch(self.single_action_space, len(envs))
        self.observation_space = batch(space, len(envs))
        self.selected = np.arange(len(envs))
        self.streams = Streams(range(len(envs)), "gymnasium")
        self._observations = np.zeros((len(envs), *(space.shape or ())), space.dtype)
        self._ended, self._seeds = np.zeros((2, len(envs)), np.int64)
        self._actions: list[list[Any]] = [[] for _ in envs]
        self._carried = [WrapperState(env) for env in envs]
        self._changes = [[w for w in wrappers_of(env) if isinstance(w, Change)] for env in envs]
        self._held: np.ndarray | None = None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._seeds[self.selected] = self.streams.uniform(self.selected, 1)[:, 0] * 2**31
        for copy in self.selected.tolist():
            self._begin(copy)
        return self.observations(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards = np.zeros(self.num_envs, np.float32)
        terminated, truncated = np.zeros((2, self.num_envs), np.bool_)
        observations, actions = self._observations, actions + self._first_action
        if isinstance(self.single_action_space, gym.spaces.Discrete):
            actions = actions.tolist()
        for copy in self.selected.tolist():
            self._actions[copy].append(actions[copy])
            outcome = self.envs[copy].step(actions[copy])
            observations[copy], rewards[copy], terminated[copy], truncated[copy], _ = outcome
        self._ended += terminated | truncated
        return self.observations(), rewards, terminated, truncated, {}

    def observations(self) -> np.ndarray:
        if self._first_state:
            return self._observations - self._first_state
        return self._observations.copy()

    def hold_changes(self) -> None:
        self._held = np.maximum(self._ended - 1, 0)

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.envs:
            env.close()

    def save(self) -> dict[str, Any]:
        return {
            "streams": torch.tensor(self.streams.state),
            "ended": torch.tensor(self._ended),
            "seeds": torch.tensor(self._seeds),
            "actions": [torch.from_numpy(np.array(actions)) for actions in self._actions],
            "wrappers": [carried.save() for carried in self._carried],
            "observations": torch.tensor(self._observations),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Play each copy's present episode again, up to where it was saved."""
        self.streams.state[:] = state["streams"].cpu().numpy()
        self._ended[:], self._seeds[:] = state["ended"].cpu().numpy(), state["seeds"].cpu().numpy()
        self._held = None
        for carried, saved in zip(self._carried, state.get("wrappers", ()), strict=False):
            carried.restore(saved)
        for copy, actions in enumerate(state["actions"]):
            self._begin(copy)
            for action in (
                actions.cpu().numpy() if actions.is_floating_point() else actions.tolist()
            ):
                self._actions[copy].append(action)
                self._observations[copy], _, *ends, _ = self.envs[copy].step(action)
                if any(ends):
                    self._begin(copy)
                    break
        if not np.array_equal(self._observations, state["observations"].cpu().numpy()):
            warnings.warn(
                "the task did not repeat an episode from its seed and actions, so this fit "
                "continues from another state than the one that was saved",
                stacklevel=2,
            )

    def _begin(self, copy: int) -> None:
        self._carried[copy].note()
        for change in self._changes[copy]:
            change.episodes = (self._ended if self._held is None else self._held).item(copy)
        self._observations[copy], _ = self.envs[copy].reset(seed=self._seeds.item(copy))
        self._actions[copy] = []


def _from_zero(space: gym.Space) -> tuple[gym.Space, int]:
    if isinstance(space, gym.spaces.Discrete):
        return gym.spaces.Discrete(int(space.n)), int(space.start)
    return space, 0
