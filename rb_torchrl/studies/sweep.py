"""Runs the trials that a folder does not hold yet, and writes their episodes as one table."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from rb_torchrl.studies.files import write_csv
from rb_torchrl.studies.plan import Run, pack, resolve
from rb_torchrl.studies.results import EPISODES_FILE, REPLAY_FILE, STORE_FILE
from rb_torchrl.studies.store import Outcome, Store
from rb_torchrl.studies.sweep_file import Trial, spell
from rb_torchrl.studies.training import train_population
from rb_torchrl.studies.workers import Workers, local_workers

ATTEMPTS = 3
StartWorkers = Callable[[], AbstractContextManager[Workers]]


def run_sweep(
    trials: Sequence[Trial],
    out: Path,
    start_workers: StartWorkers = local_workers,
    population: int = 160,
) -> pd.DataFrame:
    """Finish the sweep in `out`, and return the table that `load_results` would."""
    if out.is_file():
        raise ValueError(f"--out is {out}, which is a file; give a folder")
    runs = resolve(trials)
    if (out / EPISODES_FILE).exists() and (out / "config.yaml").exists():
        raise ValueError(f"--out is {out}, which holds a fit; give the sweep a folder of its own")
    out.mkdir(parents=True, exist_ok=True)
    store = Store(out / STORE_FILE)
    for _ in range(ATTEMPTS):
        finished = store.outcomes()
        missing = [run for run in runs if run.key not in finished]
        print(f"{len(runs) - len(missing)} of {len(runs)} runs are finished", file=sys.stderr)
        try:
            if missing:
                with start_workers() as workers:
                    _train(missing, workers, store, population)
            break
        except BrokenExecutor:
            print("A worker was killed; starting new ones", file=sys.stderr)
    else:
        raise OSError(
            f"workers were killed {ATTEMPTS} times; if memory ran out, "
            f"lower --workers or --population (now {population})"
        )
    outcomes = store.outcomes()
    results = [outcomes[run.key] for run in runs]
    about = _about(runs, results)
    write_csv(_replay_table(about, results), out / REPLAY_FILE)
    write_csv(episodes := _tidy(about, runs, results), out / EPISODES_FILE)
    return episodes


def _train(runs: list[Run], workers: Workers, store: Store, size: int) -> None:
    """Train `runs` into `store`. A population that fails does not stop the others."""
    populations = pack(runs, workers.count, size)
    pending = {workers.submit(train_population, *p.job, workers.events): p for p in populations}
    costs = {run.key: run.trial.cost for p in populations for run in p.runs}
    played = dict.fromkeys(costs, 0)
    ended: set[str] = set()
    failures = []
    with tqdm(
        total=sum(population.cost for population in populations),
        bar_format="{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]",
        mininterval=0.5 if sys.stderr.isatty() else 30,
        maxinterval=60,
        smoothing=0,
    ) as bar:
        while pending:
            done, _ = wait(pending, timeout=0.25)
            for _ in range(workers.events.qsize()):
                news = workers.events.get()
                played |= news.episodes
                if news.outcomes:
                    store.add(news.outcomes)
                    ended.update(outcome.key for outcome in news.outcomes)
            bar.set_description_str(f"{len(ended)}/{len(costs)} new runs", refresh=False)
            bar.update(min(bar.total, sum(costs[key] * played[key] for key in costs)) - bar.n)
            for future in done:
                trial, error = pending.pop(future).runs[0].trial, future.exception()
                if isinstance(error, BrokenExecutor):
                    raise error
                if error is not None:
                    cause = getattr(error, "cause", error)  # Ray wraps it in its traceback
                    failures.append(f"{trial.labels or 'a population'} failed: {cause!r}")
                    bar.write(failures[-1], file=sys.stderr)
    if failures:
        raise ValueError(
            f"{len(costs) - len(ended)} runs did not finish; the rest are saved. {failures[0]}"
        )


def _about(runs: list[Run], results: list[Outcome]) -> pd.DataFrame:
    """One row for each run."""
    about = pd.DataFrame(
        run.trial.labels | {key: spell(value) for key, value in run.trial.searched.items()}
        for run in runs
    ).fillna("")
    return about.assign(
        seed=[run.seed for run in runs],
        diverged=[result.diverged for result in results],
        run=range(len(runs)),
    )


def _replay_table(about: pd.DataFrame, results: list[Outcome]) -> pd.DataFrame:
    """One row for each time that a run's replay statistics were taken."""
    rows = about.loc[about.index.repeat([len(result.replay) for result in results])]
    statistics = pd.DataFrame([taken for result in results for taken in result.replay])
    return rows.reset_index(drop=True).join(statistics)


def _tidy(about: pd.DataFrame, runs: list[Run], results: list[Outcome]) -> pd.DataFrame:
    """One row for each episode. Those that a stopped run never played have no figures."""
    lengths = [run.episodes for run in runs]

    def column(values: list[np.ndarray]) -> np.ndarray:
        unplayed = [np.full(n - len(v), np.nan) for n, v in zip(lengths, values, strict=True)]
        return np.concatenate(
            [part for pair in zip(values, unplayed, strict=True) for part in pair]
        )

    episodes = about.loc[about.index.repeat(lengths)].reset_index(drop=True)
    episodes["episode"] = np.concatenate([np.arange(1, n + 1) for n in lengths])
    episodes["steps"] = column([result.steps for result in results])
    episodes["return"] = column([result.returns for result in results])
    return episodes
