"""A TorchRL environment in the middle of its episodes: seeded, saved and restored."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import NestedKey, TensorDict
from torchrl.envs import EnvBase, TransformedEnv

from rb_torchrl.agent.checks import require


def base_of(env: EnvBase) -> EnvBase:
    """The environment under any transforms."""
    return base_of(env.base_env) if isinstance(env, TransformedEnv) else env


def offers(env: EnvBase, method: str) -> bool:
    # Of the class: a SerialEnv or ParallelEnv passes unknown names on to copies that may not exist.
    return hasattr(type(base_of(env)), method)


def observation_key(env: EnvBase) -> str:
    keys = list(env.observation_spec.keys())
    for key in ("observation", "pixels"):
        if key in keys:
            return key
    raise ValueError(f"env must observe 'observation' or 'pixels', got the keys {keys}")


def reward_key(env: EnvBase) -> NestedKey:
    """An environment need not declare its reward."""
    keys = env.reward_keys or ["reward"]
    if len(keys) > 1:
        raise ValueError(f"env must have one reward, got the keys {keys}")
    return keys[0]


def seed_env(env: EnvBase, seeds: Sequence[int], *salt: int) -> None:
    """Seed each copy by itself if `env` can. Each `salt` gives other episodes."""
    if salt:
        seeds = [int(np.random.SeedSequence([s, *salt]).generate_state(1)[0]) for s in seeds]
    if offers(env, "seed_copies"):
        base_of(env).seed_copies(seeds)
    else:
        env.set_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))


class Task:
    """`current` is what the next step starts from. `seeds` has an entry for each copy."""

    def __init__(self, env: EnvBase, seeds: Sequence[int]) -> None:
        self.env, self.seeds, self.restarts = env, seeds, 0
        #: What counts as better: more "return", unless the environment's class says fewer "steps".
        self.scored_by = metric = getattr(type(base_of(env)), "scored_by", "return")
        require(metric in ("steps", "return"), "env.scored_by", metric, '"steps" or "return"')
        seed_env(env, seeds)
        self.restart()

    def restart(self) -> None:
        """Begin a new episode in every copy."""
        self.current = self.env.reset()

    @property
    def resumable(self) -> bool:
        """Whether the environment can save its episodes. TorchRL's `GymEnv` saves nothing."""
        return _holds_anything(base_of(self.env).state_dict())

    def state_dict(self) -> dict[str, Any]:
        state = {"env": dict(self.env.state_dict()), "current": self.current.to_dict()}
        if (base := base_of(self.env)) is not self.env:  # It saves its transforms alone.
            state["base_env"] = dict(base.state_dict())
        return state | {"restarts": self.restarts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state or, if the environment cannot, from new episodes."""
        if "base_env" in state:
            base_of(self.env).load_state_dict(state["base_env"])
        self.env.load_state_dict(state["env"])
        self.current = TensorDict(state["current"], self.env.batch_size, device=self.env.device)
        if not self.resumable:
            self.restarts = state.get("restarts", 0) + 1
            seed_env(self.env, self.seeds, self.restarts)
            self.restart()


def _holds_anything(state: Any) -> bool:
    return any(map(_holds_anything, state.values())) if isinstance(state, Mapping) else True
