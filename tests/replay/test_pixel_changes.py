"""tau="auto" on images: reversed controls and turned rewards are found, new policies are not."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.replay.change.pixels.motion import SHADES, View

SIDE = 16
MOVES = np.array([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])
SAME, REVERSED, SIDEWAYS = [0, 1, 2, 3, 4], [0, 2, 1, 4, 3], [0, 2, 1, 3, 4]
# From three frames, oldest first, as [n, 3, height, width].
LAYOUTS = {
    "grey": lambda frames: frames[:, -1],
    "bool, channels last": lambda frames: np.stack([frames[:, -1] == v for v in (255, 100)], -1),
    "float, channel first": lambda frames: frames[:, -1:] / np.float32(255),
    "stack first": lambda frames: frames,
    "stack last": lambda frames: np.moveaxis(frames, 1, -1),
    "stack of colour": lambda frames: frames[..., None].repeat(3, -1),
}


class Game:
    """A buffer, and `envs` copies of a game with a player and a ball that moves at random."""

    def __init__(self, layout="grey", envs=1, late=False, capacity=12_000):
        self.rng, self.layout, self.envs = np.random.default_rng(0), LAYOUTS[layout], envs
        self.late = late
        self.sampler = RecencyPrioritizedSampler(capacity, 0.6, 0.4)
        storage = LazyTensorStorage(capacity)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=self.sampler)

    def rows(self, count, controls=SAME, sign=1, policy=None, ground=0):
        shape = (count // self.envs + 3, self.envs)
        ball = self.rng.integers(1, 5, shape)
        action = self.rng.integers(5, size=shape)
        action = action if policy is None else policy(action, ball)
        moved = np.roll(np.take(controls, action), self.late, 0)
        frames = np.full((*shape, SIDE, SIDE), ground, np.uint8)
        for moves, shade in ((ball, 100), (moved, 255 - ground)):
            y, x = np.moveaxis(MOVES[moves].cumsum(0) % SIDE, -1, 0)
            frames[*np.indices(shape), y, x] = shade
        stacks = np.stack([frames[:-2], frames[1:-1], frames[2:]], 2).reshape(-1, 3, SIDE, SIDE)
        reward = sign * (ball[3:] == 1).reshape(-1, 1).astype(np.float32)
        outcome = {"pixels": self.layout(stacks[self.envs :]), "reward": reward}
        row = {"pixels": self.layout(stacks[: -self.envs]), "action": action[3:].reshape(-1)}
        return TensorDict(row | {"next": outcome}, [len(reward)])

    def write(self, data, size=250):
        """Gives every row's weight."""
        for part in data.split(size):
            self.buffer.extend(part)
        return self.sampler.decay()[: len(self.buffer)].neg().exp().numpy()

    def run(self, count, size=250, **options):
        return self.write(self.rows(count, **options), size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reversed_controls_are_found_and_a_return_undoes_it(layout):
    game = Game(layout)
    assert game.run(3000, 1000).min() == 1
    weights = game.run(1500, controls=REVERSED)
    assert weights[:2950].max() < 1e-6
    assert weights[3050:].min() == 1
    weights = game.run(1500)
    assert weights[:2950].min() == weights[4550:].min() == 1
    assert weights[3050:4450].max() < 1e-6
    assert [change.variable for change in game.sampler.changes()] == [None, None]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, {"controls": SIDEWAYS}),
        ({}, {"sign": -1}),
        ({"late": True}, {"controls": REVERSED}),
        ({"late": True, "envs": 10}, {"controls": REVERSED}),
    ],
    ids=["two of four controls", "the reward", "late controls", "late, in ten environments"],
)
def test_other_changes_are_found(options, change):
    game = Game(**options)
    game.run(4000)
    assert game.run(2000, **change)[:3900].max() < 1e-6
    (found,) = game.sampler.changes()
    assert found.key == ("next", "reward" if "sign" in change else "pixels")


def test_a_short_reversal_is_undone():
    game = Game()
    game.run(4000)
    assert game.run(500, controls=REVERSED)[:3900].max() < 1e-6
    assert game.run(1000)[:3900].min() == 1


def held(action, ball):
    return action[np.arange(len(action)) // 6]


def undone(action, ball):
    action[1::3] = np.take(REVERSED, action[:-1:3])
    return action


def chasing(action, ball):
    return np.where(action < 2, ball, np.roll(action, 7))


def fleeing(action, ball):
    return chasing(action, np.take(REVERSED, ball))


@pytest.mark.parametrize("policies", [(held, undone), (chasing, fleeing)])
def test_a_new_policy_is_no_change(policies):
    game = Game()
    for policy in policies:
        game.run(5000, policy=policy)
    assert not game.sampler.changes()


def test_a_new_background_is_no_change():
    game = Game()
    for ground in (0, 200):
        game.run(4000, ground=ground)
    assert not game.sampler.changes()


def test_bands_move_alike_on_a_light_ground_and_a_dark_one():
    data = Game().rows(32)
    now, after = data["pixels"].numpy() // 255 * 255, data["next", "pixels"].numpy() // 255 * 255
    view = View.of(now, after)
    dark, light = view.motion(now, after)[0], view.motion(255 - now, 255 - after)[0]
    assert np.array_equal(dark[:, 3 * SHADES :], light[:, 3 * SHADES :])


def test_only_the_newest_frame_of_a_stack_is_looked_at():
    data = Game("stack first").rows(32)
    now, after = data["pixels"].numpy(), data["next", "pixels"].numpy()
    assert View.of(now, after)[:2] == (2, 3)
    assert View.of(now[:, ::-1], after[:, ::-1])[:2] == (0, 1)


def test_rows_from_before_a_marked_change_are_never_restored():
    game = Game()
    game.run(1000)
    game.sampler.mark_change()
    for count, controls in ((3000, SAME), (1000, REVERSED), (1000, SAME)):
        weights = game.run(count, controls=controls)
    assert weights[:1000].max() < 1e-3
    assert weights[1000:3900].min() == 1


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    capacity=st.sampled_from([300, 5000]),
    action=st.sampled_from([lambda a: a, lambda a: 0 * a, lambda a: torch.eye(5)[a] * 1e30]),
    phases=st.lists(st.tuples(st.integers(1, 900), st.permutations(SAME)), max_size=4),
)
def test_a_copy_goes_on_equally_whatever_it_is_shown(capacity, action, phases):
    game, twin = Game(capacity=capacity), Game(capacity=capacity)
    for count, controls in [(2000, SAME), *phases]:
        data = game.rows(count, controls)
        data = data.set("action", action(data["action"]))
        weights = game.write(data)
        assert np.array_equal(twin.write(data), weights)
        assert ((weights > 0) & (weights <= 1)).all()
        run = twin.sampler.watcher.runs[0]
        run.detector = pickle.loads(pickle.dumps(run)).detector
    assert twin.sampler.changes() == game.sampler.changes()
