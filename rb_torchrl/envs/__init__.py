"""Tasks, as TorchRL environments that step a batch of independent copies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rb_torchrl.envs.base import ConfigurableEnv
from rb_torchrl.envs.gridworld import GridWorld
from rb_torchrl.envs.retention import RetentionMaze
from rb_torchrl.envs.tasks import BlockingMaze, RandomWalk

if TYPE_CHECKING:
    from rb_torchrl.envs.changes import Change as Change
    from rb_torchrl.envs.changes import PermuteActions as PermuteActions
    from rb_torchrl.envs.changes import RotateObservations as RotateObservations
    from rb_torchrl.envs.gym_task import GymTask as GymTask
    from rb_torchrl.envs.mujoco_changes import ScaleGravity as ScaleGravity
    from rb_torchrl.envs.mujoco_changes import ScaleMasses as ScaleMasses
    from rb_torchrl.envs.mujoco_changes import ScaleMotors as ScaleMotors
    from rb_torchrl.envs.mujoco_changes import TurnReward as TurnReward

__all__ = ["BlockingMaze", "ConfigurableEnv", "GridWorld", "RandomWalk", "RetentionMaze"]
_NEED_GYMNASIUM = {
    "GymTask": "gym_task",
    **dict.fromkeys(("Change", "PermuteActions", "RotateObservations"), "changes"),
    **dict.fromkeys(("ScaleGravity", "ScaleMasses", "ScaleMotors", "TurnReward"), "mujoco_changes"),
}


def __getattr__(name: str) -> Any:
    # On demand, since Gymnasium is an optional extra.
    if name not in _NEED_GYMNASIUM:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_GYMNASIUM[name]}"), name)
