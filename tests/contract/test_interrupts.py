"""After Ctrl-C at any moment, or a killed process, a buffer still draws, saves and loads."""

import multiprocessing
import os
import signal
import time
import warnings
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyPrioritizedSampler, RecencyWriter
from rb_torchrl.rivals import CuriousSampler
from tests.contract.parts import new_buffer

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and interval timers"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
CAPACITY = 3000
SAMPLERS = {
    "auto": lambda: RecencyPrioritizedSampler(CAPACITY, 0.6, 0.4),
    "cells": lambda: RecencyPrioritizedSampler(CAPACITY, 0.6, 0.4, tau=1e-3),
    "maximum": lambda: RecencyPrioritizedSampler(
        CAPACITY, 0.6, 0.4, max_priority_within_buffer=True
    ),
    "curious": lambda: CuriousSampler(CAPACITY),
}


def numbered(first, size):
    """Rows whose every entry says which they are. The states drift, so cells are cut anew."""
    name = torch.arange(first, first + size) + 1
    state = name[:, None] + torch.rand(size, 3) / 2
    outcome = {"observation": state, "reward": torch.zeros(size, 1), "name": name}
    return TensorDict(
        {"name": name, "observation": state, "action": name % 2, "next": outcome}, size
    )


def assert_whole(rows):
    assert (rows["name"] > 0).all()
    assert torch.equal(rows["name"], rows["next", "name"])
    assert torch.equal(rows["name"], rows["observation"][:, 0].long())


def interrupt(call, seconds):
    """Whether Ctrl-C's handler cut the call short. It raises any error but KeyboardInterrupt."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert signal.signal(signal.SIGALRM, previous) is signal.default_int_handler
    return False


def assert_draws_as_it_says(buffer):
    with buffer.sampler.frozen():
        index = buffer.sampler.sample(buffer.storage, 20_000)[0]
    chances = buffer.sampler.probabilities()
    assert chances.sum().item() == pytest.approx(1)
    assert chances[index].min() > 0
    drawn = index.bincount(minlength=CAPACITY) / len(index)
    assert (drawn - chances).cumsum(0).abs().max() < 0.02


@pytest.mark.parametrize("kind", ["tensordict", "recency"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_interrupt_in_any_call(kind, sampler, tmp_path):
    def build():
        return new_buffer(kind, CAPACITY, sampler=SAMPLERS[sampler]())

    buffer, rng, firsts = build(), np.random.default_rng(0), count(0, 400)
    own = buffer.sampler
    buffer.extend(numbered(next(firsts), 400))
    buffer.update_priority(torch.arange(400), torch.rand(400) * 9)
    own.dumps(tmp_path / "sampler")
    batch = buffer.sample(300).set("td_error", torch.rand(300) * 9)
    calls = {
        "extend": lambda: buffer.extend(numbered(next(firsts), 400)),
        "add": lambda: buffer.add(numbered(next(firsts), 1)[0]),
        "sample": lambda: buffer.sample(2000),
        "update": lambda: buffer.update_tensordict_priority(batch),
        "mark_update": lambda: buffer.mark_update(torch.arange(50)),
        "look": lambda: (own.probabilities(), own.counts(), own.decay(), own.stats()),
        "assign": lambda: setattr(own, own.SETTINGS[0], rng.uniform(0.3, 0.9)),
        "sampler's save": lambda: (
            own.dumps(tmp_path / "sampler"),
            own.loads(tmp_path / "sampler"),
        ),
    }
    if sampler == "auto":
        calls["mark_change"] = own.mark_change
        calls["tau"] = lambda: setattr(own, "tau", 1e-3 if own.tau == "auto" else "auto")
    if kind == "recency":
        calls["save"] = lambda: (buffer.dumps(tmp_path), buffer.loads(tmp_path))
    hits = dict.fromkeys(calls, 0)
    for name, call in calls.items():
        call(), call()  # Kernels are compiled here.
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        for _ in range(30 if name == "extend" else 8):
            hits[name] += interrupt(call, max(rng.uniform(0, seconds), 1e-6))
            assert_draws_as_it_says(buffer)
            if kind == "recency":  # TorchRL's own writers overwrite a row one key at a time.
                assert_whole(buffer[:])
    assert sum(hits.values()) > 20
    assert own.probabilities().count_nonzero() > CAPACITY / 2
    buffer.dumps(tmp_path / "last")
    (restored := build()).loads(tmp_path / "last")
    assert torch.equal(restored.sampler.probabilities(), own.probabilities())


@pytest.mark.parametrize("draw_between", [False, True])
@pytest.mark.parametrize("step", ["_get_new_len", "_bump_mutation_revision"])
def test_rows_that_torchrls_writer_left_unfinished_are_never_drawn(step, draw_between, monkeypatch):
    """Before the first of these steps only the cursor has moved; before the second, the length."""
    buffer = new_buffer("tensordict", CAPACITY, sampler=SAMPLERS["auto"]())
    buffer.extend(numbered(0, 10))
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(LazyTensorStorage, step, lambda *_: signal.default_int_handler(2, None))
        buffer.extend(numbered(10, 10))
    if draw_between:
        assert buffer.sample(200)["index"].max() < 10
    buffer.extend(numbered(20, 10))
    assert set(buffer.sample(999)["name"].tolist()) == {*range(1, 11), *range(21, 31)}


def test_rows_put_straight_in_the_storage_are_not_taken_for_unfinished_ones():
    buffer = new_buffer("plain", CAPACITY, sampler=SAMPLERS["auto"]())
    buffer.extend(numbered(0, 10))
    buffer.storage.set(torch.arange(10, 20), numbered(10, 10))
    buffer.mark_update(19)
    assert buffer.sampler.probabilities().count_nonzero() == 20


def write_for_ever(buffer, started):
    for first in count(1000, 200):
        buffer.extend(numbered(first % 10**6, 200))
        started.value = 1


@pytest.mark.parametrize(
    ("kind", "sampler", "evict"),
    [
        ("tensordict", "auto", None),
        ("recency", "auto", "fifo"),
        ("recency", "cells", "fifo"),
        ("recency", "auto", "redundant"),
    ],
)
def test_a_writer_that_is_killed(kind, sampler, evict, monkeypatch):
    monkeypatch.setattr("rb_torchrl.replay.concurrency.locks.PATIENCE_SECONDS", 0.01)
    options = {"writer": RecencyWriter(evict=evict)} if evict else {}
    buffer = new_buffer(kind, CAPACITY, sampler=SAMPLERS[sampler](), shared=True, **options)
    buffer.extend(numbered(0, 1000))
    buffer.sampler.share_memory_()
    context, rng = multiprocessing.get_context("fork"), np.random.default_rng(1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(8):
            started = context.RawValue("i", 0)
            writer = context.Process(target=write_for_ever, args=(buffer, started), daemon=True)
            writer.start()
            while not started.value and writer.is_alive():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.01))
            assert writer.is_alive()
            writer.kill()
            writer.join()
            assert_whole(buffer.sample(5000))
            assert_draws_as_it_says(buffer)
            buffer.extend(numbered(0, 10))
    assert any("process died" in str(warning.message) for warning in caught)
