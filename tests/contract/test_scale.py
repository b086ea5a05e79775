"""Large batches cost no more Python than small ones, and never wait for a GPU."""

import cProfile
import pstats

import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyPrioritizedSampler
from tests.contract.parts import ALPHA, BUFFERS, EPS, new_buffer, numbers, rows, seeded


@pytest.mark.parametrize("kind", BUFFERS)
def test_no_python_loop_over_rows(kind, make_sampler):
    buffer = new_buffer(kind, 2**14, make_sampler, sampler=make_sampler(2**14, 0.6, 0.4))

    def step(size):
        buffer.extend(rows(torch.arange(size) // 2))
        buffer.update_priority(buffer.sample(size, return_info=True)[1]["index"], torch.rand(size))

    for _ in range(3):  # Kernels are compiled here.
        step(2**14)
    with cProfile.Profile() as profile:
        step(2**14)
    assert pstats.Stats(profile).total_calls < 2**13


def test_a_million_priority_rewrites_leave_no_trace(make_sampler):
    buffer, random = new_buffer(capacity=100, make=make_sampler), seeded()
    buffer.extend(rows(torch.arange(100) % 7))
    for _ in range(100):
        priorities = 10 ** (torch.rand(10_000, generator=random, dtype=torch.float64) * 60 - 30)
        buffer.update_priority(torch.randint(100, (10_000,), generator=random), priorities)
    buffer.update_priority(range(100), last := np.arange(100) % 2 * 1e-3)
    expected = (last + EPS) ** ALPHA / ((last + EPS) ** ALPHA).sum()
    np.testing.assert_allclose(numbers(buffer.sampler.probabilities()), expected, 1e-12)
    odd = numbers(buffer.sample(20_000)["index"]) % 2
    assert odd.mean() == pytest.approx(expected[1::2].sum(), abs=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["tensordict", "recency"])
def test_sample_and_update_do_not_wait_for_the_gpu(kind):
    storage, sampler = LazyTensorStorage(64, device="cuda"), RecencyPrioritizedSampler(64, 0.6, 0.4)
    buffer = new_buffer(kind, storage=storage, sampler=sampler, generator=None)
    buffer.extend(rows(range(64)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = buffer.sample(16)
        buffer.update_tensordict_priority(batch.set("td_error", batch["next", "reward"]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch["priority_weight"].is_cuda
    assert sampler.probabilities().is_cuda
