"""Scores and tables for the suite. `docs/results.md` defines each figure."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from rb_torchrl.studies.results import is_setting
from rb_torchrl.studies.statistics import interval, ratio_of_means

# The episodes at the end of a task over which an agent's settled level is taken.
SETTLED = 20
Samples = dict[str, dict[str, np.ndarray]]  # by agent, then by task: one number for each run


class Scoring(NamedTuple):
    unscored: int  # the episodes before the change, or before the test of retention
    worst: int  # the steps of an episode that a diverged run never played
    sign: int  # 1 where fewer steps are better, -1 where more are


TASKS = {
    "maze": Scoring(150, 1000, 1),
    "back_and_forth": Scoring(100, 300, 1),
    "slippery": Scoring(150, 300, 1),
    "cartpole_sudden": Scoring(60, 0, -1),
    "cartpole_drift": Scoring(60, 0, -1),
    "retention": Scoring(800, 40, 1),
}


def named(episodes: pd.DataFrame) -> pd.DataFrame:
    """With a `name` for each agent at each of its settings, and no episode left without steps."""
    name = episodes["agent"]
    for setting in filter(is_setting, episodes.columns):
        values = episodes[setting]
        name = name.where(values == "", name + f" {setting.rpartition('.')[2]}=" + values)
    worst = episodes["task"].map({task: scoring.worst for task, scoring in TASKS.items()})
    return episodes.assign(name=name, steps=episodes["steps"].fillna(worst))


def mean_steps(episodes: pd.DataFrame) -> Samples:
    samples: Samples = {}
    runs = episodes.groupby(["name", "task", "seed"], sort=False)["steps"].mean()
    for (name, task), steps in runs.groupby(["name", "task"], sort=False):
        samples.setdefault(name, {})[task] = steps.to_numpy()
    return samples


def scored(episodes: pd.DataFrame) -> pd.DataFrame:
    unscored = episodes["task"].map({task: scoring.unscored for task, scoring in TASKS.items()})
    return episodes[episodes["episode"] > unscored]


def levels(episodes: pd.DataFrame) -> dict[str, float]:
    """For each task, the best steps per episode that any agent's runs average at its end."""
    last = episodes.groupby("task")["episode"].transform("max")
    held = episodes[episodes["episode"] > last - SETTLED].groupby(["task", "name"])["steps"].mean()
    return {
        task: steps.min() if TASKS[task].sign > 0 else steps.max()
        for task, steps in held.groupby("task")
    }


def regrets(episodes: pd.DataFrame) -> Samples:
    """Each run's mean shortfall from the task's level, in steps per scored episode."""
    level = levels(episodes)
    return {
        name: {task: TASKS[task].sign * (steps - level[task]) for task, steps in tasks.items()}
        for name, tasks in mean_steps(scored(episodes)).items()
    }


def aggregates(regret: Samples) -> dict[str, np.ndarray]:
    """By seed, the mean over tasks of regret as a share of PER's, for agents that have all."""
    per = [regret[name] for name in _of_agent(regret, "per")]
    unit = {task: np.mean([own[task] for own in per]) for task in (per[0] if per else ())}
    return {
        name: np.mean([tasks[task] / unit[task] for task in unit], axis=0)
        for name, tasks in regret.items()
        if unit and set(unit) <= set(tasks)
    }


def best_settings(episodes: pd.DataFrame) -> pd.DataFrame:
    """For each agent, the one setting with the least aggregate regret."""
    aggregate = {name: runs.mean() for name, runs in aggregates(regrets(episodes)).items()}
    ranked = episodes.drop_duplicates("name").sort_values("name", key=lambda n: n.map(aggregate))
    return ranked.drop_duplicates("agent")[["agent", *filter(is_setting, episodes.columns)]]


def changing_tables(episodes: pd.DataFrame) -> list[str]:
    regret, level = regrets(episodes), levels(episodes)
    aggregate = aggregates(regret)
    tasks = [task for task in TASKS if task in level]
    rows = [["best level, steps", *(f"{level[task]:.1f}" for task in tasks), ""]]
    for name, own in regret.items():
        cells = [_cell(own.get(task)) for task in tasks]
        rows.append([name, *cells, _cell(aggregate.get(name), digits=3)])
    tables = [_table("Regret, in steps per episode", ["agent", *tasks, "aggregate"], rows)]

    rows = []
    for name in _of_agent(regret, "auto"):
        for title, agent in (("PER", "per"), ("the best fixed tau", "fixed")):
            cells = [_ratio(regret[name].get(task), _best(regret, agent, task)) for task in tasks]
            rows.append([f"{name} / {title}", *cells])
    tables.append(_table("Ratios of regret", ["", *tasks], rows))

    ours = _of_agent(aggregate, "auto")
    rows = [
        [name, *(_ratio(aggregate[own], runs) for own in ours)]
        for name, runs in aggregate.items()
        if ours and name not in ours
    ]
    title = "Aggregate regret over each rival's (under 1 wins)"
    return [*tables, _table(title, ["rival", *ours], rows)]


def stationary_table(episodes: pd.DataFrame) -> str:
    steps = mean_steps(episodes)
    tasks = [task for task in TASKS if task in set(episodes["task"])]
    rows = [[name, *(_cell(own.get(task)) for task in tasks)] for name, own in steps.items()]
    for name in _of_agent(steps, "auto"):
        for per in _of_agent(steps, "per"):
            pairs = [(steps[name].get(t), steps[per].get(t))[:: TASKS[t].sign] for t in tasks]
            rows.append([f"{name} against PER (over 1 is worse)", *(_ratio(*p) for p in pairs)])
    return _table("Without a change, steps per episode", ["agent", *tasks], rows)


def retention_table(full: pd.DataFrame, tenth: pd.DataFrame | None) -> str:
    rows = []
    for capacity, episodes in (("full", full), ("a tenth", tenth)):
        if episodes is not None:
            steps = mean_steps(scored(episodes[episodes["task"] == "retention"]))
            rows += [[name, capacity, _cell(own["retention"])] for name, own in steps.items()]
    return _table("Retention, steps per test episode", ["agent", "capacity", "steps"], rows)


def _of_agent(names: Iterable[str], agent: str) -> list[str]:
    return [name for name in names if name.split()[0] == agent]


def _best(regret: Samples, agent: str, task: str) -> np.ndarray | None:
    found = [regret[name][task] for name in _of_agent(regret, agent) if task in regret[name]]
    return min(found, key=np.mean, default=None)


def _cell(*samples: np.ndarray | None, digits: int = 1, **statistic: object) -> str:
    if any(sample is None for sample in samples):
        return ""
    return "{0:.{3}f} [{1:.{3}f}, {2:.{3}f}]".format(*interval(*samples, **statistic), digits)


_ratio = partial(_cell, digits=2, statistic=ratio_of_means)


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", *lines]) if rows else ""
