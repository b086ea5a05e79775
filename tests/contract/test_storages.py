"""Every kind of storage and of row, through every buffer."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorClass, TensorDict, lazy_stack
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    RoundRobinWriter,
    TensorStorage,
)

from rb_torchrl import RecencyWriter
from tests.contract.parts import (
    BUFFERS,
    Model,
    exercise,
    groups_of,
    new_buffer,
    new_sampler,
    numbers,
    rows,
)

STORAGES = {
    "memmap": LazyMemmapStorage,
    "list": ListStorage,
    "lazy stack": LazyStackStorage,
    "compilable": partial(LazyTensorStorage, compilable=True),
    "consolidated": partial(LazyTensorStorage, consolidated=True),
}
every_buffer = pytest.mark.parametrize("kind", BUFFERS)
both_writers = pytest.mark.parametrize("writer", [RoundRobinWriter, RecencyWriter])


class Step(TensorClass):
    observation: torch.Tensor
    action: torch.Tensor


def as_class(groups):
    return Step(**rows(groups).exclude("next"), batch_size=groups.shape)


def as_dict(groups):
    return rows(groups).to_dict()


def listed(make):
    return lambda groups: [make(group) for group in groups] if groups.ndim else make(groups)


@every_buffer
def test_tensor_storage(kind, make_sampler):
    exercise(new_buffer(kind, make=make_sampler), Model())


@every_buffer
@pytest.mark.parametrize("storage", STORAGES)
def test_other_storages(kind, storage):
    exercise(new_buffer(kind, storage=STORAGES[storage](8)), Model())


@both_writers
@pytest.mark.parametrize(
    ("storage", "make"),
    [
        (LazyTensorStorage, as_class),
        (LazyTensorStorage, as_dict),
        (LazyMemmapStorage, as_dict),
        (LazyTensorStorage, listed(rows)),
        (LazyTensorStorage, listed(as_dict)),
        (LazyTensorStorage, lambda g: lazy_stack(listed(rows)(g)) if g.ndim else rows(g)),
        (ListStorage, as_class),
        (ListStorage, listed(rows)),
        (ListStorage, listed(as_dict)),
    ],
)
def test_tensorclasses_pytrees_and_lists_are_grouped(storage, make, writer):
    def read(batch):
        return groups_of(batch.to_tensordict() if isinstance(batch, Step) else batch)

    collate = torch.utils.data.default_collate if isinstance(make(torch.tensor(0)), dict) else None
    collate = collate if storage is ListStorage else None
    buffer = new_buffer("plain", storage=storage(8), writer=writer, collate_fn=collate)
    exercise(buffer, Model(), make=make, read=read)


@both_writers
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_function_groups_rows_without_keys(storage, writer):
    sampler = new_sampler(similarity=lambda batch: batch)
    buffer = new_buffer("plain", storage=storage(8), sampler=sampler, writer=writer)
    exercise(buffer, Model(), make=listed(lambda group: group), read=lambda batch: batch)


@both_writers
@pytest.mark.parametrize(
    ("storage", "data"),
    [
        (LazyTensorStorage, torch.zeros(4, 2)),
        (LazyTensorStorage, (torch.zeros(4), {"a": torch.zeros(4, 2)})),
        (ListStorage, ["same", "same", None, 3]),
    ],
)
def test_rows_without_keys_count_alone_in_silence(storage, data, writer):
    buffer = new_buffer("plain", storage=storage(8), writer=writer, collate_fn=lambda x: x)
    with warnings.catch_warnings(action="error"):
        buffer.extend(data)
    index = buffer.sample(20, return_info=True)[1]["index"]
    assert buffer.sampler.counts().tolist() == index.bincount(minlength=8).tolist()


@every_buffer
def test_tensordicts_without_the_keys_warn_once(kind):
    buffer = new_buffer(kind)
    with pytest.warns(UserWarning, match="'state'") as caught:
        [buffer.extend(TensorDict(state=torch.zeros(3), batch_size=3)) for _ in range(3)]
    assert len(caught) == 1


@every_buffer
@pytest.mark.parametrize("in_keys", [[("agent", "observation"), ("agent", "action")], ["agent"]])
def test_nested_keys(kind, in_keys):
    def make(groups):
        return TensorDict(
            agent=rows(groups), noise=torch.rand(groups.shape), batch_size=groups.shape
        )

    buffer = new_buffer(kind, sampler=new_sampler(in_keys=in_keys))
    exercise(buffer, Model(), make=make, read=lambda batch: groups_of(batch["agent"]))


@every_buffer
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("in_keys", [None, ["text"]])
def test_text_is_stored_and_can_be_compared(kind, storage, in_keys):
    def make(groups):
        text = NonTensorStack(*map(str, groups.tolist())) if groups.ndim else str(int(groups))
        return rows(groups, text=text)

    def read(batch):
        return [int(text) for text in batch["text"]]

    buffer = new_buffer(kind, storage=storage(8), sampler=new_sampler(in_keys=in_keys))
    exercise(buffer, Model(), make=make, read=read)


@both_writers
@pytest.mark.parametrize("wrap", [lambda data: data, TensorDict.to_dict])
def test_rows_are_compared_as_stored(writer, wrap):
    buffer = new_buffer("plain", sampler=new_sampler(similarity="exact"), writer=writer)
    for value in (torch.tensor([0.1, 0.0]), torch.tensor([0.1, -0.0], dtype=torch.float64)):
        buffer.add(wrap(rows(0, observation=value)))
    assert buffer.sampler.stats()["groups"] == 1


@pytest.mark.parametrize("kind", ["tensordict", "tensordict+writer", "recency"])
def test_a_row_may_be_a_sequence(kind):
    buffer, model = new_buffer(kind, sampler=new_sampler(reduction="mean")), Model()
    model.write(buffer.extend(rows([[0, 1], [0, 1], [0, 2]])), [0, 0, 1])
    batch = buffer.sample(4)
    model.draw(batch["index"][:, 0])
    batch["td_error"] = torch.arange(8.0).view(4, 2)
    buffer.update_tensordict_priority(batch)
    model.update(batch["index"][:, 0], batch["td_error"].mean(1))
    model.check(buffer.sampler)


@every_buffer
@pytest.mark.parametrize("capacity", [12, 11])
def test_two_dimensional_storage(kind, capacity, make_sampler):
    """Three environments, time last. The storage rounds 11 up to 12."""
    storage = LazyTensorStorage(capacity, ndim=2, device=make_sampler.device)
    buffer, model = new_buffer(kind, capacity, make_sampler, storage=storage), Model(12)
    for step in range(4):
        groups, errors = torch.arange(step, step + 9).view(3, 3) % 4, torch.rand(3, 3, 1) * 2
        time, env = buffer.extend(rows(groups, td_error=errors)).unbind(-1)
        model.write(time * 3 + env, groups.T)
        if kind != "plain":
            model.update(time * 3 + env, errors[..., 0].T)
        batch, info = buffer.sample(6, return_info=True)
        slots = info["index"][0] * 3 + info["index"][1]
        np.testing.assert_array_equal(groups_of(batch), model.group[numbers(slots)])
        np.testing.assert_allclose(numbers(info["priority_weight"]), model.draw(slots), 1e-5)
        batch["td_error"] = torch.rand(6, 1)
        if kind == "plain" or step % 2:
            buffer.update_priority(info["index"], batch["td_error"][:, 0])
        else:
            buffer.update_tensordict_priority(batch)
        model.update(slots, batch["td_error"])
        model.check(buffer.sampler)
    if make_sampler.device.type == "cpu":  # On a GPU, it is a later call that raises.
        with pytest.raises(IndexError):
            buffer.sampler.update_priority(torch.tensor([[0, 3]]), 1.0)


@every_buffer
@pytest.mark.parametrize("full", [False, True])
def test_storage_that_was_filled_first(kind, full, make_sampler):
    groups, device = [0, 1, 1, 2, 0, 3, 3, 3][: 8 if full else 5], make_sampler.device
    storage = LazyTensorStorage(8, device=device)
    if full:
        storage = TensorStorage(rows(groups).to(device), device=device)
    else:
        ReplayBuffer(storage=storage).extend(rows(groups))
    buffer, model = new_buffer(kind, make=make_sampler, storage=storage), Model()
    model.write(range(len(groups)), groups)
    model.draw(buffer.sample(9, return_info=True)[1]["index"])
    model.check(buffer.sampler)


@every_buffer
@pytest.mark.parametrize("capacity", [1, 3, 7, 8, 9])
def test_every_filled_slot_is_drawn_and_no_other(kind, capacity, make_sampler):
    buffer, written = new_buffer(kind, capacity, make_sampler), 0
    for count in filter(None, (1, capacity - 1, 2 * capacity + 1)):
        buffer.extend(rows(range(written, written + count)))
        written += count
        with buffer.sampler.frozen():
            drawn = groups_of(buffer.sample(300))
        assert set(drawn.tolist()) == set(range(max(0, written - capacity), written))


@pytest.mark.parametrize("number", [0.0, 1 - 2.0**-53])
def test_the_ends_of_the_random_range_draw_filled_slots(number, make_sampler, monkeypatch):
    buffer = new_buffer(capacity=9, make=make_sampler)
    buffer.extend(rows([0, 0, 1, 2, 2], td_error=torch.tensor([0.1, 0.2, 0.3, 0.7, 1e-9])))
    uniforms = torch.full((4,), number, dtype=torch.float64)
    monkeypatch.setattr(buffer.sampler, "uniforms", lambda *_: uniforms)
    index = buffer.sample(4)["index"].tolist()
    assert len(set(index)) == 1
    assert 0 <= index[0] < 5
