"""Which entries of a row are its causes (state and action) and which its outcomes, by name."""

import math
import re
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from rb_torchrl.replay.rows.layout import is_image
from rb_torchrl.replay.rows.reading import as_tensor, is_nested

Path = tuple[str, ...]
# What TorchRL, its wrappers and its policies keep beside the state.
BOOKKEEPING = re.compile(
    r"(.*_)?(done|terminated|truncated|is_init|mask|lives|log_prob|version)|end-of-life"
    r"|_.*|t|time|(.*_)?steps?|step_count|timestep|index|collector|traj_.*|episode.*|gamma"
    r"|(.*_)?(reward|recurrent_state|hidden)(_.*|\d*)"
)
# The names that mark a state where no entry has a next value.
STATE = re.compile(r"(.*_)?(obs|observations?|states?|pixels)(_.*)?")
# The agent or its task sets these, so their next values say nothing of the world.
GOAL = re.compile(r"(desired_)?goals?")
ENDINGS = ("done", "terminated", "truncated")
# With fewer numbers of state than this beside an image, the image is the state.
FEWEST_NUMBERS = 3


class Roles(NamedTuple):
    """Paths to tensors. `next_states[i]` holds the next value of `states[i]`."""

    states: list[Path]
    actions: list[Path]
    next_states: list[Path]
    rewards: list[Path]
    endings: list[Path]
    # How many of the first states take their next value from the following row instead.
    followed: int
    # Whether the first state is an image, and the only one that has a next value.
    pixels: bool
    # The dimensions that count time steps within one row, if it is a sequence.
    steps: tuple[int, ...]
    shapes: dict[Path, tuple[int, ...]]  # Of one row.

    @property
    def can_be_judged(self) -> bool:
        outcomes = self.next_states or self.followed or self.rewards
        return bool(outcomes and (self.states or self.actions))

    def outcome(self, column: int) -> tuple[NestedKey, int | None]:
        """The key that a column of the outcomes is from, and its place in that entry."""
        moving = self.next_states or self.states[: self.followed]
        if column < 0:
            return as_key(moving[0]), None
        for path in [*moving[self.pixels :], *self.rewards]:
            read = read_columns(math.prod(self.shapes[path][len(self.steps) :]))
            if column < len(read):
                return as_key(path), read[column]
            column -= len(read)
        raise IndexError("there is no such outcome")

    def summary(self) -> str:
        outcomes = [repr(as_key(path)) for path in self.next_states + self.rewards]
        outcomes += [f"the following row's {as_key(p)!r}" for p in self.states[: self.followed]]
        causes = [as_key(path) for path in self.states + self.actions]
        return f"causes={causes}, outcomes=[{', '.join(outcomes)}]"


def read_columns(width: int) -> range:
    """Of an entry that is not an image, at most 4,096 evenly spaced numbers are read."""
    return range(0, width, max(1, math.ceil(width / 4096)))


def as_key(path: Path) -> NestedKey:
    return path if len(path) > 1 else path[0]


def _leaves(data: Any, texts: bool, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Each entry that holds real numbers and, with `texts`, each that holds text."""
    if is_nested(data):
        for name in sorted(filter(lambda name: isinstance(name, str), data.keys())):
            yield from _leaves(data.get(name), texts, (*path, name))
        return
    is_text = isinstance(data, str) or is_non_tensor(data)
    if path and (isinstance(data, Tensor | np.ndarray | np.generic | Real) or (texts and is_text)):
        leaf = data if isinstance(data, Tensor) else as_tensor(data)
        if not (leaf.is_complex() or leaf.is_nested) and leaf.numel():
            yield path, leaf


def _under(keys: list[NestedKey], paths: list[Path]) -> list[Path]:
    prefixes = [(key,) if isinstance(key, str) else key for key in keys]
    return [path for prefix in prefixes for path in paths if path[: len(prefix)] == prefix]


def _is_action(path: Path) -> bool:
    return "action" in path or path[-1] == "actions"


def _named(names: tuple[str, ...], paths: list[Path]) -> list[Path]:
    """The entries with the first of these names that occurs, under "next" if it occurs there."""
    for name in names:
        if found := [path for path in paths if path[-1] == name]:
            return [path for path in found if path[0] == "next"] or found
    return []


def find_roles(
    row: Any, in_keys: list[NestedKey] | None, out_keys: list[NestedKey] | None
) -> Roles:
    """The roles in one row. The keys that the user has named win over the usual names."""
    leaves = dict(_leaves(row, texts=in_keys is not None))
    shapes = {path: tuple(leaf.shape) for path, leaf in leaves.items()}
    outcomes = list(leaves) if out_keys is None else _under(out_keys, list(leaves))
    now = [path for path in leaves if path[0] != "next" and not path[-1].startswith("next_")]
    twins = {
        path: twin
        for path in leaves
        for twin in ((*path[:-1], f"next_{path[-1]}"), ("next", *path))
        if twin in outcomes and shapes[twin] == shapes[path]
    }
    if in_keys is None:
        actions = list(filter(_is_action, now))
        others = [p for p in now if p not in actions and not any(map(BOOKKEEPING.fullmatch, p))]
        moving = [path for path in others if path in twins and not GOAL.fullmatch(path[-1])]
        moving = moving or [path for path in others if any(map(STATE.fullmatch, path))]
        states = moving + [path for path in others if "goal" in path[-1] and path not in moving]
    else:
        causes = _under(in_keys, list(leaves))
        actions = list(filter(_is_action, causes))
        states = [path for path in causes if path not in actions]
        if out_keys is not None and not twins.keys() & states:
            twins = _paired_by_shape(states, outcomes, shapes)
        moving = [path for path in states if path in twins] or states
        if not actions:  # A cause with no next value, beside some that have one.
            actions, states = [path for path in states if path not in moving], moving

    # An n-step row's own reward and the row after it make an ordinary transition.
    n_step = out_keys is None and ("steps_to_next_obs",) in leaves
    rewards = _named(("original_reward", "reward_orig") if n_step else (), outcomes)
    rewards = rewards or _named(("reward", "rewards"), outcomes)
    steps = _steps(row, [shapes[p] for p in states + actions], rewards, shapes)

    images = [p for p in moving if is_image(p, leaves[p].shape[len(steps) :], leaves[p].dtype)]
    images = [path for path in images if len(shapes[path]) >= len(steps) + 2]
    numbers = sum(math.prod(shapes[p][len(steps) :]) for p in moving if p not in images)
    pixels = bool(images) and numbers < FEWEST_NUMBERS
    moving = images[:1] if pixels else [path for path in moving if path not in images]
    states = moving + [path for path in states if path not in moving + images]

    has_next = bool(moving) and moving[0] in twins and not n_step
    next_states = [twins[path] for path in moving] if has_next else []
    if out_keys is not None:
        rewards = [path for path in outcomes if path not in twins.values()]
        pixels &= has_next
    followed = 0 if has_next or out_keys is not None else len(moving)
    endings = [p for name in ENDINGS for p in _named((name,), list(leaves))]
    endings = [path for path in endings if shapes[path][: len(steps)] == steps]
    return Roles(states, actions, next_states, rewards, endings, followed, pixels, steps, shapes)


def _paired_by_shape(
    states: list[Path], outcomes: list[Path], shapes: dict[Path, Any]
) -> dict[Path, Path]:
    """Where names do not say, an outcome is the next value of the first cause of its shape."""
    twins: dict[Path, Path] = {}
    for outcome in outcomes:
        alike = [path for path in states if shapes[path] == shapes[outcome] and path not in twins]
        if alike and math.prod(shapes[outcome]) > 1:
            twins[alike[0]] = outcome
    return twins


def _steps(
    row: Any, causes: list[tuple[int, ...]], rewards: list[Path], shapes: dict[Path, Any]
) -> tuple[int, ...]:
    """A row is a sequence if it has a batch size, or if its one reward has an entry a step."""
    if is_tensor_collection(row) and row.ndim:
        return tuple(row.shape)
    if rewards not in ([("reward",)], [("next", "reward")]):
        return ()
    first, rest = shapes[rewards[0]][:1], shapes[rewards[0]][1:]
    stepwise = rest in ((), (1,)) and all(shape[:1] == first for shape in causes)
    return first if stepwise and first != (1,) else ()
