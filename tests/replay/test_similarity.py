"""Which rows count as alike, seen through the counts that draws leave."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer, RecencyWriter


def rows(observation, action=None):
    observation = torch.as_tensor(observation)
    action = torch.zeros(len(observation), dtype=torch.long) if action is None else action
    return TensorDict({"observation": observation, "action": action}, [len(observation)])


def filled(data, make=None, kind=TensorDictReplayBuffer, step=None, **options):
    capacity = options.pop("capacity", len(data))
    storage = LazyTensorStorage(capacity, device=make.device if make else "cpu")
    make = make or RecencyPrioritizedSampler
    replay = kind(storage=storage, sampler=make(capacity, 0.5, 0.5, tau=0.01, **options))
    for part in data.split(step or len(data)):
        replay.extend(part)
    return replay


def assert_similarity(replay, matrix, draws=40):
    index = torch.cat([replay.sample(draws // 2)["index"] for _ in range(2)]).cpu().numpy()
    counts = np.asarray(matrix, float)[index].sum(0)
    np.testing.assert_allclose(replay.sampler.counts().cpu(), counts, atol=1e-9)
    weights = np.exp(-0.01 * counts)
    np.testing.assert_allclose(replay.sampler.probabilities().cpu(), weights / weights.sum())


def equal_rows(*columns):
    table = np.column_stack([np.reshape(column, (len(column), -1)) for column in columns])
    return (table[:, None] == table[None]).all(-1)


def keys_of(replay):
    return replay.sampler.store.column("key", 0).numpy()


def effective_cells(keys):
    shares = np.unique(keys, return_counts=True)[1] / len(keys)
    return 1 / (shares**2).sum()


@settings(max_examples=30)
@given(
    observation=arrays(float, (12, 3), elements=st.sampled_from([0.0, -0.0, 1.0, -1.0, 0.25])),
    action=arrays(np.int64, 12, elements=st.integers(-1, 1)),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
)
def test_exact_is_equality_of_every_key(observation, action, dtype):
    data = rows(torch.tensor(observation).to(dtype), torch.tensor(action))
    assert_similarity(filled(data, similarity="exact"), equal_rows(observation, action))


@pytest.mark.parametrize("kind", [TensorDictReplayBuffer, RecencyReplayBuffer])
def test_rows_are_compared_as_stored(kind):
    replay = filled(rows([[0.1]]), kind=kind, similarity="exact", capacity=2)
    replay.add(rows(np.array([[0.1 + 1e-12]]))[0])
    assert_similarity(replay, np.ones((2, 2)))


def test_none_and_a_callable(make_sampler):
    data = rows(torch.arange(20).view(20, 1) // 2)
    assert_similarity(filled(data, make_sampler, similarity="none"), np.eye(20))
    replay = filled(data, make_sampler, similarity=lambda batch: batch["observation"][:, 0] % 3)
    assert_similarity(replay, equal_rows(np.arange(20) // 2 % 3))


def test_cosine_is_clamped_and_multiplied_over_keys(make_sampler, monkeypatch):
    monkeypatch.setattr("rb_torchrl.replay.rows.cosine.BLOCK", 150)
    rng = np.random.default_rng(0)
    state, goal, action = (
        rng.normal(size=(50, 4)),
        rng.normal(size=(50, 2)),
        rng.integers(2, size=50),
    )
    data = rows(state, torch.tensor(action)).set(("task", "goal"), torch.tensor(goal))
    in_keys = ["observation", "action", ("task", "goal")]
    expected = equal_rows(action).astype(float)
    for vectors in (state, goal):
        expected *= (1 - cdist(vectors, vectors, "cosine")).clip(0)
    assert_similarity(filled(data, make_sampler, similarity="cosine", in_keys=in_keys), expected)


@pytest.mark.parametrize("similarity", ["auto", "cosine", "exact"])
def test_one_hot_rows_are_grouped_exactly(make_sampler, similarity):
    rng = np.random.default_rng(1)
    state, action = rng.integers(100, size=400), rng.integers(2, size=400)
    observation = torch.eye(101)[state, 1:]  # State 0 is all zeros.
    data = rows(observation, torch.tensor(action))
    replay = filled(data, make_sampler, step=100, similarity=similarity)
    assert_similarity(replay, equal_rows(state, action), draws=400)


def squares(rng, count):
    """A small bright square somewhere on a grey screen."""
    images = np.full((count, 4, 42, 42), 90, np.uint8)
    corners = rng.integers(38, size=(count, 2))
    for image, (down, across) in zip(images, corners, strict=True):
        image[:, down : down + 4, across : across + 4] = 255
    return images


OBSERVATIONS = {
    "uncentred": lambda rng, n: rng.normal(1e4, 1, (n, 6)),
    "uneven": lambda rng, n: rng.normal(size=(n, 4)) * [1e6, 1, 1e-3, 1e-6],
    "one number": lambda rng, n: rng.exponential(size=(n, 1)),
    "wide": lambda rng, n: rng.normal(5, 1, (n, 400)),
    "outliers": lambda rng, n: rng.standard_cauchy((n, 3)),
    "drifting": lambda rng, n: rng.normal(size=(n, 4)) + np.linspace(0, 100, n)[:, None],
    "noisy pixels": lambda rng, n: rng.integers(256, size=(n, 12, 12, 3), dtype=np.uint8),
    "flat pixels": lambda rng, n: rng.integers(256, size=(n, 300), dtype=np.uint8),
    "sparse pixels": squares,
}


@pytest.mark.parametrize("similarity", ["auto", "hashed"])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_cells_are_neither_one_nor_one_a_row(name, similarity):
    observation = OBSERVATIONS[name](np.random.default_rng(2), 4000)
    observation[0] = 0  # An untypical first row.
    observation[-1] = observation[-900]
    replay = filled(rows(observation[:1]), similarity=similarity, capacity=1000)
    for part in rows(observation[1:]).split(43):
        replay.extend(part)
    keys = keys_of(replay)
    assert 3 < effective_cells(keys) <= 64
    assert keys[-1] == keys[-900]


def test_near_rows_share_a_cell_in_every_variable_whatever_its_scale():
    rng = np.random.default_rng(3)
    base, scales = rng.normal(size=(500, 3)), np.array([1e5, 1, 1e-5])
    moved = [base + 0.01 * rng.normal(size=base.shape)] + [base * (1 - 2 * e) for e in np.eye(3)]
    keys = keys_of(filled(rows(np.concatenate([base, *moved]) * scales + 7))).reshape(5, 500)
    shared = (keys[1:] == keys[0]).mean(1)
    assert shared[0] > 0.9
    assert (shared[1:] < 0.5).all()


def test_continuous_actions_split_a_discrete_state_into_a_few_cells():
    state = torch.arange(3000) % 3
    action = torch.rand(3000, 2, generator=torch.Generator().manual_seed(0)) * 4 + 10
    keys = keys_of(filled(rows(state, action), step=100))
    cells = [set(keys[state == value]) for value in range(3)]
    assert [len(own) for own in cells] == [4, 4, 4]
    assert len(set.union(*cells)) == 12


def test_new_cells_leave_priorities_and_decay_as_they_were(make_sampler):
    replay = filled(rows(torch.zeros(50, 2)), make_sampler, capacity=500)
    replay.update_priority(torch.arange(50), torch.arange(1.0, 51))
    replay.sample(30)
    replay.extend(rows(torch.randn(450, 2, generator=torch.Generator().manual_seed(0))))
    assert replay.sampler.stats()["groups"] > 8
    weights = torch.cat([torch.arange(1.0, 51).sqrt() * np.exp(-0.3), torch.full([450], 50**0.5)])
    torch.testing.assert_close(
        replay.sampler.probabilities().float().cpu(), weights / weights.sum()
    )
    assert replay.sampler.counts().tolist() == [30] * 50 + [0] * 450


def test_rows_without_the_usual_keys_count_alone_with_one_warning():
    with pytest.warns(UserWarning, match="obs_vector") as caught:
        replay = filled(TensorDict({"obs_vector": torch.zeros(6, 2)}, [6]), step=2)
    assert len(caught) == 1
    assert_similarity(replay, np.eye(6))


def test_a_named_key_that_the_rows_lack_is_an_error():
    with pytest.raises(KeyError, match="'state'"):
        filled(rows(torch.zeros(3, 2)), in_keys=["state"])


@pytest.mark.parametrize("evict", ["fifo", "redundant"])
def test_no_write_regroups_more_than_its_share_and_all_rows_end_in_their_cells(evict, monkeypatch):
    monkeypatch.setattr("rb_torchrl.replay.rows.groups.REGROUPED", 100)
    sampler = RecencyPrioritizedSampler(2000, 1, 1, tau=0.01)
    writer = RecencyWriter(evict=evict)
    replay = RecencyReplayBuffer(storage=LazyTensorStorage(2000), sampler=sampler, writer=writer)
    whole_numbers = torch.arange(1000.0)[:, None] % 50
    replay.extend(rows(whole_numbers))
    replay.sample(300)
    decay, moved = sampler.decay()[:1000], []
    for _ in range(12):  # The first fraction puts every row in a cell.
        before = keys_of(replay)[:1000]
        replay.add(rows([[0.5]])[0])
        moved.append((keys_of(replay)[:1000] != before).sum())
        torch.testing.assert_close(sampler.decay()[:1000], decay)
    assert max(moved) <= 100
    assert sum(moved) == 1000
    keys = keys_of(replay)[:1000].reshape(20, 50)
    assert (keys == keys[0]).all()
    if evict == "redundant":  # The oldest row of the largest cell goes first.
        replay.extend(rows(whole_numbers[:988]))
        keys = keys_of(replay).tolist()
        sizes = [keys.count(key) for key in keys]
        assert replay.add(rows([[0.5]])[0]) == np.argmax(sizes)


@pytest.mark.parametrize("loaded", [False, True])
def test_rows_written_under_auto_are_grouped_once_tau_is_a_number(make_sampler, loaded):
    def build():
        storage = LazyTensorStorage(60, device=make_sampler.device)
        return RecencyReplayBuffer(storage=storage, sampler=make_sampler(60, 0.5, 0.5))

    state, replay = torch.arange(60) % 7, build()
    replay.extend(rows(state))
    if loaded:
        saved, replay = replay.state_dict(), build()
        replay.load_state_dict(saved)
    replay.sampler.tau = 0.01
    assert_similarity(replay, equal_rows(state))
