"""A gridworld in which an agent must forget one thing and remember the rest."""

from collections.abc import Sequence

import numpy as np

from rb_torchrl.envs.gridworld import GridWorld

HALLS = (".......", ".##.##.", ".......", ".###.#.", ".......")
DOOR = ".######"
ROOM = (".......", ".#####.", "G......")
BLOCKED_ROOM = (ROOM[0], "######.", ROOM[2])


class RetentionMaze(GridWorld):
    """Halls, and behind a one-way door a room with a short and a long way to the goal.

    Episodes first start everywhere. Then the short way is blocked and they start in the room
    alone. Last, they start in the halls, which have not changed and have long gone unseen.

    Args:
        batch_size: The number of copies, or their shape.
        learning: The number of episodes before the change.
        confined: The number of episodes in the room.
        change: Whether the short way is blocked. If not, only the starts move.
        max_steps: The step at which an episode is truncated.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        learning: int = 400,
        confined: int = 400,
        change: bool = True,
        max_steps: int = 40,
    ) -> None:
        for name, episodes in (("learning", learning), ("confined", confined)):
            if episodes < 0:
                raise ValueError(f"{name} must be a number of episodes from 0 up, got {episodes}")
        room = BLOCKED_ROOM if change else ROOM
        maps = [
            _starts((*HALLS, DOOR, *ROOM)),
            [*HALLS, DOOR, *_starts(room[:1]), *room[1:]],
            [*_starts(HALLS), DOOR, *room],
        ]
        super().__init__(batch_size, maps=maps, max_steps=max_steps)
        self.phase_ends = np.array([learning, learning + confined])
        first_of_room = (len(HALLS) + 1) * len(DOOR)
        moves = self._successors[:, first_of_room:]
        here = np.arange(first_of_room, self.maps[0].size)[:, None]
        moves[:] = np.where(moves < first_of_room, here, moves)

    def layout_after(self, episodes: np.ndarray) -> np.ndarray:
        return self.phase_ends.searchsorted(episodes, side="right")


def _starts(rows: Sequence[str]) -> list[str]:
    return [row.replace(".", "S") for row in rows]
