"""On a GPU nothing waits, a graph follows the buffer, and state moves between devices."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyPrioritizedSampler, RecencyPrioritizedSliceSampler, RecencyWriter
from tests.contract.parts import ALPHA, BETA, EPS, Model, exercise, new_buffer, numbers, rows

pytestmark = pytest.mark.cuda
simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the pretend GPU")
both_buffers = pytest.mark.parametrize("kind", ["tensordict", "recency"])
any_tau = pytest.mark.parametrize("tau", ["auto", 0.1])


def on_gpu(kind="recency", capacity=64, make=RecencyPrioritizedSampler, buffer=None, **options):
    storage, sampler = (
        LazyTensorStorage(capacity, device="cuda"),
        make(capacity, ALPHA, BETA, **options),
    )
    return new_buffer(kind, storage=storage, sampler=sampler, generator=None, **buffer or {})


def steps(count):
    data = rows(torch.arange(count) % 4, episode=torch.arange(count) // 8)
    return data.set(("next", "observation"), data["observation"].clone())


@contextmanager
def without_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@simulated
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to("cuda:1"),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.numpy(),
        lambda x: x.to("mps").double(),
    ],
)
def test_the_pretend_gpu_refuses_what_a_gpu_would(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|MPS"):
        mistake(torch.ones(2, device="cuda"))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[np.array([0, 1])],
        lambda x: x.nonzero(),
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_hidden_wait_is_caught(wait):
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="synchronizing"), without_waits():
        wait(values)


@both_buffers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tau": 0.1, "min_weight": 0.1, "importance": "full"},
        {"tau": 0.1, "similarity": "cosine"},
        {"make": RecencyPrioritizedSliceSampler, "slice_len": 4},
    ],
)
def test_draws_updates_and_schedules_do_not_wait(kind, options):
    buffer = on_gpu(kind, **options)
    buffer.extend(steps(40))
    with without_waits():
        batch = buffer.sample(16)
        buffer.update_tensordict_priority(batch.set("td_error", batch["next", "reward"]))
        buffer.sampler.beta = 0.9
    assert batch["priority_weight"].is_cuda
    assert buffer.sampler.probabilities().is_cuda


@pytest.mark.parametrize("evict", ["fifo", "redundant"])
@pytest.mark.parametrize(("tau", "source"), [("auto", "cuda"), ("auto", "cpu"), (0.1, "cpu")])
def test_writes_do_not_wait(tau, source, evict):
    source = source if evict == "fifo" else "cpu"  # Groups are worked out on the host.
    buffer = on_gpu(capacity=8, tau=tau, buffer={"writer": RecencyWriter(evict=evict)})
    data = steps(12).to(source)
    buffer.extend(data[:6].clone())
    one, several = data[6].clone(), data[7:].clone()
    with without_waits():
        buffer.add(one)
        buffer.extend(several)
    kept = buffer[:].cpu()
    assert kept["index"].tolist() == list(range(8))
    assert kept["action"].tolist() == (kept["next", "reward"][:, 0] % 2).tolist()
    assert evict != "fifo" or kept["episode"].tolist() == [1] * 4 + [0] * 4


@simulated
@both_buffers
def test_the_detector_waits_once_for_a_block_of_rows(kind, gpu):
    buffer = on_gpu(kind, 4096)
    for number, part in enumerate(steps(64 * 16).to("cuda").split(16)):
        if number == 36:  # Until then, the detector is chosen anew as the rows double.
            gpu.reset()
        buffer.extend(part)
    ours = [stack for stack in gpu.waits if not any("storages" in file for file in stack)]
    assert 0 < len(ours) <= 0.2 * 28


def test_an_index_of_the_callers_is_not_taken_for_the_writers():
    buffer, index = on_gpu("tensordict", 8), torch.tensor([5, 0], device="cuda")
    for source in ("cuda", "cuda", "cpu"):
        buffer.extend(rows([0, 1]).to(source))
    buffer.mark_update(index)
    assert numbers(buffer.sampler.column("serial", 0)).tolist() == [8, 2, 3, 4, 5, 7]


@simulated
def test_a_batch_is_few_launches_and_reads_few_of_a_million_rows(gpu):
    buffer = on_gpu("tensordict", 10**6, similarity="none")
    buffer.extend(rows(range(1000)))
    priority = torch.rand(256, device="cuda")
    gpu.reset()
    buffer.sampler.update_priority(buffer.sampler.sample(buffer.storage, 256)[0], priority)
    assert gpu.launches <= 40
    assert gpu.bytes <= 16e6


@simulated
@pytest.mark.parametrize("options", [{}, {"tau": 0.1}, {"tau": 0.1, "similarity": "cosine"}])
def test_many_runs_take_no_more_launches_than_few(options, gpu):
    def launches(runs):
        buffer = on_gpu(capacity=16 * runs, **options)
        buffer.sampler.partition(range(runs))
        for _ in range(3):
            gpu.reset()
            buffer.extend(steps(runs))
            buffer.update_priority(buffer.sample(2 * runs)["index"], torch.ones(2 * runs))
        return gpu.launches

    assert launches(16) == launches(3)


def captured(step):
    """As torch's manual asks: a first call on a side stream, and then the capture."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, step()


@any_tau
def test_a_graph_follows_later_writes_and_settings(tau):
    buffer, priority = on_gpu(capacity=8, tau=tau), torch.ones(64, device="cuda")
    model = Model(tau=0.1 * (tau != "auto"))

    def step():
        batch = buffer.sample(64)
        buffer.update_priority(batch["index"], priority + batch["index"])
        return batch

    def write(groups):
        model.write(buffer.extend(rows(groups)), groups)

    write([0])
    graph, batch = captured(step)
    model.draw([0] * 64)
    write([1, 2, 3, 4])
    for beta, alpha in ((BETA, ALPHA), (1.0, ALPHA), (0.2, 0.3)):
        buffer.sampler.beta, buffer.sampler.alpha, model.alpha = beta, alpha, alpha
        graph.replay()
        slots = numbers(batch["index"])
        weights = (model.priority[slots] + EPS) ** (-alpha * beta)
        np.testing.assert_allclose(numbers(batch["priority_weight"]), weights / weights.max(), 1e-5)
        np.testing.assert_array_equal(numbers(batch["next", "reward"]), model.group[slots])
        assert len(set(slots)) > 1
        model.draw(slots)
        model.update(slots, 1.0 + slots)
        np.testing.assert_allclose(buffer.sampler.decay().cpu(), model.decay)
        chances = np.exp(-model.decay) * (model.priority + EPS) ** alpha * (model.group >= 0)
        np.testing.assert_allclose(buffer.sampler.probabilities().cpu(), chances / chances.sum())

    buffer.sampler.min_weight = 100.0
    graph.replay()
    assert set(numbers(batch["index"])) == set(range(5))
    assert (batch["priority_weight"] == 1).all()

    priority.fill_(torch.nan)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="dropped whole"):
        write([5])
    with pytest.raises(ValueError, match="CUDA graph"):
        buffer.sampler.tau = 0.1 if tau == "auto" else "auto"


def test_a_graph_of_slices_follows_new_episodes():
    buffer = on_gpu(capacity=20, make=RecencyPrioritizedSliceSampler, slice_len=8)
    buffer.extend(steps(8))
    graph, batch = captured(lambda: buffer.sample(8 * 32))
    buffer.extend(steps(24)[8:])  # The third episode wraps round, over half of the first.
    graph.replay()
    slices = {tuple(part) for part in batch["index"].view(32, 8).tolist()}
    assert slices == {tuple(range(8, 16)), (16, 17, 18, 19, 0, 1, 2, 3)}


@simulated  # A capture that fails can leave a real GPU unusable for the later tests.
def test_a_graph_refuses_random_numbers_from_the_host():
    buffer = on_gpu()
    buffer.set_rng(torch.Generator())
    buffer.extend(steps(8))
    with pytest.raises(RuntimeError, match="generator"):
        captured(lambda: buffer.sample(4))


@pytest.mark.parametrize("weights_on", ["cuda", "cpu"])
def test_a_draw_on_another_stream_sees_the_whole_write(weights_on):
    buffer = on_gpu(device=weights_on, similarity="none")  # A detector would wait for the write.
    buffer.extend(rows([0]))
    buffer.extend(rows([7] * 64))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (buffer.sample(8)["next", "reward"] == 7).all()


@simulated
def test_a_shared_sampler_finishes_its_work_before_it_lets_another_process_in(gpu):
    buffer = on_gpu(buffer={"shared": True})
    buffer.extend(rows([0]))
    buffer.sampler.share_memory_()
    for call in (
        lambda: buffer.extend(rows([1])),
        lambda: buffer.sampler.sample(buffer.storage, 2),
    ):
        call()
        assert gpu.finished[gpu.default_stream] == gpu.default_stream.launches


@pytest.mark.parametrize("copy", [deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_does_not_wait_either(copy):
    buffer = on_gpu()
    buffer.extend(steps(8))
    twin = copy(buffer)
    twin.sample(1)
    with without_waits():
        twin.update_priority(twin.sample(64)["index"], 5.0)
    assert buffer.sampler.default_priority == 1 < twin.sampler.default_priority


@pytest.mark.parametrize("kind", ["tensordict", "tensordict+writer", "recency"])
def test_weights_follow_a_storage_that_takes_its_device_from_the_rows(kind):
    options = {"writer": RecencyWriter(evict="redundant")} if kind == "recency" else {}
    buffer = new_buffer(kind, storage=LazyTensorStorage(8, device="auto"), **options)
    assert not buffer.sampler.can_sample(buffer.storage, 1)
    buffer.extend(rows([0, 1]).to("cuda"))
    assert buffer.sampler.device.type == "cuda"


@both_buffers
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
@pytest.mark.parametrize("by_file", [False, True])
def test_a_save_loads_on_another_device(kind, source, target, by_file, tmp_path):
    old, new = (new_buffer(kind, storage=LazyTensorStorage(8, device=d)) for d in (source, target))
    exercise(old, model := Model(), steps=1)
    if by_file:
        old.dumps(tmp_path)
        new.loads(tmp_path)
    else:
        new.load_state_dict(old.state_dict())
    with new.sampler.frozen():
        assert new.sample(2)["action"].device.type == new.sampler.device.type == target
    exercise(new, model, steps=1)


@simulated
def test_a_second_gpu_is_used_and_saved_from_without_a_copy_there(gpu, tmp_path):
    buffer = new_buffer(storage=LazyTensorStorage(8, device="cuda:1"))
    exercise(buffer, Model(), steps=2)
    assert buffer.sampler.device == torch.device("cuda:1")
    assert buffer.state_dict()["rows"]["items"]["action"].is_cpu
    buffer.dumps(tmp_path)


@simulated
@both_buffers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_priorities_from_a_device_that_has_no_float64(kind, dtype):
    buffer, model = new_buffer(kind), Model()
    model.write(buffer.extend(rows([0, 1])), [0, 1])
    buffer.update_priority(torch.arange(2), torch.tensor([[2], [3]], dtype=dtype, device="mps"))
    model.update([0, 1], [2, 3])
    model.check(buffer.sampler)


def test_decay_outlasts_a_switch_of_tau():
    buffer = on_gpu(tau=0.5)
    buffer.extend(steps(8))
    buffer.sample(8)
    before, buffer.sampler.tau = buffer.sampler.decay(), "auto"
    assert before.sum() > 0
    assert torch.equal(buffer.sampler.decay(), before)


def test_a_change_is_found_in_rows_on_a_gpu():
    buffer, changed = on_gpu(capacity=800), steps(400)
    changed["next", "reward"] += (changed["next", "reward"] == 3) * 5
    for part in torch.cat([steps(400), changed]).split(25):
        buffer.extend(part.to("cuda"))
    faded = numbers(buffer.sampler.decay()) > 1
    assert np.flatnonzero(faded).tolist() == list(range(3, 400, 4))


def test_threads_share_one_buffer():
    buffer = on_gpu(tau=0.1)
    buffer.extend(rows(range(4)))

    def work(_):
        buffer.extend(rows([0, 1]))
        return numbers(buffer.sample(8)["next", "reward"]).astype(int)

    with ThreadPoolExecutor(2) as pool:
        drawn = np.concatenate(list(pool.map(work, range(6))))
    assert buffer.sampler.counts()[:4].tolist() == np.bincount(drawn, minlength=4).tolist()
