"""Runs the suite's sweeps and prints their tables: `python -m benchmarks.suite --help`."""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks import suite_scores as scores
from rb_torchrl.shipped import config_folder
from rb_torchrl.studies.results import EPISODES_FILE, is_setting, load_results
from rb_torchrl.studies.sweep import run_sweep
from rb_torchrl.studies.sweep_file import Trial, read_sweep
from rb_torchrl.studies.workers import local_workers

SWEEPS = config_folder() / "suite" / "sweeps"
PARTS = ("changing", "stationary", "eviction")


def trials_of(stage: str, part: str) -> list[Trial]:
    """The trials of a part, on the stage's seeds."""
    changing = read_sweep(SWEEPS / f"{stage}.yaml")
    if part == "changing":
        return changing
    return [replace(t, seeds=changing[0].seeds) for t in read_sweep(SWEEPS / f"{part}.yaml")]


def batches(part: str, arguments: Namespace) -> dict[Path, list[Trial]]:
    """The trials to run, by folder. Each task's rivals, and each label of ours, have their own."""
    label = f"auto {arguments.label}".strip()
    extra = dict(setting.split("=", 1) for setting in arguments.set)
    folders: dict[Path, list[Trial]] = {}
    for trial in trials_of(arguments.stage, part):
        task, side = trial.labels["task"], "auto" if trial.labels["agent"] == "auto" else "rivals"
        if task not in arguments.tasks or arguments.only not in (None, side):
            continue
        if side == "auto":
            side = label.replace(" ", "-")
            trial = replace(trial, labels={"task": task, "agent": label}, fixed=trial.fixed | extra)
        folder = arguments.out / arguments.stage / part / task / side
        folders.setdefault(folder, []).append(trial)
    return folders


def results(folder: Path) -> pd.DataFrame | None:
    """Every finished sweep below `folder`."""
    files = sorted(folder.rglob(EPISODES_FILE), key=lambda f: (f.parent.name != "rivals", f))
    if not files:
        return None
    episodes = pd.concat(map(load_results, files), ignore_index=True)
    return scores.named(episodes.fillna(dict.fromkeys(filter(is_setting, episodes.columns), "")))


def choose_settings(folder: Path) -> None:
    """Write each rival's best single setting where the other sweeps read it."""
    episodes = results(folder)
    rivals = episodes[~episodes["agent"].str.startswith("auto")]
    if set(rivals["task"]) == set(scores.TASKS):
        best = pd.concat([scores.best_settings(rivals), pd.DataFrame({"agent": ["auto"]})])
        best.to_csv(SWEEPS / "tuned.csv", index=False)


def run(arguments: Namespace) -> None:
    with local_workers(arguments.workers) as workers:
        for part in arguments.parts:
            for folder, trials in batches(part, arguments).items():
                run_sweep(trials, folder, lambda: nullcontext(workers))
            if (arguments.stage, part) == ("tuning", "changing") and arguments.only != "auto":
                choose_settings(arguments.out / "tuning" / part)


def tables(folder: Path) -> str:
    changing, stationary, eviction = (results(folder / part) for part in PARTS)
    found = []
    if changing is not None:
        found += [*scores.changing_tables(changing), scores.retention_table(changing, eviction)]
    if stationary is not None:
        found.append(scores.stationary_table(stationary))
    return "\n\n".join(filter(None, found)) or f"There are no results in {folder}"


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(
        "python -m benchmarks.suite",
        description="Run the suite, then print tables of all that is finished in --out. "
        "The same command continues an interrupted one.",
    )
    add = parser.add_argument
    add(
        "stage",
        nargs="?",
        choices=("tuning", "final"),
        default="final",
        help="tuning rewrites tuned.csv; final (the default) uses it, on other seeds",
    )
    add("--out", type=Path, default=Path("logs/suite"), help="the folder for results")
    add("--only", choices=("rivals", "auto"), help="run one side; rivals include the fixed taus")
    add("--tables", action="store_true", help="run nothing")
    add("--tasks", nargs="+", choices=list(scores.TASKS), default=list(scores.TASKS))
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--label", default="", help='keep this version of tau="auto" beside the earlier ones')
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help='settings for tau="auto" alone')
    add("--workers", type=int, help="local processes (default: one a core)")
    arguments = parser.parse_args(argv)
    if any("=" not in setting for setting in arguments.set):
        parser.error(f"--set needs pairs such as model.sampler.alpha=0.6, got {arguments.set}")
    try:
        if not arguments.tables:
            run(arguments)
        print(tables(arguments.out / arguments.stage))
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
