import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torchrl.envs import EnvBase, StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs

from rb_torchrl.envs import BlockingMaze, GridWorld, RandomWalk

UP, DOWN, LEFT, RIGHT = range(4)
BY_THE_RIGHT = [RIGHT] * 4 + [DOWN] * 5 + [LEFT] * 4
BY_THE_LEFT = [LEFT] * 4 + [DOWN] * 5 + [RIGHT] * 4


def play(env, actions, state=None):
    """The "next" of each step, stacked."""
    state, outcomes = env.reset() if state is None else state, []
    for action in actions:
        stepped, state = env.step_and_maybe_reset(state.set("action", torch.as_tensor(action)))
        outcomes.append(stepped["next"])
    return torch.stack(outcomes)


@pytest.mark.parametrize("task", [BlockingMaze, RandomWalk])
@pytest.mark.parametrize("batch_size", [(), 1, 3, (2, 3)])
def test_specs(task, batch_size):
    check_env_specs(task(batch_size))


def test_works_under_transforms_and_with_a_device():
    check_env_specs(TransformedEnv(BlockingMaze(2, slip=0.5), StepCounter()))
    env = BlockingMaze(2, max_steps=3).to("cpu")
    assert env.rollout(7, break_when_any_done=False)["next", "truncated"].sum() == 4


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.sampled_from([UP, DOWN, DOWN, LEFT, RIGHT, RIGHT]), min_size=1, max_size=60))
@pytest.mark.parametrize(("options", "width", "middle"), [({}, 9, 4), ({"columns": 4}, 4, 2)])
def test_maze_moves_as_the_paper_describes(options, width, middle, actions):
    row, column, expected = 0, middle, []
    for action in actions:
        down, right = [(-1, 0), (1, 0), (0, -1), (0, 1)][action]
        there = row + down, column + right
        if 0 <= there[0] < 6 and 0 <= there[1] < width and (there[0] != 2 or there[1] == width - 1):
            row, column = there
        expected.append(row * width + column)
        if (row, column) == (5, middle):
            row, column = 0, middle
    assert play(BlockingMaze(**options), actions)["observation"].argmax(-1).tolist() == expected


def test_gap_moves_once_150_episodes_have_ended():
    outcomes = play(BlockingMaze(), BY_THE_RIGHT * 150 + BY_THE_LEFT)
    assert outcomes["reward"].view(151, 13).tolist() == [[0] * 12 + [1]] * 151
    assert torch.equal(outcomes["terminated"], outcomes["reward"] == 1)


@pytest.mark.parametrize(("changes", "goals"), [([], "1111"), ([0], "0000"), ([1, 3], "1001")])
def test_changes_switch_back_and_forth(changes, goals):
    outcomes = play(BlockingMaze(changes=changes, max_steps=13), BY_THE_RIGHT * 4)
    assert outcomes["terminated"][12::13, 0].tolist() == [goal == "1" for goal in goals]
    assert outcomes["truncated"][12::13, 0].tolist() == [goal == "0" for goal in goals]


def test_walk_takes_50_steps_and_is_truncated_at_1000():
    assert play(RandomWalk(), [1] * 50)["terminated"][:, 0].tolist() == [False] * 49 + [True]
    outcomes = play(RandomWalk(), [0] * 1001)
    assert outcomes["truncated"][:, 0].nonzero().tolist() == [[999]]
    assert not outcomes["terminated"].any()
    assert outcomes["observation"][-2:].argmax(-1).tolist() == [0, 48]


def test_fast_step_equals_torchrls():
    fast, slow = (BlockingMaze(3, changes=[1], slip=0.3, max_steps=7) for _ in range(2))
    for env in fast, slow:
        env.set_seed(1)
    ours, theirs = fast.reset(), slow.reset()
    for actions in torch.randint(4, (30, 3), generator=torch.Generator().manual_seed(0)):
        stepped, ours = fast.step_and_maybe_reset(ours.set("action", actions))
        expected, theirs = EnvBase.step_and_maybe_reset(slow, theirs.set("action", actions))
        assert (stepped == expected).all()
        assert (ours == theirs).all()


def test_masked_copies_stand_still():
    env = BlockingMaze(2, max_steps=1)
    state = env.reset().update({"action": torch.tensor([LEFT, LEFT])})
    outcome = env.step(state.set("_step", torch.tensor([False, True])))["next"]
    assert outcome["observation"].argmax(-1).tolist() == [4, 3]
    assert outcome["done"][:, 0].tolist() == [False, True]


def test_slip_is_a_uniform_move():
    env = BlockingMaze(2000, slip=0.4)
    env.set_seed(0)
    cells = play(env, [torch.full((2000,), DOWN)])["observation"].sum((0, 1))
    assert chisquare(cells[[4, 13, 3, 5]], [200, 1400, 200, 200]).pvalue > 1e-3


def test_a_copy_depends_on_its_own_seed_alone():
    alone, crowd = BlockingMaze(1, slip=1.0), BlockingMaze(3, slip=1.0)
    alone.seed_copies([7])
    crowd.seed_copies([1, 7, 2])
    paths = play(crowd, [[UP] * 3] * 30)["observation"]
    assert torch.equal(paths[:, 1], play(alone, [[UP]] * 30)["observation"][:, 0])
    assert not torch.equal(paths[:, 0], paths[:, 1])


def test_state_dict_continues_exactly():
    env, twin = (BlockingMaze(changes=[2], slip=0.5, max_steps=9) for _ in range(2))
    play(env, BY_THE_RIGHT)
    torch.save(env.state_dict(), file := io.BytesIO())
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    paths = [play(e, BY_THE_LEFT * 3, e.observation_spec.zero()) for e in (env, twin)]
    assert (paths[0] == paths[1]).all()


def test_a_map_with_several_starts_uses_each():
    env = GridWorld(100, maps=[["S.S", "#GS"]])
    env.set_seed(0)
    assert env.reset()["observation"].argmax(-1).unique().tolist() == [0, 2, 5]


def test_frame_shows_the_agent_where_it_is():
    env = BlockingMaze()
    env.reset()
    before = env.render()
    play(env, [DOWN])
    assert (before.shape, before.dtype) == ((96, 144, 3), np.uint8)
    assert np.argwhere((before != env.render()).any(2)[::16, ::16]).tolist() == [[0, 4], [1, 4]]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: BlockingMaze(slip=1.5), "slip"),
        (lambda: BlockingMaze(changes=[5, 5]), "changes"),
        (lambda: BlockingMaze(columns=1), "columns"),
        (lambda: RandomWalk(max_steps=0), "max_steps"),
        (lambda: GridWorld(maps=[["S.", "G"]]), "maps"),
        (lambda: GridWorld(maps=[[".G"]]), "an S"),
        (lambda: RandomWalk(2).seed_copies([1]), "seeds"),
        (lambda: play(RandomWalk(), [2]), "action"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()


def test_maps_take_turns_at_the_changes():
    env, goals = GridWorld(maps=[["SG."], ["S.G"], ["GS."]], changes=[1, 3, 4], max_steps=1), []
    for _ in range(5):
        env.rollout(1)
        goals.append("".join(env.grid()[0]).index("G"))
    assert goals == [1, 2, 2, 0, 1]
    with pytest.raises(ValueError, match="maps must be two or more"):
        GridWorld(maps=[["SG"]], changes=[1])
