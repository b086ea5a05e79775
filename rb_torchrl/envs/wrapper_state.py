"""The numbers that Gymnasium wrappers carry from one episode to the next."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from rb_torchrl.envs.changes import wrappers_of
from rb_torchrl.envs.extras import gym

STATELESS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing)


class WrapperState:
    """Follows the attributes of wrappers that are numbers, arrays or running statistics.

    Only those that have changed since the task was built are saved. The others are settings, and
    a resumed fit takes them from its config.
    """

    def __init__(self, env: gym.Env) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        seen: Counter[type] = Counter()
        for wrapper in reversed([w for w in wrappers_of(env) if not isinstance(w, STATELESS)]):
            seen[type(wrapper)] += 1
            self._follow(wrapper, f"{type(wrapper).__name__}{seen[type(wrapper)]}")
        self.note()
        self._built = self._noted

    def _follow(self, owner: Any, path: str) -> None:
        for name, value in vars(owner).items():
            if isinstance(value, gym.wrappers.utils.RunningMeanStd):
                self._follow(value, f"{path}.{name}")
            elif isinstance(value, int | float | np.number) or _is_array_of_numbers(value):
                self._places[f"{path}.{name}"] = owner, name

    def note(self) -> None:
        """Remember the present values, which `save` will give."""
        self._noted = {key: _copied(getattr(*place)) for key, place in self._places.items()}

    def save(self) -> dict[str, Any]:
        return {
            key: value if type(value) in (bool, int, float, type(None)) else torch.tensor(value)
            for key, value in self._noted.items()
            if not np.array_equal(value, self._built[key])
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for key, (owner, name) in self._places.items():
            value = saved.get(key, self._built[key])
            setattr(owner, name, _copied(value.numpy() if torch.is_tensor(value) else value))


def _is_array_of_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
