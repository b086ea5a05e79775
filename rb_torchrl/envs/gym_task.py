"""Any Gymnasium task with Discrete or Box actions, as a batch of independent copies."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import GymWrapper

from rb_torchrl.envs.base import ConfigurableEnv
from rb_torchrl.envs.copies import Copies
from rb_torchrl.envs.extras import gym, make
from rb_torchrl.replay import private
from rb_torchrl.streams import Streams

Wrap = Callable[[gym.Env], gym.Env]
DISPLAYS = ("DISPLAY", "WAYLAND_DISPLAY")


class GymTask(ConfigurableEnv):
    """Copies of a Gymnasium task, as one TorchRL environment.

    Vector, image and Discrete observations stay as they are. Others are flattened to a vector.

    Args:
        batch_size: The number of copies.
        id: The task's id. `module:id` first imports the module that registers it.
        max_episode_steps: The step at which an episode is truncated, if not the task's own.
        options: Further arguments of `gymnasium.make`.
        wrappers: Gymnasium wrappers for each copy, the innermost first.
    """

    batch_locked = True
    id = ""

    def __init__(
        self,
        batch_size: int = 1,
        id: str = "CartPole-v1",
        max_episode_steps: int | None = None,
        options: dict[str, Any] | None = None,
        wrappers: list[Wrap] | None = None,
    ) -> None:
        if isinstance(batch_size, str):
            raise ValueError(f"batch_size comes first; give the task as id={batch_size!r}")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if max_episode_steps is not None and max_episode_steps < 1:
            raise ValueError(f"max_episode_steps must be at least 1, got {max_episode_steps}")
        super().__init__(batch_size=torch.Size([batch_size]))
        self.id = id
        self.copies = Copies(
            [
                _prepare(make(id, max_episode_steps, options or {}), wrappers or [])
                for _ in range(batch_size)
            ]
        )
        # Only its specs are used, since its step costs more than most tasks' own.
        wrapper = GymWrapper(self.copies, categorical_action_encoding=True)
        for name in ("observation_spec", "action_spec", "reward_spec", "full_done_spec"):
            setattr(self, name, getattr(wrapper, name).clone())
        self._set_seed(None)

    def seed_copies(self, seeds: Sequence[int]) -> None:
        """Give each copy a random stream of its own."""
        if len(seeds) != self.copies.num_envs:
            raise ValueError(f"seeds must have {self.copies.num_envs} entries, got {len(seeds)}")
        self.copies.streams = Streams(seeds, "gymnasium")

    def hold_changes(self) -> None:
        """Keep the task as it was in each copy's last ended episode, until a state is loaded."""
        self.copies.hold_changes()

    def render(self, copy: int = 0) -> np.ndarray:
        """A frame of one copy: uint8, [height, width, 3]."""
        task = self.copies.envs[copy].unwrapped
        if "rgb_array" not in task.metadata.get("render_modes", ()):
            raise ValueError(f"{self.id} does not draw pictures")
        headless = sys.platform == "linux" and not os.environ.keys() & {*DISPLAYS, "MUJOCO_GL"}
        if headless and hasattr(task, "mujoco_renderer"):  # Trying can end the process.
            raise ValueError("without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa")
        mode, task.render_mode = task.render_mode, "rgb_array"
        try:
            frame = np.asarray(task.render())
        finally:
            task.render_mode = mode
        return frame if frame.dtype == np.uint8 else (frame * 255).astype(np.uint8)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, ...]:
        """As in `EnvBase`, without the general key handling that costs more than the step."""
        if self.device is not None:
            return super().step_and_maybe_reset(tensordict)
        outcome = self._step(tensordict)
        tensordict.pop("_step", None)
        tensordict.set("next", outcome)
        following = self._restart(outcome.get("done").numpy().nonzero()[0])
        return tensordict, following.set("action", tensordict.get("action"))

    def get_extra_state(self) -> dict[str, Any]:
        return self.copies.save()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.copies.restore(state)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.copies.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self.seed_copies(np.random.SeedSequence(seed).generate_state(self.copies.num_envs).tolist())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.copies.selected = self._selected(tensordict, "_step")
        actions = tensordict.get("action").numpy(force=True)
        observations, rewards, terminated, truncated, _ = self.copies.step(actions)
        outcome = self._observe(observations, terminated, truncated, reward=rewards)
        return outcome.to(self.device) if self.device else outcome

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        return self._restart(self._selected(tensordict, "_reset")).to(self.device)

    def _selected(self, tensordict: TensorDictBase | None, key: str) -> np.ndarray:
        mask = None if tensordict is None else tensordict.get(key, None)
        if mask is None:
            return np.arange(self.copies.num_envs)
        return mask.numpy(force=True).reshape(-1).nonzero()[0]

    def _restart(self, copies: np.ndarray) -> TensorDict:
        self.copies.selected = copies
        observations = self.copies.reset()[0] if len(copies) else self.copies.observations()
        return self._observe(observations, *np.zeros((2, len(observations)), np.bool_))

    def _observe(
        self, observations: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, **more: Any
    ) -> TensorDict:
        more |= {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        columns = {key: torch.from_numpy(column[:, None]) for key, column in more.items()}
        columns["observation"] = torch.from_numpy(observations)
        return private.unchecked(columns, self.batch_size)


def _prepare(env: gym.Env, wrappers: Sequence[Wrap]) -> gym.Env:
    name = env.spec.id if env.spec else env
    for wrap in wrappers:
        env = wrap(env)
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
        raise ValueError(
            f"id must name a task with Discrete or Box actions, got {name!r} with "
            f"{env.action_space}; add a wrapper that makes them so"
        )
    if isinstance(env.observation_space, gym.spaces.Box | gym.spaces.Discrete):
        return env
    if not env.observation_space.is_np_flattenable:
        raise ValueError(
            f"id must name a task whose observations have a fixed size, got {name!r} with "
            f"{env.observation_space}; add a wrapper that makes them a Box"
        )
    return gym.wrappers.FlattenObservation(env)
