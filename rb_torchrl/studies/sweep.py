"""Runs the trials that a folder does not hold yet, and writes their episodes as one table."""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, wait
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from rb_torchrl.limits import SLOT_BYTES, machine_memory, require_memory
from rb_torchrl.studies.files import write_csv
from rb_torchrl.studies.plan import Run, pack, resolve
from rb_torchrl.studies.results import (
    EPISODES_FILE,
    REPLAY_FILE,
    RESTARTED_FILE,
    SCORING_FILE,
    STORE_FILE,
)
from rb_torchrl.studies.store import Outcome, Store
from rb_torchrl.studies.sweep_file import Trial, spell
from rb_torchrl.studies.workers import Workers, local_workers

ATTEMPTS = 3
EPISODE_BYTES = 150  # of memory, while the table of results is made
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
    if (out / EPISODES_FILE).exists() and (out / "config.yaml").exists():
        raise ValueError(f"--out is {out}, which holds a fit; give the sweep a folder of its own")
    if (out / EPISODES_FILE).exists():
        (out / RESTARTED_FILE).touch()
    runs: list[Run] = []
    for _ in range(ATTEMPTS):
        try:
            with start_workers() as workers:
                runs = runs or _resolve(trials, workers)
                out.mkdir(parents=True, exist_ok=True)
                finished = (store := Store(out / STORE_FILE)).outcomes()
                missing = [run for run in runs if run.key not in finished]
                done = len(runs) - len(missing)
                print(f"{done} of {len(runs)} runs are finished", file=sys.stderr)
                if missing:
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
    episodes = _tidy(about, runs, results)
    scoring = about[["run"]].assign(scored_by=[result.scored_by for result in results])
    write_csv(episodes, out / EPISODES_FILE)
    write_csv(scoring, out / SCORING_FILE)
    (out / RESTARTED_FILE).unlink(missing_ok=True)
    return episodes.assign(scored_by=episodes["run"].map(scoring["scored_by"]))


def _resolve(trials: Sequence[Trial], workers: Workers) -> list[Run]:
    """The trials' runs, once they are known to fit in memory.

    Reading configs needs torch, whose import is most of a small sweep's time. So local workers
    import it side by side, one of them reads the configs, and this process never loads it.
    """
    if workers.local:
        needed = min(workers.count, sum(len(trial.seeds) for trial in trials))
        reading = workers.submit(_loaded_resolve, trials)
        for _ in range(needed - 1):
            workers.submit(_load_trainer)
        runs = reading.result()
        capacity = max(run.capacity for run in runs)
        require_memory(capacity * SLOT_BYTES, f"a capacity of {capacity:,}", "lower model.capacity")
    else:
        runs = resolve(trials)
    count = sum(run.episodes for run in runs)
    remedy = "lower trainer.max_epochs, or use fewer runs"
    require_memory(count * EPISODE_BYTES, f"a table of {count:,} episodes", remedy)
    return runs


def _load_trainer() -> None:
    # The garbage collector would go through the new modules again and again, and free nothing.
    gc.disable()
    import_module("rb_torchrl.studies.training")
    gc.freeze()
    gc.enable()


def _loaded_resolve(trials: Sequence[Trial]) -> list[Run]:
    _load_trainer()
    return resolve(trials)


def _train_population(*job: Any) -> None:
    from rb_torchrl.studies.training import train_population

    train_population(*job)


def _train(runs: list[Run], workers: Workers, store: Store, size: int) -> None:
    """Train `runs` into `store`. A population that fails does not stop the others."""
    populations = pack(runs, workers.count, size, machine_memory() if workers.local else math.inf)
    pending = {workers.submit(_train_population, *p.job, workers.events): p for p in populations}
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
