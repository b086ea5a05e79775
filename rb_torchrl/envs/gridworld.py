"""A batch of gridworlds, described by text maps and stepped by one compiled loop."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, OneHot, Unbounded

from rb_torchrl.envs.base import ConfigurableEnv
from rb_torchrl.jit import kernel
from rb_torchrl.replay import private
from rb_torchrl.streams import Streams

COLOURS = {".": (245, 245, 245), "#": (55, 60, 70), "S": (190, 215, 245), "G": (70, 175, 100)}
AGENT_COLOUR = (225, 85, 50)
CELL_PIXELS = 16
# The rows of `GridWorld._state`, which has a column for each copy.
CELL, LAYOUT, STEPS, EPISODES = range(4)


@kernel
def _move(
    state: np.ndarray,
    copies: np.ndarray,
    actions: np.ndarray,
    successors: np.ndarray,
    goals: np.ndarray,
    max_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Move `copies` in place. Gives every copy's terminated and truncated, False for the rest."""
    terminated = np.zeros(state.shape[1], np.bool_)
    truncated = np.zeros(state.shape[1], np.bool_)
    for action in actions:
        if not 0 <= action < successors.shape[2]:
            raise ValueError("action must be an index from 0 to action_spec.n - 1")
    for row, copy in enumerate(copies):
        layout = state[LAYOUT, copy]
        state[CELL, copy] = successors[layout, state[CELL, copy], actions[row]]
        state[STEPS, copy] += 1
        terminated[copy] = goals[layout, state[CELL, copy]]
        truncated[copy] = state[STEPS, copy] >= max_steps and not terminated[copy]
        state[EPISODES, copy] += terminated[copy] or truncated[copy]
    return terminated, truncated


class GridWorld(ConfigurableEnv):
    """Independent copies of a gridworld with one-hot observations and a reward of 1 at a goal.

    `changes` says when each map is in force. For any other rule, override `layout_after`.

    Args:
        batch_size: The number of copies, or their shape.
        maps: The layouts, all of one size, as rows of `.` (free), `#` (wall), `G` (goal) and `S`
            (start; one of several is picked at random).
        changes: The numbers of ended episodes at which the next map comes into force. The first
            map follows the last.
        slip: The probability that a random move replaces the chosen one.
        max_steps: The step at which an episode is truncated.
    """

    batch_locked = True
    #: Every goal pays the same, so a report ranks runs by how few steps they take.
    scored_by = "steps"
    #: The change of (row, column) that each action makes: up, down, left, right.
    moves: tuple[tuple[int, int], ...] = ((-1, 0), (1, 0), (0, -1), (0, 1))

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        maps: Sequence[Sequence[str]],
        changes: Sequence[int] = (),
        slip: float = 0.0,
        max_steps: int = 1000,
    ) -> None:
        if any(earlier >= later for earlier, later in pairwise([-1, *changes])):
            raise ValueError(f"changes must be rising episode counts, got {list(changes)}")
        if len(changes) and len(maps) < 2:
            raise ValueError(f"maps must be two or more for changes {list(changes)}, got one")
        if not 0 <= slip <= 1:
            raise ValueError(f"slip must be a probability from 0 to 1, got {slip}")
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}")
        shape = torch.Size([batch_size] if isinstance(batch_size, int) else batch_size)
        super().__init__(batch_size=shape)
        self.slip, self.max_steps = slip, max_steps
        self.maps, self.changes = _parse(maps), np.array(changes, np.int64)
        self._held: np.ndarray | None = None
        cells = self.maps.reshape(len(maps), -1)
        self._successors = np.stack([_successors(grid, self.moves) for grid in self.maps])
        self._goals = cells == "G"
        self._start_counts = (cells == "S").sum(1)
        self._starts = np.argsort(cells != "S", axis=1, kind="stable")
        self._one_hot = np.eye(cells.shape[1], dtype=np.float32)
        self._shape = shape
        self._copies = np.arange(shape.numel())
        self._state = np.zeros((4, shape.numel()), np.int64)
        self._state[CELL] = self._starts[0, 0]
        self._set_seed(None)

        states = cells.shape[1]
        observation = OneHot(states, shape=(*shape, states), dtype=torch.float32)
        flag = Categorical(2, shape=(*shape, 1), dtype=torch.bool)
        self.observation_spec = Composite(observation=observation, shape=shape)
        self.action_spec = Categorical(len(self.moves), shape=shape)
        self.reward_spec = Unbounded((*shape, 1))
        self.done_spec = Composite(
            done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=shape
        )

    def layout_after(self, episodes: np.ndarray) -> np.ndarray:
        """The index of the map for each copy's next episode, given how many it has ended."""
        return self.changes.searchsorted(episodes, side="right") % len(self.maps)

    def hold_changes(self) -> None:
        """Keep the map of each copy's last ended episode, until a state is loaded."""
        self._held = np.maximum(self._state[EPISODES] - 1, 0)

    def grid(self, copy: int = 0) -> np.ndarray:
        """The map that is in force for a copy: characters, [rows, columns]."""
        return self.maps[self._state[LAYOUT, copy]]

    def render(self, copy: int = 0) -> np.ndarray:
        """A frame of one copy: uint8, [height, width, 3]."""
        frame = np.array([[COLOURS[cell] for cell in row] for row in self.grid(copy)], np.uint8)
        frame.reshape(-1, 3)[self._state[CELL, copy]] = AGENT_COLOUR
        return frame.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)

    def seed_copies(self, seeds: Sequence[int]) -> None:
        """Give each copy a random stream of its own."""
        if len(seeds) != len(self._copies):
            raise ValueError(f"seeds must have {len(self._copies)} entries, got {len(seeds)}")
        self._streams = Streams(seeds, "gridworld")

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, ...]:
        """As in `EnvBase`, without the general key handling that costs ten times the step."""
        if self.device is not None:
            return super().step_and_maybe_reset(tensordict)
        copies, action = self._selected(tensordict, "_step"), tensordict.get("action")
        outcome, done = self._advance(copies, action)
        if copies is not self._copies:
            del tensordict["_step"]
        tensordict.set("next", outcome)
        self._restart(done.nonzero()[0])
        return tensordict, self._observe_ongoing().set("action", action)

    def get_extra_state(self) -> dict[str, torch.Tensor]:
        return {"copies": torch.tensor(self._state), "streams": torch.tensor(self._streams.state)}

    def set_extra_state(self, state: dict[str, torch.Tensor]) -> None:
        self._state[:], self._held = state["copies"].cpu().numpy(), None
        self._streams.state[:] = state["streams"].cpu().numpy()

    def _set_seed(self, seed: int | None) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self.seed_copies(np.random.SeedSequence(seed).generate_state(len(self._copies)).tolist())

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        self._restart(self._selected(tensordict, "_reset"))
        return self._observe_ongoing().to(self.device)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        copies = self._selected(tensordict, "_step")
        return self._advance(copies, tensordict.get("action").cpu())[0].to(self.device)

    def _selected(self, tensordict: TensorDictBase | None, key: str) -> np.ndarray:
        mask = None if tensordict is None else tensordict.get(key, None)
        return self._copies if mask is None else mask.numpy(force=True).reshape(-1).nonzero()[0]

    def _restart(self, copies: np.ndarray) -> None:
        if not len(copies):
            return
        episodes = self._state[EPISODES] if self._held is None else self._held
        layouts = self.layout_after(episodes[copies])
        picks = self._streams.uniform(copies, 1)[:, 0] * self._start_counts[layouts]
        self._state[CELL, copies] = self._starts[layouts, picks.astype(np.int64)]
        self._state[LAYOUT, copies] = layouts
        self._state[STEPS, copies] = 0

    def _advance(self, copies: np.ndarray, action: torch.Tensor) -> tuple[TensorDict, np.ndarray]:
        actions = action.numpy().reshape(len(self._copies))[copies]
        if self.slip:
            chance, move = self._streams.uniform(copies, 2).T
            random_moves = (move * len(self.moves)).astype(np.int64)
            actions = np.where(chance < self.slip, random_moves, actions)
        terminated, truncated = _move(
            self._state, copies, actions, self._successors, self._goals, self.max_steps
        )
        done = terminated | truncated
        reward = terminated.astype(np.float32)
        outcome = self._observe(
            reward=reward, done=done, terminated=terminated, truncated=truncated
        )
        return outcome, done

    def _observe_ongoing(self) -> TensorDict:
        done, terminated, truncated = np.zeros((3, len(self._copies)), np.bool_)
        return self._observe(done=done, terminated=terminated, truncated=truncated)

    def _observe(self, **columns: np.ndarray) -> TensorDict:
        columns["observation"] = self._one_hot.take(self._state[CELL], 0)
        shape = (*self._shape, -1)
        tensors = {key: torch.from_numpy(value.reshape(shape)) for key, value in columns.items()}
        # The shapes are right by construction, and checking them costs more than the step.
        return private.unchecked(tensors, self._shape)


def _parse(maps: Sequence[Sequence[str]]) -> np.ndarray:
    sizes = {(len(rows), len(row)) for rows in maps for row in rows}
    if len(sizes) != 1:
        raise ValueError(f"maps must be rectangles of one size, got the sizes {sorted(sizes)}")
    for rows in maps:
        if not {"S"} <= set("".join(rows)) <= set(COLOURS):
            raise ValueError(f"a map must have an S and only {''.join(COLOURS)!r}, got {rows}")
    return np.array([[list(row) for row in rows] for rows in maps])


def _successors(grid: np.ndarray, moves: Sequence[tuple[int, int]]) -> np.ndarray:
    """The cell that each action leads to, [cells, actions]. Walls and edges stop a move."""
    here = np.arange(grid.size)[:, None]
    rows, columns = np.divmod(here, grid.shape[1])
    down, right = np.array(moves).T
    there = np.ravel_multi_index((rows + down, columns + right), grid.shape, mode="clip")
    return np.where(grid.reshape(-1)[there] == "#", here, there)
