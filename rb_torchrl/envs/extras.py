"""The optional packages behind Gymnasium tasks, and how to get them when they are missing."""

from importlib.util import find_spec
from typing import Any

INSTALL = 'install it with `pip install ".[{}]"` in a clone of rb-torchrl'

try:
    import gymnasium as gym
except ImportError:
    raise ImportError(f"this task needs Gymnasium; {INSTALL.format('gym')}") from None

__all__ = ["gym", "make"]


class _ForgetLastAction(gym.Wrapper):
    """MinAtar's sticky action outlives a reset, so a seed alone would not fix an episode."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**kwargs)


def make(id: str, max_episode_steps: int | None, options: dict[str, Any]) -> gym.Env:
    """`gymnasium.make`, which also knows MinAtar's ids, and whose refusals name the argument."""
    minatar = id.startswith("MinAtar/")
    if minatar and "MinAtar/Breakout-v1" not in gym.registry:
        try:
            from minatar.gym import register_envs
        except ImportError:
            raise ValueError(f"id {id!r} needs MinAtar; {INSTALL.format('minatar')}") from None
        register_envs()
    try:
        env = gym.make(id, max_episode_steps, disable_env_checker=True, **options)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if "mujoco" in str(error).lower() and find_spec("mujoco") is None:
            raise ValueError(f"id {id!r} needs MuJoCo; {INSTALL.format('mujoco')}") from None
        raise ValueError(f"id {id!r} needs a package that is missing: {error}") from None
    except gym.error.Error as error:
        raise ValueError(
            f"id must name a Gymnasium task, such as 'CartPole-v1', got {id!r}: {error}"
        ) from None
    except TypeError as error:
        raise ValueError(f"options must be arguments of {id}, got {options}: {error}") from None
    return _ForgetLastAction(env) if minatar else env
