"""`PixelDetector`: holds the newest rows back from the model, and tests them against it."""

from typing import ClassVar, Self

import numpy as np

from rb_torchrl.replay.change.continuous.threads import one_thread
from rb_torchrl.replay.change.eras import Eras
from rb_torchrl.replay.change.interface import Revision, StoredRows, Transitions
from rb_torchrl.replay.change.pixels.motion import FEATURES, View
from rb_torchrl.replay.change.pixels.world import ERRORS, WINDOWS, World

# The present world, and the earlier ones that can return.
WORLDS = 4
# The rows between two tests.
BLOCK = 250
# When the present world ends, an earlier one returns on this many standard errors.
FAIR = 3.0
# An action's index becomes one of this many columns. Atari has 18 actions.
ACTIONS = 18
# Keeps sums of squared actions finite in float32.
LARGEST = 1e6


class PixelDetector:
    """Learns which way things move after each action, and finds when that is reversed.

    A new policy can weaken that link, but only a new world turns it round. The same goes for the
    link between what moves and the reward. Older rows then fade until the link holds again.
    """

    VERSION: ClassVar[int] = 1
    block = BLOCK

    def __init__(self) -> None:
        self._view: View | None = None
        self._worlds: list[World] = []  # The present one first.
        self._eras = Eras()
        # The rows that no world has learned from yet.
        self._serials = np.zeros(0, np.int64)
        self._motion, self._targets = np.zeros((0, FEATURES), np.int8), np.zeros((0, 0), np.float32)

    def judge(self, new: Transitions, stored: StoredRows) -> list[Revision]:
        if new.image is None or new.next_image is None or not len(new.row):
            return []
        self._view = self._view or View.of(new.image, new.next_image)
        motion, previous = self._view.motion(new.image, new.next_image)
        targets = _targets(new, previous)
        if not self._worlds:
            self._worlds, self._targets = [World(0, targets.shape[1])], targets[:0]
        earlier, changes = self._eras, []
        for part in np.array_split(np.arange(len(motion)), max(len(motion) // BLOCK, 1)):
            self._serials = np.concatenate([self._serials, new.serial[part]])
            self._motion = np.concatenate([self._motion, motion[part]])
            self._targets = np.concatenate([self._targets, targets[part]])
            if change := self._test():
                began, in_reward = change
                changes.append((began, new.next_state.shape[1] if in_reward else -1))
        if not changes:
            return []
        before = stored.decays()
        decays = self._eras.decays(earlier, stored.serials, before, min(changes)[0])
        rows = np.flatnonzero(decays != before)
        return [Revision(rows, decays[rows], *min(changes))]

    @one_thread()
    def _test(self) -> tuple[int, bool] | None:
        """Change worlds if the rows say so. Gives the first serial, and if the reward showed it."""
        present = self._worlds[0]
        rows = self._motion.astype(np.float32), self._targets
        end = present.ends_at(*rows)
        for world in self._worlds[1:]:
            if (row := world.returns_at(*rows, ERRORS if end is None else FAIR)) is not None:
                present.broken = world.broken.reversed()
                return self._enter(world, row)
        if end is not None:
            return self._enter(World(int(self._serials[end]), self._targets.shape[1]), end)
        # A young world holds back half of its rows.
        held = min(WINDOWS[-1], int(present.rows + len(self._serials)) // 2)
        self._learn(max(len(self._serials) - held, 0))
        return None

    def _enter(self, world: World, row: int) -> tuple[int, bool]:
        began, in_reward = int(self._serials[row]), bool(self._worlds[0].broken.contrast[-1])
        self._learn(row)
        self._worlds = [world, *(other for other in self._worlds if other is not world)][:WORLDS]
        self._eras = self._eras.then(began, world.name)
        return began, in_reward

    def _learn(self, count: int) -> None:
        self._worlds[0].learn(self._motion[:count], self._targets[:count])
        self._serials, self._motion = self._serials[count:], self._motion[count:]
        self._targets = self._targets[count:]

    def mark_change(self, stored: StoredRows) -> None:
        """Start again, and never restore the rows that are stored now."""
        self._worlds, self._serials, self._motion = [], self._serials[:0], self._motion[:0]
        self._eras = Eras.after(stored.serials)

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {
            "worlds": np.array(len(self._worlds)),
            "view": np.array(self._view or (), float),
            "eras": self._eras.table.copy(),
            "serials": self._serials.copy(),
            "motion": self._motion.copy(),
            "targets": self._targets.copy(),
        }
        for i, world in enumerate(self._worlds):
            state |= {f"{i}_{name}": array for name, array in world.state_dict().items()}
        return state

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        self = cls()
        self._view = View(*state["view"].tolist()) if len(state["view"]) else None
        self._eras, self._serials = Eras(state["eras"]), np.array(state["serials"])
        self._motion, self._targets = np.array(state["motion"]), np.array(state["targets"])
        for i in range(int(state["worlds"])):
            own = {name[2:]: array for name, array in state.items() if name.startswith(f"{i}_")}
            self._worlds.append(World.from_state(own))
        return self


def _targets(new: Transitions, previous: np.ndarray) -> np.ndarray:
    """The action, the one before it, since many games answer late, and the clipped reward."""
    action = new.action[:, : 2 * ACTIONS].clip(-LARGEST, LARGEST)
    if action.shape[1] == 1:  # An index, or else a number, of which the sign will do.
        index = np.where(action == np.rint(action), action, np.sign(action)) % ACTIONS
        action = index == np.arange(ACTIONS)
    earlier = action[previous] * (previous[:, None] >= 0)
    reward = new.reward.sum(1, float, keepdims=True).clip(-1, 1)
    return np.hstack([action, earlier, reward], dtype=np.float32)
