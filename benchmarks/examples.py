"""Returns of the DQN and SAC examples with each sampler: `python -m benchmarks.examples`."""

import argparse
import logging
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.stats import ttest_ind

from benchmarks.timing import heading, line
from examples import dqn_cartpole, sac_pendulum


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(100, 100 + parser.parse_args().seeds)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    heading("Mean return of the last 10 episodes", "", "ours", "stock", "difference [95%]")
    for example in (dqn_cartpole, sac_pendulum):
        with TemporaryDirectory() as logs:
            ours, stock = (
                [np.mean(example.main(seed, sampler=name, log_dir=logs)[-10:]) for seed in seeds]
                for name in ("recency", "stock")
            )
        low, high = ttest_ind(ours, stock, equal_var=False).confidence_interval()
        means = np.mean(ours), np.mean(stock)
        difference = f"{means[0] - means[1]:+.0f} [{low:+.0f}, {high:+.0f}]"
        line(example.__name__, *(f"{mean:.0f}" for mean in means), difference)


if __name__ == "__main__":
    main()
