"""SAC with each sampler on MuJoCo tasks that change. docs/results.md has the method and results.

The same command continues an interrupted study.
"""

import argparse
import os
from itertools import product
from pathlib import Path

from benchmarks.mujoco_study import picture, scores
from benchmarks.mujoco_study.runs import BRANCHES, Tree, grow_all
from benchmarks.mujoco_study.samplers import CANDIDATES, TITLES

TASKS, STAGES = ("HalfCheetah", "Hopper", "Walker2d"), ("tune", "train", "report")


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mujoco_study", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--tasks", nargs="+", default=TASKS, help="with a reward for going forward")
    parser.add_argument("--seeds", nargs="+", type=int, default=[200, 201, 202, 203, 204])
    parser.add_argument("--tuning-seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--samplers", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--trunk", type=int, default=20_000, help="the steps before the change")
    parser.add_argument("--length", type=int, default=2500, help="the steps that are scored")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("logs/mujoco_study"))
    options = parser.parse_args(arguments)
    if shared := sorted({*options.seeds} & {*options.tuning_seeds}):
        parser.error(f"--seeds must differ from --tuning-seeds, got {shared} in both")
    if "report" in options.stages and not {"default", "oracle", "uniform"} <= {*options.samplers}:
        parser.error("a report needs the --samplers default, oracle and uniform; choose --stages")
    for name, least in (("trunk", 1), ("length", 2), ("workers", 1)):
        if (value := getattr(options, name)) < least:
            parser.error(f"--{name} must be at least {least}, got {value}")
    return options


def main(arguments=None):
    options = parse(arguments)
    tuning, final = (
        [
            Tree(options.out, task, seed, options.trunk, options.length)
            for seed, task in product(seeds, options.tasks)
        ]
        for seeds in (options.tuning_seeds, options.seeds)
    )
    candidates = [name for kind in options.samplers for name in CANDIDATES.get(kind, ())]
    if "tune" in options.stages and candidates:
        changes = [branch for branch in BRANCHES if branch != "none"]
        grow_all(tuning, product(changes, candidates), options.workers)
    tried = scores.tuning_scores(tuning, candidates)
    if tried:
        print(scores.tuning_table(tried), end="\n\n")
    names = [max(CANDIDATES[k], key=tried.get) if k in CANDIDATES else k for k in options.samplers]
    if "train" in options.stages:
        grow_all(final, product(BRANCHES, names), options.workers)
    if "report" in options.stages:
        print(*scores.tables(final, names), sep="\n\n")
        picture.draw(final, names, options.out / "mujoco.png")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The study runs on the CPU.
    main()
