"""A maze that kills the first process to play its third episode."""

import os
import signal
from pathlib import Path

from rb_torchrl.envs import BlockingMaze


class DyingMaze(BlockingMaze):
    def layout_after(self, episodes):
        marker = Path(os.environ["DYING_MAZE_MARKER"])
        if (episodes >= 2).any() and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().layout_after(episodes)
