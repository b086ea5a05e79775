"""Threads and processes share one state, or are refused."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from torchrl.collectors import MultiAsyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, PrioritizedReplayBuffer
from torchrl.envs import GymEnv

from rb_torchrl import RecencyPrioritizedSampler, RecencyWriter
from tests.contract.parts import groups_of, new_buffer, new_sampler, observed, rows

GROUPS, STEPS = 4, 60
CAPACITY = GROUPS + 2 * STEPS * 3
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def started(kind, capacity=CAPACITY, **options):
    """A buffer with one row of each group."""
    options.setdefault("sampler", RecencyPrioritizedSampler(capacity, 0.6, 0.4, tau=0))
    buffer = new_buffer(kind, capacity, **options)
    buffer.extend(rows(range(GROUPS)))
    return buffer


def work(buffer, tally):
    """Write, draw and update. Adds each group's draws to `tally`."""
    for step in range(STEPS):
        buffer.add(rows(step % GROUPS))
        buffer.extend(rows([(step + 1) % GROUPS, 0]))
        batch, info = buffer.sample(4, return_info=True)
        buffer.update_priority(info["index"], groups_of(batch) + 1.0)
        tally += groups_of(batch).bincount(minlength=GROUPS)


def check_groups(buffer, sampler, groups):
    """A draw reaches exactly the rows that are like it now."""
    before = sampler.counts()
    drawn = groups[buffer.sample(64, return_info=True)[1]["index"].cpu()]
    assert torch.equal(
        (sampler.counts() - before).cpu(), (groups[:, None] == drawn).sum(1).double()
    )
    assert sampler.probabilities().min() > 0


def check_nothing_was_lost(buffer, tallies):
    stored = groups_of(buffer[:])
    assert stored.bincount().tolist() == [1 + 3 * STEPS] + [1 + STEPS] * 3
    assert buffer.sampler.counts()[:GROUPS].tolist() == tallies.sum(0).tolist()
    check_groups(buffer, buffer.sampler, stored)


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
@pytest.mark.slow_to_pretend
def test_threads(kind, make_sampler):
    buffer = started(kind, make=make_sampler, sampler=new_sampler(CAPACITY, make_sampler, tau=0.01))
    tallies, interval = torch.zeros(2, GROUPS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(work, buffer, tally) for tally in tallies]
            for _ in range(20):  # As a logger would, outside the buffer's lock.
                assert buffer.sampler.probabilities().sum().item() == pytest.approx(1)
                assert buffer.sampler.stats()["groups"] == GROUPS
            for job in jobs:
                job.result()
    finally:
        sys.setswitchinterval(interval)
    check_nothing_was_lost(buffer, tallies)


def test_a_look_in_the_middle_of_a_write_changes_nothing():
    buffer = started("tensordict")
    before = buffer.sampler.stats()
    buffer.storage._len += 1  # TorchRL's first step.
    assert buffer.sampler.probabilities().count_nonzero() == GROUPS
    assert not buffer.sampler.counts().any()
    assert buffer.sampler.stats() == before


def work_on_each(buffers, tallies, barrier):
    for buffer, tally in zip(buffers, tallies, strict=True):
        barrier.wait(60)
        work(buffer, tally)


def child(buffers, tallies, barrier, written_only):
    work_on_each(buffers, tallies, barrier)
    for buffer in written_only:
        for _ in range(3):
            buffer.extend(rows([0, 1, 2, 3, 3]))


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=needs_fork)])
def test_two_processes_write_and_draw_at_once(method, monkeypatch):
    # So that some arrays are shared through files, as large ones are.
    monkeypatch.setattr("rb_torchrl.replay.concurrency.shared_arrays.MOST_SHARED_BYTES", 8000)
    buffers = [
        started("tensordict", shared=True),
        started("tensordict", shared=True, storage=LazyMemmapStorage(CAPACITY)),
        started("recency", shared=True),
    ]
    redundant = started("recency", 8, shared=True, writer=RecencyWriter(evict="redundant"))
    lazy = new_buffer(storage=LazyTensorStorage(8, shared_init=True), shared=True)
    unsynced = PrioritizedReplayBuffer(
        alpha=1,
        beta=1,
        storage=LazyTensorStorage(8, shared_init=True),
        sampler=new_sampler(),
        sync=False,
    ).share()
    if method == "fork":
        for buffer in (*buffers, redundant, lazy):
            buffer.sampler.share_memory_()
    context = multiprocessing.get_context(method)
    tallies, barrier = torch.zeros(2, len(buffers), GROUPS).share_memory_(), context.Barrier(2)
    arguments = (buffers, tallies[1], barrier, [redundant, lazy, unsynced])
    process = context.Process(target=child, args=arguments, daemon=True)
    process.start()
    work_on_each(buffers, tallies[0], barrier)
    process.join(120)

    assert process.exitcode == 0
    for buffer, tally in zip(buffers, tallies.unbind(1), strict=True):
        check_nothing_was_lost(buffer, tally)
    wrapped = torch.tensor([3, 3, 0, 1, 2, 3, 3, 2])
    for buffer in (lazy, unsynced):
        check_groups(buffer, buffer.prioritized_sampler, wrapped)
    redundant.extend(rows([0, 1]))
    assert set(groups_of(redundant[:]).tolist()) == {0, 1, 2, 3}
    check_groups(redundant, redundant.sampler, groups_of(redundant[:]))


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


@needs_fork
@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_a_forked_copy_is_refused_with_the_way_out(kind):
    def use():
        for call in (partial(buffer.add, rows(0)), partial(buffer.sample, 1)):
            with pytest.raises(RuntimeError, match=r"spawn.*share_memory_"):
                call()

    buffer = started(kind, storage=LazyMemmapStorage(CAPACITY))
    in_a_fork(use)


@pytest.mark.parametrize("storage", [ListStorage, partial(LazyTensorStorage, compilable=True)])
def test_a_storage_that_processes_cannot_share_is_refused(storage):
    with pytest.raises(RuntimeError, match="LazyMemmapStorage"):
        started("recency", 8, storage=storage(8)).sampler.share_memory_()


def test_loader_workers_are_refused():
    dataset = started("recency", batch_size=2).as_dataset(num_batches=1)
    context = "fork" if hasattr(os, "fork") else "spawn"
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context=context
    )
    with pytest.raises(RuntimeError, match=r"(?i)worker"):
        next(iter(loader))
    assert len(next(iter(dataset))) == 2


@needs_fork
def test_a_shared_buffer_loads_in_place_and_copies_apart():
    buffer = new_buffer(sampler=new_sampler().share_memory_())
    buffer.extend(rows([0, 1, 1]))
    state, copy = buffer.state_dict(), deepcopy(buffer)
    buffer.extend(rows([2] * 8))
    buffer.sample(4)
    assert copy.sampler.counts().tolist() == [0] * 8
    in_a_fork(partial(buffer.load_state_dict, state))
    assert observed(buffer) == observed(copy)


def test_torchrls_collector_writes_from_its_own_process():
    pytest.importorskip("gymnasium")
    sampler = RecencyPrioritizedSampler(64, 0.6, 0.4, tau=0, in_keys=["action"])
    buffer = new_buffer("tensordict", 64, sampler=sampler, shared=True)
    env = partial(GymEnv, "CartPole-v1", categorical_action_encoding=True)
    collector = MultiAsyncCollector(
        [env], frames_per_batch=20, total_frames=200, replay_buffer=buffer
    )
    try:
        for _ in collector:
            buffer.update_tensordict_priority(buffer.sample(8).set("td_error", torch.rand(8)))
    finally:
        collector.shutdown()
    assert buffer.write_count >= 200
    check_groups(buffer, sampler, buffer["action"])


def test_ray_replay_buffer(tmp_path):
    pytest.importorskip("ray")
    tests = Path(__file__).parents[1]
    script = tests / "studies" / "loopback_ray.py"
    # Ray reads these when it is imported, so the client too needs a process of its own.
    environment = os.environ | runpy.run_path(str(script))["ENVIRONMENT"]
    environment["PYTHONPATH"] = os.pathsep.join([str(tests.parent), *sys.path])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=environment, text=True, **pipes) as ray:
        address = ray.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        client = [sys.executable, "-m", "tests.contract.ray_client", address, tmp_path]
        subprocess.run(client, env=environment, check=True, timeout=300)


@needs_fork
@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_processes_take_turns_with_one_detector(kind):
    def write(reward):
        data = rows(torch.arange(512) % GROUPS)
        buffer.extend(data.set(("next", "reward"), torch.full((512, 1), reward)))

    buffer = new_buffer(kind, 4096, sampler=RecencyPrioritizedSampler(4096, 1, 1), shared=True)
    write(0.0)
    buffer.sampler.share_memory_()
    in_a_fork(partial(write, 1.0))
    assert [change.began for change in buffer.sampler.changes()] == [pytest.approx(512, abs=8)]
    assert buffer.sampler.probabilities()[:512].sum() < 0.1
    write(0.0)
    assert buffer.sampler.probabilities()[512:1024].sum() < 0.1
    assert deepcopy(buffer.sampler).changes() == buffer.sampler.changes()
    assert buffer.sampler.decay()[:512].max() < 1


def test_a_shared_sampler_can_switch_tau_if_it_was_built_with_a_number():
    buffer = started("recency")
    buffer.sampler.share_memory_()
    buffer.sampler.tau = "auto"
    buffer.extend(rows([0, 1]))
    buffer.sampler.tau = 0.1
    assert buffer.sampler.stats()["groups"] == GROUPS
    with pytest.raises(ValueError, match="tau=0"):
        RecencyPrioritizedSampler(8, 1, 1).share_memory_().tau = 0.1
