"""The paper's two tasks."""

from collections.abc import Sequence

from rb_torchrl.envs.gridworld import GridWorld


class BlockingMaze(GridWorld):
    """A 6 x 9 maze whose only gap in the wall moves from the right end to the left.

    Args:
        batch_size: The number of copies, or their shape.
        changes: The numbers of ended episodes at which the gap switches sides. Empty: never.
        slip: The probability that a random move replaces the chosen one.
        max_steps: The step at which an episode is truncated.
        columns: The width. The start and the goal are in column `columns // 2`.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        changes: Sequence[int] = (150,),
        slip: float = 0.0,
        max_steps: int = 1000,
        columns: int = 9,
    ) -> None:
        if columns < 2:
            raise ValueError(f"columns must be at least 2, got {columns}")
        free, wall, middle = "." * columns, "#" * (columns - 1), columns // 2
        start, goal = (free[:middle] + mark + free[middle + 1 :] for mark in "SG")
        maps = [[start, free, row, free, free, goal] for row in (wall + ".", "." + wall)]
        super().__init__(batch_size, maps=maps, changes=changes, slip=slip, max_steps=max_steps)


class RandomWalk(GridWorld):
    """100 states in a line, from the 50th to the 100th. Action 0 is left and action 1 right.

    Args:
        batch_size: The number of copies, or their shape.
        max_steps: The step at which an episode is truncated.
    """

    moves = ((0, -1), (0, 1))

    def __init__(self, batch_size: int | Sequence[int] = (), max_steps: int = 1000) -> None:
        super().__init__(batch_size, maps=[["." * 49 + "S" + "." * 49 + "G"]], max_steps=max_steps)
