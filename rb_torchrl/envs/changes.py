"""Gymnasium wrappers that change a task as its episodes go by."""

from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import numpy as np

from rb_torchrl.envs.extras import gym


def wrappers_of(env: gym.Env) -> Iterator[gym.Wrapper]:
    """The outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


class Change(gym.Wrapper):
    """Counts ended episodes. A subclass derives all of its state from `episodes` in `reset`.

    That count is what a checkpoint of `GymTask` restores.
    """

    episodes = 0

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        outcome = self.env.step(action)
        self.episodes += bool(outcome[2] or outcome[3])
        return outcome


class PermuteActions(Change):
    """A sudden change: the controls are rewired.

    Args:
        env: A task with discrete actions.
        after: The number of episodes that end before the change.
        order: The action that each action then stands for. By default they are reversed.
    """

    def __init__(self, env: gym.Env, after: int, order: Sequence[int] | None = None) -> None:
        super().__init__(env)
        space = env.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise ValueError(f"env must have Discrete actions to permute, got {space}")
        actions = list(range(space.start, space.start + space.n))
        order = actions[::-1] if order is None else order
        if sorted(order) != actions:
            raise ValueError(f"order must hold each of {actions} once, got {list(order)}")
        if after < 0:
            raise ValueError(f"after must be a number of episodes from 0 up, got {after}")
        self.after, self.order = after, dict(zip(actions, order, strict=True))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return super().step(self.order[int(action)] if self.episodes >= self.after else action)


class RotateObservations(Change):
    """A slow drift: each sensor of the first half turns into its partner of the second half.

    A rotation loses nothing, so the task is equally hard at every angle. At 180 degrees every
    reading has changed its sign.

    Args:
        env: A task that observes a vector of even length.
        after: The number of episodes that end before the drift starts.
        over: The number of episodes that it takes.
        degrees: The angle at which it stops.
    """

    def __init__(self, env: gym.Env, after: int, over: int, degrees: float = 180.0) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1 or space.shape[0] % 2:
            raise ValueError(f"env must observe a vector of even length to rotate, got {space}")
        if after < 0 or over < 1:
            raise ValueError(f"after must be at least 0 and over at least 1, got {after}, {over}")
        self.after, self.over, self.degrees = after, over, degrees
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, space.shape, np.float32)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        progress = min(max((self.episodes + 1 - self.after) / self.over, 0), 1)
        angle = np.radians(self.degrees * progress)
        turn = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        self._rotation = np.kron(turn, np.eye(len(observation) // 2))
        return self._read(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return self._read(observation), reward, terminated, truncated, info

    def _read(self, observation: np.ndarray) -> np.ndarray:
        return self._rotation.dot(observation).astype(np.float32)
