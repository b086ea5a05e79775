"""Tasks, as TorchRL environments that step a batch of independent copies."""

from rb_torchrl.envs.base import ConfigurableEnv
from rb_torchrl.envs.gridworld import GridWorld
from rb_torchrl.envs.tasks import BlockingMaze, RandomWalk

__all__ = ["BlockingMaze", "ConfigurableEnv", "GridWorld", "RandomWalk"]
