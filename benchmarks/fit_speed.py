"""Environment steps per second of CPU time, beside the same agent from stock parts.

    python -m benchmarks.fit_speed [--task random_walk] [--runs 64] [--repeats 3]

Ours are whole fits of the task's config, from the first episode to the last run's last. Each is
compared with the stock agent just before and after it, so that a busy machine slows both alike.
"""

import argparse
import math
import time
from collections import defaultdict
from functools import partial
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer, seed_everything
from torchrl.envs import GymEnv

from benchmarks.stock_agent import StockAgent
from rb_torchrl import envs
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.agent.config import TRAINER_DEFAULTS, build_module, load_config, quiet_lightning
from rb_torchrl.agent.files import TimedCheckpoint

TASKS = {
    "blocking_maze": envs.BlockingMaze,
    "random_walk": envs.RandomWalk,
    "cartpole": partial(GymEnv, "CartPole-v1", categorical_action_encoding=True),
}
# The stock agent's settings, where a task's config has others.
SAME_AGENT = {
    "model.hidden": None,
    "model.batch_size": 10,
    "model.target": "sarsa",
    "model.target_period": None,
}


def seconds_to_fit(module: LightningModule, **options: Any) -> float:
    with quiet_lightning(), fast_arithmetic():
        trainer = Trainer(**TRAINER_DEFAULTS | options, enable_progress_bar=False)
        start = time.process_time()
        trainer.fit(module)
        return time.process_time() - start


class Timing(NamedTuple):
    rate: float
    outside: float = math.nan  #: the share of the time that was not spent stepping and learning


def time_stock(task: str, steps: int) -> Timing:
    model = load_config(task)["model"]
    seed_everything(0, verbose=False)
    agent = StockAgent(TASKS[task](), steps, model["capacity"], model["lr"], model["gamma"])
    seconds = seconds_to_fit(agent, max_epochs=1, logger=False, enable_checkpointing=False)
    return Timing(steps / seconds)


def time_ours(task: str, runs: int, episodes: int, logged: bool = False) -> Timing:
    module = build_module(load_config(task, overrides=SAME_AGENT | {"model.runs": runs}))
    step, stepping = module._step, 0.0

    def timed_step(cohort: Any) -> Any:
        nonlocal stepping
        start = time.thread_time()
        ended = step(cohort)
        stepping += time.thread_time() - start
        return ended

    module._step = timed_step
    with TemporaryDirectory() as folder:
        seconds = seconds_to_fit(
            module,
            max_epochs=episodes,
            default_root_dir=folder,
            logger=logged,
            enable_checkpointing=logged,
            callbacks=[TimedCheckpoint()] if logged else [],
        )
    steps = sum(episode.steps for episode in module.episodes)
    return Timing(steps / seconds, 1 - stepping / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TASKS, default="blocking_maze")
    parser.add_argument("--runs", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--stock-steps", type=int, default=1500)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    # Compilation and lazy imports are paid once per installation or process.
    time_stock(args.task, 20)
    time_ours(args.task, 1, 2, logged=True)
    time_ours(args.task, 2, 2)
    cases = {
        "1 run": (1, False),
        "1 run, logged": (1, True),
        f"{args.runs} runs": (args.runs, False),
    }
    stock, ours = [time_stock(args.task, args.stock_steps).rate], defaultdict(list)
    for _ in range(args.repeats):
        for name, (runs, logged) in cases.items():
            timing = time_ours(args.task, runs, args.episodes, logged)
            stock.append(time_stock(args.task, args.stock_steps).rate)
            ours[name].append((*timing, timing.rate / mean(stock[-2:])))

    print(f"| {args.task} | steps a second | times stock (range) | time outside the steps |")
    print(f"|---|---|---|---|\n| stock parts | {median(stock):,.0f} | 1 | |")
    for name, timings in ours.items():
        rates, outside, ratios = zip(*timings, strict=True)
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {median(rates):,.0f} | {ratio} | {median(outside):.1%} |")


if __name__ == "__main__":
    main()
