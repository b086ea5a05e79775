"""Large batches cost no more Python than small ones."""

import cProfile
import pstats

import numpy as np
import pytest
import torch

from rb_torchrl import RecencyPrioritizedSampler
from tests.contract.parts import ALPHA, BUFFERS, EPS, new_buffer, numbers, rows, seeded


@pytest.mark.parametrize("kind", BUFFERS)
def test_no_python_loop_over_rows(kind):
    buffer = new_buffer(kind, 2**14, sampler=RecencyPrioritizedSampler(2**14, 0.6, 0.4))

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
