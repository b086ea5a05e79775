"""A batched TorchRL environment, seen as arrays with a row for each active run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase

from rb_torchrl.agent.arithmetic import to_numpy
from rb_torchrl.agent.layers import action_codes, batch_shape
from rb_torchrl.agent.task import Task, base_of, observation_key, offers


class Step(NamedTuple):
    observation: np.ndarray
    reward: np.ndarray  #: [runs, 1]
    next_observation: np.ndarray  #: the real last one, if the episode ended
    terminated: np.ndarray  #: [runs, 1]
    done: np.ndarray
    following: np.ndarray  #: what the next step starts from: after the reset, if there was one


class ArrayTask(Task):
    """Steps one copy of `env` for each run.

    Actions are indices, and so are observations whose spec is `OneHot` or `Categorical`: an index
    is a fiftieth of the maze's one-hot vector to store, hash and multiply.
    """

    def __init__(self, env: EnvBase, seeds: Sequence[int]) -> None:
        if tuple(env.batch_size) != (len(seeds),):
            raise ValueError(
                f"env must have one copy for each run, batch_size [{len(seeds)}], got "
                f"{list(env.batch_size)}; torchrl.envs.SerialEnv batches a single environment"
            )
        self.key = observation_key(env)
        action, observation = env.action_spec, env.observation_spec[self.key]
        if type(action) not in (Categorical, OneHot):
            name = base_of(env).id if offers(env, "id") else type(env).__name__
            raise ValueError(
                f"env must have Discrete actions, got {name!r} with {type(action).__name__}; "
                "train it with OffPolicyModule, as the config half_cheetah does"
            )
        self.action_count = int(action.space.n)
        self.action_codes = action_codes(env.action_spec_unbatched).numpy()
        self.spec = env.observation_spec_unbatched[self.key]
        self._one_hot = type(observation) is OneHot and observation.ndim == 2
        self.indexed = self._one_hot or (
            type(observation) is Categorical and observation.shape[1:].numel() == 1
        )
        self.shape = (
            (observation.space.n,) if self.indexed else tuple(observation.shape[1:]) or (1,)
        )
        super().__init__(env, seeds)

    def restart(self) -> None:
        super().restart()
        self.observations = self._observe(self.current).copy()

    def step(self, runs: np.ndarray, actions: np.ndarray) -> Step:
        """Step `runs` alone. `actions` has an entry for every run."""
        self.current.set("action", torch.from_numpy(self.action_codes[actions]))
        if len(runs) < len(actions):
            mask = np.zeros(len(actions), np.bool_)
            mask[runs] = True
            self.current.set("_step", torch.from_numpy(mask))
        stepped, self.current = self.env.step_and_maybe_reset(self.current)
        outcome = dict(stepped.get("next").items())
        step = Step(
            self.observations.take(runs, 0),
            to_numpy(outcome["reward"]).take(runs, 0).astype(np.float32, copy=False),
            self._observe(outcome).take(runs, 0),
            to_numpy(outcome["terminated"]).take(runs, 0),
            to_numpy(outcome["done"]).take(runs),
            self._observe(self.current).take(runs, 0),
        )
        self.observations[runs] = step.following
        return step

    def as_stored(self, observations: torch.Tensor) -> torch.Tensor:
        """Observations [runs, ...] that are the task's own, or stored ones, as they are stored."""
        runs, integers = len(self.seeds), not observations.is_floating_point()
        if self.indexed and integers and observations.ndim == 2 and not self._own(observations):
            observations = observations.long()  # Indices [runs, rows].
        elif self._one_hot:
            batch_shape(observations, self.shape)
            observations = observations.float().argmax(-1)
        elif self.indexed and not integers:
            raise ValueError(f"observations must be integer categories, got {observations.dtype}")
        elif self.indexed:
            observations = observations.reshape(batch_shape(observations, tuple(self.spec.shape)))
        elif not self.spec.shape and observations.ndim < 3:
            observations = observations.unsqueeze(-1)
        batch = batch_shape(observations, () if self.indexed else self.shape)
        if len(batch) not in (1, 2) or batch[0] != runs:
            raise ValueError(
                f"observations must be [runs, ...] or [runs, rows, ...] for {runs} runs, got the "
                f"batch {list(batch)}; module.policy(run) takes any batch"
            )
        return observations

    def _own(self, integers: torch.Tensor) -> bool:
        """Whether integers [runs, columns] are one-hot observations, rather than indices."""
        if not self._one_hot or integers.shape[1:] != self.shape:
            return False
        if integers.dtype is torch.bool or torch.compiler.is_compiling():  # A trace has no values.
            return integers.dtype in (torch.bool, self.spec.dtype)
        return bool((integers.sum(1) == 1).all())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"observations": torch.tensor(self.observations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.observations[:] = state["observations"].cpu().numpy()
        super().load_state_dict(state)

    def _observe(self, tensordict: TensorDictBase | dict[str, torch.Tensor]) -> np.ndarray:
        observations = to_numpy(tensordict[self.key])
        if self._one_hot:
            return observations.argmax(1)
        if self.indexed:
            return observations.reshape(-1).astype(np.int64)
        return observations.reshape(-1, *self.shape)
