"""What TorchRL's buffers, schedulers and trainers do to a sampler."""

import copy
import inspect
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    RandomSampler,
    ReplayBufferEnsemble,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers.scheduler import LinearScheduler, SchedulerList, StepScheduler
from torchrl.envs import RenameTransform
from torchrl.trainers import ReplayBufferTrainer

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer, RecencyWriter
from tests.contract.parts import (
    ALPHA,
    BETA,
    BUFFERS,
    TAU,
    Model,
    exercise,
    groups_of,
    new_buffer,
    new_sampler,
    numbers,
    rows,
    seeded,
)

every_buffer = pytest.mark.parametrize("kind", BUFFERS)


def test_the_stock_arguments_come_first_with_the_same_defaults():
    def positional(kind):
        parameters = inspect.signature(kind.__init__).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(RecencyPrioritizedSampler) == positional(PrioritizedSampler)
    assert new_sampler(replacement=True).max_size == 8
    with pytest.raises(TypeError):
        new_sampler(replacement=False)


def test_the_buffer_takes_every_argument_of_its_twin():
    parameters = inspect.signature(TensorDictPrioritizedReplayBuffer.__init__).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    given = {"storage": LazyTensorStorage(8), "alpha": ALPHA, "beta": BETA, "tau": TAU}
    exercise(RecencyReplayBuffer(**defaults | given), Model())


def test_at_tau_0_the_weights_are_the_stock_samplers(make_sampler):
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    stock = new_buffer("tensordict", sampler=PrioritizedSampler(8, ALPHA, BETA))
    ours = new_buffer("tensordict", make=make_sampler, sampler=new_sampler(8, make_sampler, tau=0))
    errors = torch.rand(4, 3, generator=seeded()) * 3 + 0.3
    for buffer in (stock, ours):
        for step, error in enumerate(errors):
            buffer.extend(rows([step, 0, 0], td_error=error))
            buffer.add(rows(step))
            buffer.update_priority(torch.tensor([0, 0, 1]), error)
    weights, shares = torch.zeros(2, 8), torch.zeros(2, 8)
    for side, buffer in enumerate((stock, ours)):
        batch = buffer.sample(16_384).cpu()
        weights[side, batch["index"]] = batch["priority_weight"]
        shares[side] = batch["index"].bincount() / len(batch)
    torch.testing.assert_close(weights[1], weights[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(shares[1], shares[0], rtol=0, atol=0.02)


@every_buffer
def test_factories_and_delayed_construction(kind):
    parts = {"storage": partial(LazyTensorStorage, 8), "sampler": new_sampler}
    buffer = new_buffer(kind, delayed_init=True, **parts)
    exercise(buffer, Model())
    assert f"tau={TAU}" in repr(buffer)
    assert buffer.stats()["samples_returned"] == 30


@every_buffer
def test_rows_are_grouped_after_the_inverse_transform(kind):
    def make(groups):
        return rows(groups).rename_key_("observation", "seen")

    rename = RenameTransform(["observation"], ["seen"], ["observation"], ["seen"])
    buffer = new_buffer(kind, transform=rename)
    exercise(
        buffer, Model(), make=make, read=lambda batch: batch["seen"][:, 0] * 2 + batch["action"]
    )


@every_buffer
def test_prefetched_batches_count_when_they_are_drawn(kind, make_sampler):
    buffer = new_buffer(kind, make=make_sampler, prefetch=2, batch_size=4)
    buffer.extend(rows([1] * 8))
    for _ in range(3):
        buffer.sample()
    buffer.synchronize()
    assert buffer.sampler.counts().tolist() == [(3 + 2) * 4] * 8


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_ensemble_members_keep_their_own_counts(kind):
    members, models = [new_buffer(kind), new_buffer(kind)], [Model(), Model()]
    for member, model, groups in zip(members, models, ([0, 0, 1], [2, 3, 3, 3]), strict=True):
        model.write(member.extend(rows(groups)), groups)
    batch = ReplayBufferEnsemble(*members, sample_from_all=True).sample(10)
    for member, model, part in zip(members, models, batch.unbind(0), strict=True):
        index = part["index", "index"]
        np.testing.assert_array_equal(groups_of(part), model.group[index])
        model.draw(index)
        member.update_priority(index, torch.arange(5.0))
        model.update(index, torch.arange(5.0))
        model.check(member.sampler)


def test_schedules_run_past_their_end(make_sampler, tmp_path):
    buffer, model = new_buffer(make=make_sampler), Model()
    exercise(buffer, model)
    schedules = [LinearScheduler(buffer, "alpha", 0.0, 3), StepScheduler(buffer, "tau", gamma=0.5)]
    for alpha in (ALPHA * 2 / 3, ALPHA / 3, 0, 0):
        SchedulerList(schedules).step()
        model.alpha, model.tau = alpha, model.tau / 2
        exercise(buffer, model, steps=1)
    buffer.sampler.alpha = model.alpha = ALPHA
    model.check(buffer.sampler)
    LinearScheduler(buffer, "beta", 1.0, 2).step()
    assert type(buffer.sampler.beta) is float
    assert buffer.sampler.beta == 0.75
    torch.save(buffer.state_dict(), tmp_path / "state")
    torch.load(tmp_path / "state", weights_only=True)


@every_buffer
def test_an_emptied_buffer_starts_afresh(kind, make_sampler):
    buffer = new_buffer(kind, make=make_sampler)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="empty"):
            buffer.sample(1)
        assert not buffer.sampler.probabilities().any()
        exercise(buffer, Model())
        buffer.empty()


@every_buffer
@pytest.mark.parametrize("generator", [True, False])
def test_equal_seeds_give_equal_draws(kind, generator, make_sampler):
    def draws(seed, disturbance):
        np.random.seed(disturbance)
        torch.manual_seed(disturbance if generator else seed)
        buffer = new_buffer(kind, make=make_sampler, generator=seeded(seed) if generator else None)
        buffer.extend(rows(range(8)))
        return [groups_of(buffer.sample(8)).tolist() for _ in range(3)]

    assert draws(1, 5) == draws(1, 6) != draws(2, 5)


def test_draws_follow_the_seed_whatever_the_batch_sizes_and_inference_mode():
    buffer, twin = new_buffer(sampler=new_sampler(tau=0)), seeded()
    buffer.extend(rows([0, 0, 0, 0]))
    for size, inference in [(5, True), (5, False), (9, False), (9, True), (5, False)]:
        with torch.inference_mode(inference):
            index, _ = buffer.sampler.sample(buffer.storage, size)
        quarters = 4 * torch.rand(size, dtype=torch.float64, generator=twin)
        assert index.tolist() == quarters.long().tolist()


@every_buffer
def test_a_sampler_that_is_set_later_takes_the_rows_and_the_generator(kind):
    def draws(disturbance):
        torch.manual_seed(disturbance)
        buffer, model = new_buffer(kind), Model()
        model.write(buffer.extend(rows([0, 0, 1])), [0, 0, 1])
        buffer.set_sampler(new_sampler())
        model.draw(buffer.sample(4, return_info=True)[1]["index"])
        exercise(buffer, model)
        return model.count.tolist()

    assert draws(1) == draws(2)


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_set_storage(kind):
    buffer, storage = new_buffer(kind), LazyTensorStorage(8)
    exercise(buffer, Model())
    old = buffer.set_storage(storage)
    if kind == "tensordict":  # TorchRL leaves these to the caller.
        storage.attach(buffer)
        buffer.set_writer(RecencyWriter())
    kept = old[:].clone()
    exercise(buffer, Model())
    assert (old[:] == kept).all()


@every_buffer
@pytest.mark.parametrize("other", BUFFERS)
def test_two_buffers_on_one_storage(kind, other):
    reader, model = new_buffer(kind), Model()
    writer = new_buffer(other, storage=reader.storage)
    for step in range(4):
        groups = [step, step, 0]
        model.write(writer.extend(rows(groups)), groups)
        model.draw(reader.sample(5, return_info=True)[1]["index"])
        model.check(reader.sampler)
    assert not writer.sampler.counts().any()


@every_buffer
@pytest.mark.parametrize(
    "index", [1, -1, slice(1, 3), torch.tensor([2, 0]), [3, 1], torch.arange(8) > 5]
)
def test_assigned_rows_are_grouped_by_their_content(kind, index):
    buffer, model = new_buffer(kind), Model()
    exercise(buffer, model)
    slots = torch.arange(8)[index]
    buffer[index] = rows(slots * 0 + 3)
    if kind != "recency":  # TorchRL does not report the assignment.
        buffer.mark_update(slots)
    model.write(slots, slots * 0 + 3)
    exercise(buffer, model, steps=2)


def test_one_sampler_in_two_buffers_does_not_lose_priorities_in_silence():
    first = new_buffer("tensordict")
    first.extend(rows([0, 1]))
    with pytest.warns(UserWarning, match="a sampler of its own"):
        new_buffer("tensordict", sampler=first.sampler).extend(rows([2]))


def test_assigned_rows_in_two_dimensions():
    buffer = new_buffer(storage=LazyTensorStorage(8, ndim=2))
    buffer.extend(rows([[0] * 4, [0] * 4]))
    buffer.sample(3)
    buffer[1:] = rows([[5] * 4])
    assert buffer.sampler.counts().tolist() == [3, 0] * 4


@pytest.mark.parametrize("by_key", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"transform": lambda data: data}, {"prefetch": 1}, {"collate_fn": copy.copy}],
    ids=lambda options: "".join(options),
)
def test_a_late_priority_is_dropped(options, by_key, make_sampler):
    buffer = new_buffer(capacity=2, make=make_sampler, batch_size=64, **options)
    buffer.sampler.tau = 0
    buffer.extend(rows([0, 1]))
    batch = buffer.sample().set("td_error", torch.full((64, 1), 0.25))
    buffer.synchronize()
    buffer.add(rows(2))
    if by_key:
        buffer.update_tensordict_priority(batch)
    else:
        buffer.update_priority(batch["index"], batch["td_error"])
    first, second = buffer.sampler.probabilities().tolist()
    assert second / first == pytest.approx(0.25**ALPHA)


def test_a_batch_can_be_written_back():
    source, buffer, model = new_buffer(), new_buffer(), Model()
    exercise(source, Model())
    for size in (4, 2):
        batch = source.sample(size)
        model.write(buffer.extend(batch), groups_of(batch))
    stored = buffer[:].set("td_error", torch.arange(6.0))
    buffer.update_tensordict_priority(stored)
    model.update(range(6), torch.arange(6.0))
    exercise(buffer, model)


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_the_trainers_hooks(kind):
    buffer, model = new_buffer(kind), Model()
    hooks = ReplayBufferTrainer(buffer, batch_size=5, flatten_tensordicts=True)
    hooks.extend(rows([[0, 1, 1], [2, 2, 2]]))
    model.write(range(6), [0, 1, 1, 2, 2, 2])
    batch = hooks.sample(None).set("td_error", torch.rand(5, 1))
    hooks.update_priority(batch)
    model.draw(batch["index"])
    model.update(batch["index"], batch["td_error"])
    restored = ReplayBufferTrainer(new_buffer(kind), batch_size=5)
    restored.load_state_dict(hooks.state_dict())
    model.check(restored.replay_buffer.sampler)


@pytest.mark.parametrize("sync", [True, False])
def test_prioritized_replay_buffer(sync):
    storage, sampler = LazyTensorStorage(8), new_sampler()
    buffer = PrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, sampler=sampler, sync=sync)
    exercise(buffer, Model(), sampler=sampler)


def test_the_buffer_refuses_what_it_would_ignore():
    with pytest.raises(TypeError, match="alpha"):
        RecencyReplayBuffer(storage=LazyTensorStorage(8), alpha=0.5, sampler=new_sampler())
    with pytest.raises(TypeError, match="beta"):
        RecencyReplayBuffer(storage=LazyTensorStorage(8), alpha=0.5)
    with pytest.raises(TypeError, match="TensorDictReplayBuffer"):
        new_buffer().set_sampler(RandomSampler())


def test_iteration_and_the_batchs_form_are_as_in_the_stock_buffer(device):
    ours = new_buffer(storage=LazyTensorStorage(8, device=device), batch_size=4)
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(8, device=device),
        sampler=new_sampler(),
        batch_size=4,
        generator=seeded(),
    )
    for buffer in (ours, stock):
        buffer.extend(rows(range(6)))
    got, expected = next(iter(ours)).exclude("write_stamp"), next(iter(stock))
    assert repr(got) == repr(expected)
    assert (got == expected).all()
    got["observation"].fill_(-1)
    assert numbers(ours["observation"]).min() == 0


def test_no_cpp_extension_and_no_lightning_are_needed():
    program = """
import sys
sys.modules["torchrl._torchrl"] = None
import logging, warnings, torch, torchrl.data as data
from tensordict import TensorDict
print("imported", file=sys.stderr, flush=True)
logging.getLogger("torchrl").handlers = [logging.StreamHandler()]
logging.getLogger("torchrl").setLevel("WARNING")
from rb_torchrl import RecencyReplayBuffer
buffer = RecencyReplayBuffer(storage=data.LazyTensorStorage(4), alpha=1, beta=1)
for _ in range(2):
    buffer.empty()
    buffer.extend(TensorDict(observation=torch.ones(3), action=torch.ones(3), batch_size=3))
    buffer.update_priority(buffer.sample(2)["index"], 2.0)
    buffer.load_state_dict(buffer.state_dict())
assert not {"lightning", "pytorch_lightning"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("imported\n")


@pytest.mark.parametrize(
    ("kind", "compilable"), [("tensordict+writer", True), ("recency", False), ("recency", True)]
)
def test_calls_from_compiled_code(kind, compilable):
    @torch.compile(backend="eager")
    def step(data):
        written = buffer.extend(data)
        batch, info = buffer.sample(4, return_info=True)
        buffer.update_priority(info["index"], batch["action"] + 0.5)
        return written, info["index"], batch["action"] + 0.5

    torch.compiler.reset()
    storage = LazyTensorStorage(8, compilable=compilable)
    buffer, model = new_buffer(kind, storage=storage, compilable=compilable), Model()
    for groups in ([0, 1, 1], [2, 3, 0], [1, 1, 2]):
        written, drawn, priorities = step(rows(groups))
        model.write(written, groups)
        model.draw(drawn)
        model.update(drawn, priorities)
        model.check(buffer.sampler)


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_an_ensemble_with_a_stock_prioritized_buffer(kind):
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    ours, stock = new_buffer(kind), new_buffer("tensordict", sampler=PrioritizedSampler(8, 1, 1))
    ours.extend(rows([0, 1])), stock.extend(rows([2, 3]))
    batch = ReplayBufferEnsemble(ours, stock, sample_from_all=True).sample(40)
    assert [set(groups_of(part).tolist()) for part in batch.unbind(0)] == [{0, 1}, {2, 3}]
    assert batch["priority_weight"].shape == (2, 20)
