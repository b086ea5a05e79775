"""A batched TorchRL environment, seen as arrays with a row for each active run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase

from rb_torchrl.agent.arithmetic import to_numpy


class Step(NamedTuple):
    observation: np.ndarray
    reward: np.ndarray  #: [runs, 1]
    next_observation: np.ndarray  #: the real last one, if the episode ended
    terminated: np.ndarray  #: [runs, 1]
    done: np.ndarray
    following: np.ndarray  #: what the next step starts from: after the reset, if there was one


class Task:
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
        keys = list(env.observation_spec.keys())
        self.key = "observation" if "observation" in keys else "pixels"
        if self.key not in keys:
            raise ValueError(f"env must observe 'observation' or 'pixels', got the keys {keys}")
        action, observation = env.action_spec, env.observation_spec[self.key]
        if type(action) not in (Categorical, OneHot):
            raise ValueError(
                f"env must have Categorical or OneHot actions, got {type(action).__name__}"
            )
        self.env, self.action_count = env, int(action.space.n)
        self._action_codes = _codes(action)
        self._one_hot = type(observation) is OneHot and observation.ndim == 2
        self.indexed = self._one_hot or (
            type(observation) is Categorical and observation.shape[1:].numel() == 1
        )
        self.shape = (
            (observation.space.n,) if self.indexed else tuple(observation.shape[1:]) or (1,)
        )

        if hasattr(env, "seed_copies"):
            env.seed_copies(seeds)
        else:
            env.set_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        self._current = env.reset()
        self.observations = self._observe(self._current).copy()

    def step(self, runs: np.ndarray, actions: np.ndarray) -> Step:
        """Step `runs` alone. `actions` has an entry for every run."""
        self._current.set("action", torch.from_numpy(self._action_codes[actions]))
        if len(runs) < len(actions):
            mask = np.zeros(len(actions), np.bool_)
            mask[runs] = True
            self._current.set("_step", torch.from_numpy(mask))
        stepped, self._current = self.env.step_and_maybe_reset(self._current)
        outcome = dict(stepped.get("next").items())
        step = Step(
            self.observations.take(runs, 0),
            to_numpy(outcome["reward"]).take(runs, 0).astype(np.float32, copy=False),
            self._observe(outcome).take(runs, 0),
            to_numpy(outcome["terminated"]).take(runs, 0),
            to_numpy(outcome["done"]).take(runs),
            self._observe(self._current).take(runs, 0),
        )
        self.observations[runs] = step.following
        return step

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": dict(self.env.state_dict()),
            "current": self._current.to_dict(),
            "observations": torch.tensor(self.observations),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        self._current = TensorDict(state["current"], self.env.batch_size, device=self.env.device)
        self.observations[:] = state["observations"].cpu().numpy()

    def _observe(self, tensordict: TensorDictBase | dict[str, torch.Tensor]) -> np.ndarray:
        observations = to_numpy(tensordict[self.key])
        if self._one_hot:
            return observations.argmax(1)
        if self.indexed:
            return observations.reshape(-1).astype(np.int64)
        return observations.reshape(-1, *self.shape)


def _codes(spec: Categorical | OneHot) -> np.ndarray:
    """Each action as the environment wants it."""
    count = spec.space.n
    codes = torch.eye(count) if isinstance(spec, OneHot) else torch.arange(count)
    return codes.to(spec.dtype).view(count, *spec.shape[1:]).numpy()
