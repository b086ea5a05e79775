"""Environment steps per second of CPU time, beside the same agent from stock parts.

    python -m benchmarks.fit_speed [--task random_walk] [--runs 64] [--repeats 3]

Ours are whole fits of the task's config, from the first episode to the last run's last. The
cases take turns, so that a busy machine slows them alike.
"""

import argparse
import time
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything

from benchmarks.stock_agent import StockAgent
from rb_torchrl import envs
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.agent.config import TRAINER_DEFAULTS, build_module, load_config, quiet_lightning
from rb_torchrl.agent.files import TimedCheckpoint

TASKS = {"blocking_maze": envs.BlockingMaze, "random_walk": envs.RandomWalk}


def seconds_to_fit(module: LightningModule, **options: Any) -> float:
    with quiet_lightning(), fast_arithmetic():
        trainer = Trainer(**TRAINER_DEFAULTS | options, enable_progress_bar=False)
        start = time.process_time()
        trainer.fit(module)
        return time.process_time() - start


def stock_rate(task: str, steps: int) -> float:
    model = load_config(task)["model"]
    seed_everything(0, verbose=False)
    agent = StockAgent(TASKS[task](), steps, model["capacity"], model["lr"], model["gamma"])
    return steps / seconds_to_fit(agent, max_epochs=1, logger=False, enable_checkpointing=False)


def our_rate(task: str, runs: int, episodes: int, logged: bool = False) -> float:
    module = build_module(load_config(task, overrides={"model.runs": runs}))
    with TemporaryDirectory() as folder:
        seconds = seconds_to_fit(
            module,
            max_epochs=episodes,
            default_root_dir=folder,
            logger=logged,
            enable_checkpointing=logged,
            callbacks=[TimedCheckpoint()] if logged else [],
        )
    return sum(episode.steps for episode in module.episodes) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TASKS, default="blocking_maze")
    parser.add_argument("--runs", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--stock-steps", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    # Compilation and lazy imports are paid once per installation or process.
    stock_rate(args.task, 20)
    our_rate(args.task, 1, 2, logged=True)
    our_rate(args.task, 2, 2)
    cases = {
        "stock parts": lambda: stock_rate(args.task, args.stock_steps),
        "1 run": lambda: our_rate(args.task, 1, args.episodes),
        "1 run, logged and saved": lambda: our_rate(args.task, 1, args.episodes, logged=True),
        f"{args.runs} runs": lambda: our_rate(args.task, args.runs, args.episodes),
    }
    rounds = [[case() for case in cases.values()] for _ in range(args.repeats)]
    print(f"| {args.task} | steps a second | times stock | range |\n|---|---|---|---|")
    for column, name in enumerate(cases):
        ratios = [rates[column] / rates[0] for rates in rounds]
        rate = median(rates[column] for rates in rounds)
        print(
            f"| {name} | {rate:,.0f} | {median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
