"""Plays a policy without learning."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rb_torchrl.agent.task import reward_key

Act = Callable[[TensorDictBase], TensorDictBase]


def play_episode(
    env: EnvBase, act: Act, most_steps: int, watch: Callable[[torch.Tensor], object] | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The steps and the return of one episode in each copy of `env`.

    `watch` is told before each step which copies are still in that episode.
    """
    copies = env.batch_size.numel()
    steps, returns = np.zeros((2, copies))
    playing, current = np.ones(copies, bool), env.reset()
    for _ in range(most_steps):
        if watch:
            watch(torch.from_numpy(playing))
        chosen = act(current) if env.device is None else act(current).to(env.device)
        stepped, current = env.step_and_maybe_reset(chosen)
        rewards, done = outcome(env, stepped)
        steps += playing
        np.add(returns, rewards, out=returns, where=playing)
        if not (playing := playing & ~done).any():
            break
    return torch.from_numpy(steps), torch.from_numpy(returns)


def outcome(env: EnvBase, stepped: TensorDictBase) -> tuple[np.ndarray, np.ndarray]:
    """Each copy's reward for a step, and whether its episode ended there."""
    after = stepped.get("next")
    done = after.get("done").numpy(force=True).reshape(-1)
    return after.get(reward_key(env)).numpy(force=True).reshape(len(done), -1).sum(1), done
