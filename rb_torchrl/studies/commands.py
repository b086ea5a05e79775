"""`rb-torchrl sweep`, `reproduce` and `report`. Heavy imports wait until the arguments are read."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def sweep(argv: list[str]) -> None:
    parser = ArgumentParser(
        "rb-torchrl sweep",
        description="Train every variant, setting and seed of a sweep file. "
        "The same command continues an interrupted sweep.",
    )
    parser.add_argument("file", help="a sweep file, or a shipped one such as paper/tuning")
    parser.add_argument("--out", type=Path, help="the folder for results (default: logs/NAME)")
    _add_worker_options(parser)
    arguments = parser.parse_args(argv)
    out = arguments.out or Path("logs", Path(arguments.file).stem)
    runs = _run(arguments.file, out, arguments).drop_duplicates("run")
    print(
        f"{len(runs)} runs, of which {runs['diverged'].sum()} diverged. "
        f"For tables and plots: rb-torchrl report {_quoted(out)}"
    )


def reproduce(argv: list[str]) -> None:
    parser = ArgumentParser(
        "rb-torchrl reproduce",
        description="Make the paper's tables and figures. "
        "The same command continues an interrupted study.",
    )
    parser.add_argument(
        "--quick", action="store_true", help="a small version: four runs of a few cells"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder for results (default: logs/paper or logs/paper-quick)"
    )
    _add_worker_options(parser)
    arguments = parser.parse_args(argv)
    out = arguments.out or Path("logs", "paper-quick" if arguments.quick else "paper")
    episodes = _run("paper/quick" if arguments.quick else "paper/tables", out, arguments)

    from rb_torchrl.studies.paper import write_paper

    print(write_paper(episodes, out))
    print(f"Tables and figures are in {out}")


def report(argv: list[str]) -> None:
    parser = ArgumentParser(
        "rb-torchrl report", description="Make tables and plots from fits and sweeps."
    )
    parser.add_argument("paths", nargs="+", type=Path, help="folders to search for episodes.csv")
    parser.add_argument(
        "--metric",
        choices=("steps", "return"),
        help="steps per episode, where fewer is better, or return, where more is "
        "(default: what each run recorded for its task)",
    )
    parser.add_argument(
        "--change",
        type=_count,
        metavar="EPISODE",
        help="the last episode before the task changes: adds columns for before and after",
    )
    parser.add_argument(
        "--diverged-as",
        type=float,
        metavar="SCORE",
        help="the score of an episode that a diverged run never played (default: the worst played)",
    )
    parser.add_argument(
        "--top",
        type=_count,
        default=1,
        metavar="N",
        help="how many of each cell's settings best.csv lists, for a second round (default: 1)",
    )
    parser.add_argument(
        "--out", type=Path, help="the folder to write to (default: report in the first path)"
    )
    arguments = parser.parse_args(argv)

    from rb_torchrl.studies.report import write_report
    from rb_torchrl.studies.results import load_results

    first = arguments.paths[0]
    out = arguments.out or (first.parent if first.is_file() else first) / "report"
    episodes = load_results(*arguments.paths)
    options = arguments.metric, arguments.change, arguments.diverged_as, arguments.top
    print(write_report(episodes, out, *options))
    print(f"Tables and plots are in {out}")


def _add_worker_options(parser: ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=_count, help="local processes (default: one a core)")
    where.add_argument(
        "--ray", metavar="ADDRESS", help="use the running Ray cluster at HOST:PORT, or auto"
    )
    parser.add_argument(
        "--population",
        type=_count,
        default=160,
        metavar="RUNS",
        help="the most runs that a worker trains at once; lower it to save memory (default: 160)",
    )


def _run(name: str, out: Path, arguments: Namespace) -> "pd.DataFrame":
    from rb_torchrl.shipped import find_sweep
    from rb_torchrl.studies.sweep import run_sweep
    from rb_torchrl.studies.sweep_file import read_sweep
    from rb_torchrl.studies.workers import local_workers, ray_workers

    trials = read_sweep(find_sweep(name))
    workers = (
        partial(local_workers, arguments.workers)
        if arguments.ray is None
        else partial(ray_workers, arguments.ray)
    )
    # Interrupted workers leave their locks to Python's tracker, which frees them but complains.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    try:
        return run_sweep(trials, out, workers, arguments.population)
    except KeyboardInterrupt:
        print(f"Finished runs are kept in {out}; the same command continues", file=sys.stderr)
        raise


def _quoted(path: Path) -> str:
    return f'"{path}"' if " " in str(path) else str(path)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"got {text!r}; give a whole number from 1 up")
    return int(text)
