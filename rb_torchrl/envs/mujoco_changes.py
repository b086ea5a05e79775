"""Changes of Gymnasium's MuJoCo tasks: sudden, gradual, or there and back."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, SupportsFloat

import numpy as np

from rb_torchrl.envs.changes import Change, wrappers_of
from rb_torchrl.envs.extras import gym

# What the tasks call the reward for moving forward, in their `info`.
FORWARD_REWARDS = ("reward_forward", "reward_run", "reward_fwd")


class Scaling(Change):
    """Multiplies something by a number that moves from 1 to `factor`, between episodes.

    Args:
        env: The task.
        factor: The number once the change is complete.
        after: The number of episodes that end before it begins.
        over: The number of episodes that it takes. 1 is sudden.
        until: The number of episodes that end before it is undone, at the same pace.
    """

    def __init__(
        self, env: gym.Env, factor: float, after: int, over: int = 1, until: int | None = None
    ) -> None:
        super().__init__(env)
        if not math.isfinite(factor):
            raise ValueError(f"factor must be finite, got {factor}")
        if after < 0 or over < 1:
            raise ValueError(f"after must be at least 0 and over at least 1, got {after}, {over}")
        if until is not None and until < after + over:
            raise ValueError(f"until must be at least after + over, {after + over}, got {until}")
        self.factor, self.after, self.over, self.until = factor, after, over, until

    @property
    def scale(self) -> float:
        """The number in the present episode."""
        there, back = (
            min(max((self.episodes + 1 - start) / self.over, 0), 1)
            for start in (self.after, math.inf if self.until is None else self.until)
        )
        return 1 + (self.factor - 1) * (there - back)


class TurnReward(Scaling):
    """Scales the reward for moving forward. With a `factor` of -1 the task is to run backward."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        scale = self.scale
        observation, reward, terminated, truncated, info = super().step(action)
        name = next((name for name in FORWARD_REWARDS if name in info), None)
        if name is None:
            raise ValueError(
                f"env must report one of {', '.join(FORWARD_REWARDS)} for its reward to be turned, "
                f"got {list(info)}"
            )
        reward = float(reward) + (scale - 1) * info[name]
        return observation, reward, terminated, truncated, info | {name: scale * info[name]}


class ModelScaling(Scaling):
    """Scales some rows of arrays in MuJoCo's model. Changes of the same array multiply."""

    ARRAYS: ClassVar[tuple[str, ...]]

    def __init__(
        self, env: gym.Env, factor: float, after: int, over: int = 1, until: int | None = None
    ) -> None:
        super().__init__(env, factor, after, over, until)
        self.model: Any = getattr(env.unwrapped, "model", None)
        if not hasattr(self.model, "actuator_gear"):
            raise ValueError(f"env must be a MuJoCo task for {type(self).__name__}, got {env}")
        self.rows: Any = slice(None)
        self.originals = [array.copy() for array in self.arrays()]
        # One list, shared by all changes of this kind in a task.
        inner = [change for change in wrappers_of(env) if isinstance(change, type(self))]
        self.alike: list[ModelScaling] = inner[0].alike if inner else []
        self.alike.append(self)

    def arrays(self) -> list[np.ndarray]:
        return [getattr(self.model, name) for name in self.ARRAYS]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        for array, original in zip(self.arrays(), self.originals, strict=True):
            array[:] = original
            for change in self.alike:
                array[change.rows] *= change.scale
        self.derive()
        return self.env.reset(**kwargs)

    def derive(self) -> None:
        """Bring what MuJoCo works out from the arrays up to date."""

    def choose(self, argument: str, chosen: Sequence[int | str] | None, names: list[str]) -> None:
        """Limit the change to the rows with these numbers or names."""
        if chosen is None:
            return
        rows = [names.index(row) if row in names else row for row in chosen]
        if not rows or not set(rows) <= set(range(len(names))):
            raise ValueError(
                f"{argument} must be numbers below {len(names)} or names among "
                f"{list(filter(None, names))}, got {list(chosen)}"
            )
        self.rows = rows


class ScaleMotors(ModelScaling):
    """Scales the gain of motors. A `factor` of -1 reverses them, and 0 makes them dead.

    Args:
        motors: Their numbers in the action, or their names. By default, all.
    """

    ARRAYS = ("actuator_gear",)

    def __init__(
        self, env: gym.Env, motors: Sequence[int | str] | None = None, **schedule: Any
    ) -> None:
        super().__init__(env, **schedule)
        self.choose("motors", motors, [self.model.actuator(n).name for n in range(self.model.nu)])


class ScaleMasses(ModelScaling):
    """Scales the mass and the inertia of bodies.

    Args:
        bodies: Their numbers in the model, or their names. By default, all.
    """

    ARRAYS = ("body_mass", "body_inertia")

    def __init__(
        self, env: gym.Env, bodies: Sequence[int | str] | None = None, **schedule: Any
    ) -> None:
        super().__init__(env, **schedule)
        if self.factor <= 0:
            raise ValueError(f"factor must be above 0 for a mass, got {self.factor}")
        self.choose("bodies", bodies, [self.model.body(n).name for n in range(self.model.nbody)])

    def derive(self) -> None:
        import mujoco

        mujoco.mj_setConst(self.model, mujoco.MjData(self.model))


class ScaleGravity(ModelScaling):
    """Scales gravity."""

    def arrays(self) -> list[np.ndarray]:
        return [self.model.opt.gravity]
