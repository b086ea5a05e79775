"""The three phases of `RetentionMaze`, seen from outside."""

import pytest
import torch
from torchrl.envs import check_env_specs

from rb_torchrl.envs import RetentionMaze

UP, DOWN, LEFT, RIGHT = range(4)
COLUMNS, ROOM_ROW = 7, 6


def rows(state):
    return state["observation"].argmax(-1) // COLUMNS


def test_specs_hold():
    check_env_specs(RetentionMaze(3))


def test_episodes_start_everywhere_then_in_the_room_then_in_the_halls():
    env = RetentionMaze(600, learning=1, confined=2, max_steps=1)
    env.set_seed(0)
    state, seen = env.reset(), []
    for _ in range(4):
        seen.append(set(rows(state).tolist()))
        _, state = env.step_and_maybe_reset(state.set("action", torch.full((600,), UP)))
    assert seen == [set(range(9)), {ROOM_ROW}, {ROOM_ROW}, set(range(5))]


def test_no_walk_leaves_the_room():
    env = RetentionMaze(50, learning=0, confined=1000)
    assert rows(env.rollout(80, break_when_any_done=False)["next"]).min() == ROOM_ROW


@pytest.mark.parametrize(("change", "length"), [(False, 2), (True, 14)])
def test_the_change_leaves_only_the_long_way(change, length):
    env = RetentionMaze(learning=0, change=change)
    env.set_seed(0)
    moves = [DOWN] * 2 + [RIGHT] * 6 + [DOWN] * 2 + [LEFT] * 6
    while (state := env.reset())["observation"].argmax() != ROOM_ROW * COLUMNS:
        pass
    for move in moves[: length + 2 * change]:
        stepped, state = env.step_and_maybe_reset(state.set("action", torch.tensor(move)))
    assert stepped["next", "reward"] == 1
