"""A billion draws against the rule, with memory: `python -m benchmarks.soak`.

The reference keeps one integer count for each group, apart from the sampler.
"""

import argparse
import logging

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import chisquare
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from benchmarks.replay_speed import resident_bytes
from benchmarks.timing import heading, line
from rb_torchrl import RecencyReplayBuffer

ROWS, GROUPS, TAU, ALPHA = 1000, 200, 0.03, 0.6


def soak(batches, batch_size, write_period):
    rng = np.random.default_rng(0)
    buffer = RecencyReplayBuffer(storage=LazyTensorStorage(ROWS), alpha=ALPHA, beta=0.4, tau=TAU)
    sampler, storage = buffer.sampler, buffer.storage
    group, stamp = np.zeros((2, ROWS), np.int64)
    priority, draws = np.zeros(ROWS), np.zeros(GROUPS, np.int64)

    def write(count):
        states, errors = rng.integers(GROUPS, size=count), rng.exponential(size=count)
        rows = {"observation": states, "action": np.zeros(count), "td_error": errors}
        slots = buffer.extend(TensorDict(rows, [count])).numpy()
        group[slots], stamp[slots], priority[slots] = states, draws[states], errors

    write(ROWS)
    for batch in range(1, batches + 1):
        if write_period and batch % write_period == 1:
            write(20)
        index = sampler.sample(storage, batch_size)[0].numpy()
        draws += np.bincount(group[index], minlength=GROUPS)
        if batch % (batches // 4) == 0:
            counts = draws[group] - stamp
            expected = softmax(ALPHA * np.log(priority + 1e-8) - TAU * (counts - counts.min()))
            likely = expected > 1e-4
            error = np.abs(sampler.probabilities().numpy()[likely] / expected[likely] - 1).max()
            with sampler.frozen():
                drawn = np.bincount(sampler.sample(storage, 200_000)[0], minlength=ROWS)[likely]
            fit = chisquare(drawn, expected[likely] / expected[likely].sum() * drawn.sum())
            same = np.array_equal(sampler.counts(), counts)
            memory = f"{resident_bytes() / 2**20:.1f}"
            line(f"{batch * batch_size:,}", same, f"{error:.0e}", f"{fit.pvalue:.2f}", memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    batches = parser.parse_args().batches
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.manual_seed(0)
    columns = "draws", "counts equal", "largest relative error", "chi-square p", "resident MiB"
    heading("Batches of 1,000, and no write", *columns)
    soak(batches, 1000, None)
    heading("Batches of 100, and 20 rows written every 50", *columns)
    soak(batches, 100, 50)


if __name__ == "__main__":
    main()
