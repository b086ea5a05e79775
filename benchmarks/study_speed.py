"""Wall time of `rb-torchrl sweep` and `report`, from the command's start to its end.

    python -m benchmarks.study_speed [--workers 2] [--cpu]

The sweep's stock equivalent is a pool of as many processes, in which the stock agent makes as many
steps for each run as ours did. Nothing stock makes a report, so that is timed alone.
On a busy machine, `--workers 1 --cpu` gives processor time in place of wall time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.fit_speed import time_stock
from benchmarks.timing import heading, line

OURS = ("rb_torchrl.cli",)
STOCK = ("benchmarks.study_speed", "--stock")
# name: (seeds for each of two step sizes, episodes)
SWEEPS = {"2 runs of 2 episodes": (1, 2), "20 runs of 4 episodes": (10, 4)}


def processor_time():
    return os.times().children_user + os.times().children_system


def seconds(clock, *command):
    start = clock()
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, capture_output=True)
    return clock() - start


def sweeps(clock, workers):
    heading("Sweep, in seconds", "", "steps", "ours", "stock", "times faster")
    for name, (seeds, episodes) in SWEEPS.items():
        sweep = {"config": "blocking_maze", "seeds": seeds, "grid": {"model.lr": [2e-4, 7e-4]}}
        with TemporaryDirectory() as folder:
            file = Path(folder, "sweep.yaml")
            file.write_text(json.dumps(sweep | {"set": {"trainer.max_epochs": episodes}}))
            ours = seconds(clock, *OURS, "sweep", file, "--out", folder, "--workers", workers)
            steps = pd.read_csv(Path(folder, "episodes.csv")).groupby("run")["steps"].sum()
        stock = seconds(clock, *STOCK, *steps.astype(int), "--workers", workers)
        line(name, f"{steps.sum():,.0f}", f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.2f}")


def reports(clock):
    heading("Report on runs of 300 episodes, in seconds", "runs", "ours")
    for count in (1000, 10_000):
        run, episode = np.divmod(np.arange(300 * count), 300)
        steps = 13 + np.random.default_rng(0).geometric(1 / (10 + 900 / (1 + episode)))
        table = {"agent": run % 5, "model.lr": 2.0 ** -(run // 5 % 8 + 6), "seed": run // 40}
        table |= {"diverged": False, "run": run, "episode": episode + 1, "steps": steps}
        with TemporaryDirectory() as folder:
            pd.DataFrame(table | {"return": 1}).to_csv(Path(folder, "episodes.csv"), index=False)
            line(f"{count:,}", f"{seconds(clock, *OURS, 'report', folder, '--change', 150):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="time the processor, not the clock")
    parser.add_argument("--stock", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stock:
        with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
            list(pool.map(time_stock, ["blocking_maze"] * len(args.stock), args.stock))
    else:
        clock = processor_time if args.cpu else time.perf_counter
        sweeps(clock, args.workers)
        reports(clock)


if __name__ == "__main__":
    main()
