"""Priorities and arguments, good and bad."""

import math
import weakref

import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from rb_torchrl import RecencyPrioritizedSampler
from tests.contract.parts import (
    ALPHA,
    BETA,
    BUFFERS,
    EPS,
    Model,
    exercise,
    new_buffer,
    new_sampler,
    numbers,
    observed,
    rows,
)

SETTINGS = ["alpha", "beta", "eps", "tau", "min_weight"]
KEYED = ["tensordict", "tensordict+writer", "recency"]


def read_only(values):
    return np.broadcast_to(np.array(values), (3,))


def in_type(dtype):
    return lambda values: torch.tensor(values).to(dtype)


WHOLE = [
    list,
    tuple,
    read_only,
    lambda values: np.array(values[::-1])[::-1],
    lambda values: np.array(values, ">i4"),
    lambda values: torch.tensor(values)[:, None],
    lambda values: torch.tensor(values).repeat_interleave(2)[::2],
    lambda values: list(torch.tensor(values)),
    *map(in_type, (torch.uint8, torch.int32, torch.int64)),
]
FRACTIONAL = [
    lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True) * 1,
    lambda values: np.array(values, np.longdouble),
    *map(in_type, (torch.float16, torch.bfloat16, torch.float32, torch.float64)),
]


def filled(kind="recency", make=None, **options):
    buffer, model = new_buffer(kind, make=make, **options), Model()
    model.write(buffer.extend(rows([0, 0, 1, 2])), [0, 0, 1, 2])
    return buffer, model


@pytest.mark.parametrize("form", WHOLE + FRACTIONAL)
def test_any_form_of_priority(form, make_sampler):
    buffer, model = filled(make=make_sampler)
    buffer.update_priority(torch.tensor([3, 0, 3]), form([7, 0, 2]))
    model.update([3, 0, 3], [7, 0, 2])
    exercise(buffer, model, steps=1)


@pytest.mark.parametrize("form", WHOLE)
def test_any_form_of_index(form, make_sampler):
    buffer, model = filled(make=make_sampler)
    buffer.update_priority(form([3, 0, 3]), torch.tensor([7.0, 0, 2]))
    model.update([3, 0, 3], [7, 0, 2])
    model.check(buffer.sampler)


@pytest.mark.parametrize("kind", BUFFERS)
def test_scalars_and_empty_updates(kind, make_sampler):
    buffer, model = filled(kind, make_sampler)
    buffer.update_priority(0, 3)
    buffer.update_priority(torch.tensor(1), np.float32(2))
    buffer.update_priority(torch.tensor([2, 3]), 0.5)
    buffer.update_priority(torch.zeros(0, dtype=torch.long), torch.zeros(0))
    buffer.update_priority([], [])
    model.update(range(4), [3, 2, 0.5, 0.5])
    model.check(buffer.sampler)


def test_inputs_are_neither_changed_nor_kept(make_sampler, device):
    buffer, model = filled(make=make_sampler)
    index = torch.tensor([2, 1], device=device)
    priority = torch.tensor([4.0, 0.0], dtype=torch.float64, device=device)
    buffer.update_priority(index, priority)
    assert (index.tolist(), priority.tolist()) == ([2, 1], [4, 0])
    model.update(index, priority)
    reference = weakref.ref(priority.fill_(9))
    del priority
    assert reference() is None
    exercise(buffer, model, steps=1)


@pytest.mark.parametrize("kind", KEYED)
@pytest.mark.parametrize("key", ["td_error", ("next", "surprise")])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_priority_that_arrives_with_the_row_wins(kind, key, shape, make_sampler):
    buffer, model = new_buffer(kind, make=make_sampler, priority_key=key), Model()
    buffer.extend(rows([0, 1]).set(key, torch.tensor([0.5, 9]).view(2, *shape)))
    buffer.add(rows(2).set(key, torch.full(shape, 0.25)))
    buffer.extend(rows([3]).set(key, torch.zeros(1, *shape)), update_priority=False)
    buffer.add(rows(4))
    model.write(range(5), range(5))
    model.update(range(5), [0.5, 9, 0.25, 9, 9])
    model.check(buffer.sampler)


@pytest.mark.parametrize("transform", [None, lambda data: data])
@pytest.mark.parametrize(
    ("reduction", "expected"), [("max", 6), ("min", 1), ("mean", 3), ("median", 2), ("sum", 9)]
)
def test_several_priorities_for_a_row_are_reduced(reduction, expected, transform):
    buffer = new_buffer(sampler=new_sampler(reduction=reduction), transform=transform)
    errors, model = torch.tensor([[1.0, 2, 6], [0, 0, 0]]), Model()
    model.write(buffer.extend(rows([0, 1], td_error=errors)), [0, 1])
    model.write(buffer.add(rows(2, td_error=errors[0])), 2)
    model.update(range(3), [expected, 0, expected])
    model.check(buffer.sampler)


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(
    ("index", "priority", "cause"),
    [
        ([0, 1], [5, math.nan], "(?i)nan"),
        ([0, 1], [5, math.inf], "inf"),
        ([0, 1], [5, -1e-30], "negative"),
        ([0, 4], [5, 1], "outside"),
        ([0, 8], [5, 1], "outside"),
        ([0, 2**40], [5, 1], "outside"),
        ([0, -2], [5, 1], "outside"),
        ([0, 1], [5, 1, 1], "2 indices"),
        ([0, 1], [[5, 1], [5, 1]], "2 indices"),
        ([0.5, 1], [5, 1], "integers"),
        ([True, False], [5, 1], "integers"),
    ],
)
def test_a_bad_update_changes_nothing(kind, index, priority, cause, make_sampler):
    buffer, model = filled(kind, make_sampler)

    def update():
        buffer.update_priority(torch.tensor(index), torch.tensor(priority))
        if make_sampler.device.type == "cuda":  # There, a later call raises.
            torch.cuda.synchronize()
            buffer.sample(1)

    with pytest.raises((ValueError, IndexError, TypeError), match=cause):
        update()
    exercise(buffer, model, steps=1)


@pytest.mark.parametrize("eps", [0, EPS])
def test_all_zeros_are_uniform(eps, make_sampler):
    buffer, _ = filled(make=make_sampler, sampler=new_sampler(8, make_sampler, eps=eps))
    buffer.update_priority(range(4), torch.zeros(4))
    np.testing.assert_allclose(numbers(buffer.sampler.probabilities()), [0.25] * 4 + [0] * 4)
    assert buffer.sample(8)["priority_weight"].tolist() == [1] * 8


@pytest.mark.parametrize("kind", BUFFERS)
def test_priorities_60_orders_apart(kind, make_sampler):
    buffer, model = filled(kind, make_sampler)
    priorities = torch.tensor([1e-10, 1e50, 1, 3e49], dtype=torch.float64)
    buffer.update_priority(torch.arange(4), priorities)
    model.update(range(4), priorities)
    exercise(buffer, model, steps=2)


@pytest.mark.parametrize("within", [False, True])
def test_a_new_row_after_an_outlier(within, make_sampler):
    sampler = new_sampler(4, make_sampler, max_priority_within_buffer=within)
    buffer = new_buffer("tensordict", 4, make_sampler, sampler=sampler)
    buffer.extend(rows(range(4), td_error=torch.tensor([100.0, 2, 5, 3])))
    buffer.add(rows(0))  # In the outlier's slot.
    expected = np.array([5 if within else 100, 2, 5, 3]) ** ALPHA
    np.testing.assert_allclose(numbers(sampler.probabilities()), expected / expected.sum(), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_tiny_priority_does_not_shrink_the_weights(dtype, make_sampler):
    sampler = new_sampler(3000, make_sampler, dtype=dtype)
    buffer = new_buffer("recency", 3000, make_sampler, sampler=sampler)
    buffer.extend(rows(range(3000), td_error=(torch.arange(3000) > 0).float()))
    batch = buffer.sample(32)
    expected = torch.ones(32, dtype=dtype, device=batch.device)
    torch.testing.assert_close(batch["priority_weight"], expected)


@pytest.mark.parametrize("kind", KEYED)
def test_torchrls_loss_applies_the_weights_once(kind):
    network = torch.nn.Linear(2, 2)
    actor = QValueActor(network, action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", delay_value=False)
    data, buffer, model = (
        rows(range(8), td_error=torch.arange(1.0, 9)[:, None]),
        new_buffer(kind),
        Model(),
    )
    data["next"].update({"observation": data["observation"], "done": torch.ones(8, 1).bool()})
    model.write(buffer.extend(data), range(8))
    model.update(range(8), data["td_error"])

    batch = buffer.sample(16)
    values = network(batch["observation"]).gather(1, batch["action"][:, None])
    squares = numbers((values - batch["next", "reward"]).detach() ** 2)
    weights = model.draw(batch["index"])
    assert loss(batch)["loss"].item() == pytest.approx(np.average(squares, weights=weights), 1e-5)
    buffer.update_tensordict_priority(batch)
    model.update(batch["index"], squares)
    model.check(buffer.sampler)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -0.1, "0.5", None, [0.1, -1]])
def test_a_bad_setting_is_refused_by_name(name, value):
    if (name, value) != ("eps", None):  # Which TorchRL's Hydra configs give for the default.
        with pytest.raises(ValueError, match=name):
            RecencyPrioritizedSampler(8, **{"alpha": ALPHA, "beta": BETA, name: value})
    buffer, _ = filled()
    before = observed(buffer), repr(buffer.sampler)
    with pytest.raises(ValueError, match=name):
        setattr(buffer.sampler, name, value)
    assert (observed(buffer), repr(buffer.sampler)) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_capacity", 0),
        ("max_capacity", 2.5),
        ("max_capacity", 2**63 - 1),
        ("reduction", "most"),
        ("importance", "none"),
        ("similarity", "hash"),
        ("dtype", torch.int64),
        ("in_keys", []),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        RecencyPrioritizedSampler(**{"max_capacity": 8, "alpha": 1, "beta": 1, name: value})


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_storage_may_be_smaller_than_the_sampler_but_not_larger(kind):
    exercise(new_buffer(kind, storage=LazyTensorStorage(5)), Model())
    with pytest.raises(ValueError, match=r"9 rows.*max_capacity is 8"):
        new_buffer(kind, storage=LazyTensorStorage(9)).add(rows(0))
