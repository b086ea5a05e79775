"""TorchRL's writers, and `RecencyWriter`."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import (
    ImmutableDatasetWriter,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    RandomSampler,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
    TensorStorage,
)

from rb_torchrl import RecencyWriter
from tests.contract.parts import (
    Model,
    exercise,
    groups_of,
    new_buffer,
    new_sampler,
    observed,
    rows,
)

KEYED = ["tensordict", "recency"]
BAD_ROWS = {
    "'observation' has shape": lambda data: data.set("observation", data["observation"][..., :1]),
    "lack 'action'": lambda data: data.exclude("action"),
    r"lack \('next', 'reward'\)": lambda data: data.exclude(("next", "reward")),
    "'next' is a Tensor": lambda data: data.set("next", data["action"]),
    "'td_error' is nan": lambda data: data.set("td_error", data["action"] * math.nan),
    "'td_error' is -1": lambda data: data.set("td_error", data["action"] * 0 - 1),
}


@pytest.mark.parametrize("kind", KEYED)
@pytest.mark.parametrize("writer", [RoundRobinWriter, TensorDictRoundRobinWriter, RecencyWriter])
def test_round_robin_writers_with_generations(kind, writer):
    buffer = new_buffer(kind, writer=writer(track_generations=True))
    exercise(buffer, Model())  # 14 rows.
    batch = buffer.sample(16)
    assert torch.equal(batch["index_generation"], (batch["index"] < 6).long())


@pytest.mark.parametrize("kind", KEYED)
def test_rows_that_the_max_value_writer_rejects(kind, make_sampler):
    buffer, model = new_buffer(kind, 3, make_sampler, writer=TensorDictMaxValueWriter()), Model(3)
    for groups in ([4, 4, 5, 1], [0, 0], [6, 2, 6]):
        slots = buffer.extend(rows(groups, td_error=torch.tensor(groups) / 8))
        model.write(slots, groups)
        model.update(slots[slots >= 0], (torch.tensor(groups) / 8)[slots.cpu() >= 0])
        assert buffer.add(rows(0)) is None
        model.draw(buffer.sample(4)["index"])
        model.check(buffer.sampler)
    assert sorted(model.group) == [5, 6, 6]


@pytest.mark.parametrize("kind", KEYED)
def test_an_immutable_dataset(kind):
    storage, model = TensorStorage(rows([0, 1] * 4)), Model()
    buffer = new_buffer(kind, storage=storage, writer=ImmutableDatasetWriter())
    model.write(range(8), [0, 1] * 4)
    model.draw(buffer.sample(5)["index"])
    model.check(buffer.sampler)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
@pytest.mark.parametrize("sampler", [RandomSampler, new_sampler])
@pytest.mark.parametrize("sizes", [(3, 0, 6, 19, 0, 8), (19, 2)])
def test_fifo_stores_what_the_stock_writer_does(storage, sampler, sizes):
    ours, stock = (
        new_buffer("tensordict", storage=storage(8), sampler=sampler, writer=writer)
        for writer in (RecencyWriter, TensorDictRoundRobinWriter)
    )
    for size in sizes:
        groups = torch.randint(99, (size,) if size else ())
        slots = [(b.extend if size else b.add)(rows(groups)) for b in (ours, stock)]
        torch.testing.assert_close(*slots)
        assert (ours[:] == stock[:]).all()
        assert ours.write_count == stock.write_count
        assert ours.storage._last_cursor_index == stock.storage._last_cursor_index


def test_new_rows_go_after_those_that_were_there():
    storage = LazyTensorStorage(8)
    ReplayBuffer(storage=storage).extend(rows([0, 1, 2]))
    assert new_buffer(storage=storage).extend(rows([3, 4])).tolist() == [3, 4]


def test_stored_rows_hold_no_graph():
    buffer = new_buffer()
    for _ in range(2):
        buffer.extend(rows([0, 1], value=torch.ones(2, requires_grad=True) * 2))
        assert not buffer.sample(2)["value"].requires_grad


@pytest.mark.parametrize("kind", ["tensordict+writer", "recency"])
def test_bookkeeping_may_change_shape(kind):
    buffer, model = new_buffer(kind), Model()
    buffer.extend(rows([0, 1], td_error=torch.ones(2)))
    buffer.extend(rows([2, 3], td_error=torch.full((2, 1), 3.0), new=torch.ones(2)))
    model.write(range(4), range(4))
    model.update([2, 3], [3, 3])
    model.check(buffer.sampler)


@pytest.mark.parametrize("evict", ["fifo", "redundant"])
@pytest.mark.parametrize("kind", KEYED)
@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_overwrites_nothing(cause, kind, evict):
    buffer, twin = (new_buffer(kind, writer=RecencyWriter(evict=evict)) for _ in range(2))
    for one in (buffer, twin):
        exercise(one, Model())
    for write, groups in ((buffer.add, 7), (buffer.extend, [7, 7])):
        with pytest.raises((ValueError, KeyError, TypeError), match=cause):
            write(BAD_ROWS[cause](rows(groups)))
    for one in (buffer, twin):
        one.extend(rows([5, 6]))
    assert observed(buffer) == observed(twin)


@pytest.mark.parametrize("cause", list(BAD_ROWS)[:3])
@pytest.mark.parametrize("form", ["dict", "list", "two dimensions"])
def test_a_bad_row_in_any_form_overwrites_nothing(cause, form):
    shape = {
        "dict": lambda data: data.to_dict(),
        "list": lambda data: [row.to_dict() for row in data],
        "two dimensions": lambda data: data.view(2, -1),
    }[form]
    storage = LazyTensorStorage(8, ndim=2 if form == "two dimensions" else 1)
    buffer = new_buffer("plain", storage=storage, writer=RecencyWriter())
    buffer.extend(shape(rows(range(8))))
    before = observed(buffer)
    with pytest.raises((ValueError, KeyError), match=cause):
        buffer.extend(shape(BAD_ROWS[cause](rows([20, 21]))))
    assert observed(buffer) == before


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"in_keys": ["state"]}, "'state'"), ({"similarity": lambda batch: [0.5]}, "integer")],
)
def test_rows_that_cannot_be_grouped_are_not_written(options, cause, ndim):
    buffer = new_buffer(storage=LazyTensorStorage(8, ndim=ndim), sampler=new_sampler(**options))
    with pytest.raises((KeyError, ValueError), match=cause):
        buffer.extend(rows([[0, 1], [2, 3]]))
    assert (len(buffer), buffer.write_count) == (0, 0)


@settings(max_examples=40)
@given(
    capacity=st.integers(1, 9),
    writes=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=5), max_size=25),
    storage=st.sampled_from([LazyTensorStorage, ListStorage]),
)
def test_redundant_eviction_takes_the_oldest_row_of_the_largest_group(capacity, writes, storage):
    writer = RecencyWriter(evict="redundant")
    buffer = new_buffer("recency", capacity, storage=storage(capacity), writer=writer)
    model, by_age = Model(capacity), []
    for groups in (groups[:capacity] for groups in writes):
        slots = list(range(len(by_age), capacity))[: len(groups)]
        while len(slots) < len(groups):  # Rows of one batch do not compete with each other.
            sizes = Counter(model.group[by_age])
            slots.append(by_age.pop(np.argmax([sizes[model.group[slot]] for slot in by_age])))
        by_age += slots
        assert buffer.extend(rows(groups)).tolist() == slots
        model.write(slots, groups)
        model.draw(buffer.sample(2)["index"])
        model.check(buffer.sampler)
        assert groups_of(buffer[:]).tolist() == model.group[: len(by_age)].tolist()


@pytest.mark.parametrize("late", [False, True])
def test_redundant_eviction_keeps_rare_rows(late, make_sampler):
    writer = RecencyWriter(evict="redundant")
    buffer = new_buffer(make=make_sampler, writer=None if late else writer)
    for _ in range(2):
        buffer.empty()
        buffer.extend(rows([1, 2, 3, 0, 0, 0, 0, 0]))
        buffer.set_writer(writer)
        for _ in range(20):
            buffer.add(rows(0))
        assert groups_of(buffer[:3]).tolist() == [1, 2, 3]
    buffer.extend(rows(range(10, 30)))
    assert sorted(groups_of(buffer[:]).tolist()) == list(range(22, 30))


def test_set_ups_that_cannot_evict_by_redundancy_are_refused():
    with pytest.raises(ValueError, match="'fifo', 'redundant'"):
        RecencyWriter(evict="oldest")
    for options in ({"sampler": RandomSampler()}, {"storage": LazyTensorStorage(8, ndim=2)}):
        with pytest.raises(ValueError, match="needs a RecencyPrioritizedSampler"):
            new_buffer("tensordict", writer=RecencyWriter(evict="redundant"), **options)


@pytest.mark.parametrize("route", ["extend", "add", "assign", "dicts"])
@pytest.mark.parametrize(
    ("stored", "given", "fits"),
    [
        (torch.int64, torch.tensor(0.9), False),
        (torch.int64, torch.tensor(math.nan), False),
        (torch.uint8, torch.tensor(300), False),
        (torch.uint8, torch.tensor(-1, dtype=torch.int8), False),
        (torch.bool, torch.tensor(2), False),
        (torch.float32, torch.tensor(2**24 + 1), False),
        (torch.float16, torch.tensor(1e6), False),
        (torch.int64, torch.tensor(-3.0), True),
        (torch.float32, torch.tensor(7), True),
        (torch.float32, torch.tensor(0.5, dtype=torch.float64), True),
    ],
)
def test_no_value_changes_on_its_way_in(stored, given, fits, route):
    buffer = new_buffer("plain" if route == "dicts" else "recency", writer=RecencyWriter())
    form = TensorDict.to_dict if route == "dicts" else lambda data: data
    buffer.extend(form(rows([0, 1], value=torch.zeros(2, dtype=stored))))
    before, new = observed(buffer), rows([2], value=given[None])
    write = {
        "add": lambda: buffer.add(new[0]),
        "assign": lambda: buffer.__setitem__(1, new[0]),
    }.get(route, lambda: buffer.extend(form(new)))
    if fits:
        write()
        assert buffer[:]["value"][-1].item() == given.item()
    else:
        with pytest.raises(ValueError, match=rf"'value'.*{stored}"):
            write()
        assert observed(buffer) == before
