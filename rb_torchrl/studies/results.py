"""Loads the episodes of sweeps and fits as one tidy table."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from rb_torchrl.studies.files import read_csv

EPISODES_FILE = "episodes.csv"
STORE_FILE = "runs.sqlite"
MEASURED = ("run", "episode", "steps", "return")
COLUMNS = ("seed", "diverged", *MEASURED)
FLAGS = ("diverged", "cut_short")
PER_RUN = ("model.lr", *(f"model.sampler.{n}" for n in ("alpha", "beta", "tau", "min_weight")))


def is_setting(column: str) -> bool:
    """Settings are named by their path in a config. Other conditions are labels."""
    return "." in column


def condition_columns(table: pd.DataFrame) -> list[str]:
    """The labels and settings: runs that agree on all of them are repeats of one condition."""
    return [name for name in table.columns if name not in (*COLUMNS, *FLAGS)]


def load_results(*paths: str | Path) -> pd.DataFrame:
    """Every `episodes.csv` at or below `paths`, with one row for each episode.

    The columns are the labels and searched settings, as text, then `seed`, `diverged`, `run`,
    `episode`, `steps` and `return`. The last two are NaN in the episodes that a stopped run
    never played. With several sweeps, or any fit, the label `source` names the folder; fits that
    differ only in their seeds share the first one's.
    """
    files = dict.fromkeys(file for path in paths for file in _find(Path(path)))
    tables, sources, seen = [], dict[str, str](), set[tuple[str, str]]()
    for file in files:
        table = read_csv(file, numeric=MEASURED)
        if missing := [name for name in MEASURED if name not in table]:
            raise ValueError(f"{file} has no column {missing[0]}; it needs {','.join(MEASURED)}")
        if table["run"].hasnans or table["episode"].hasnans:  # a spreadsheet's empty rows
            table = table.dropna(subset=["run", "episode"])
        if "diverged" in table:
            source = str(file.parent) if len(files) > 1 else None
        else:
            table, config, seeds = _from_fit(table, file)
            source = sources.setdefault(config, str(file.parent))
            if (config, seeds) in seen:  # the same fit again would only narrow the intervals
                continue
            seen.add((config, seeds))
        if source is not None:
            table.insert(0, "source", source)
        tables.append(table)
    episodes = pd.concat(tables, keys=range(len(tables)))
    if episodes.empty:
        raise ValueError(f"there is no finished episode in {', '.join(map(str, files))}")
    runs = episodes.groupby([episodes.index.get_level_values(0), "run"], sort=False).ngroup()
    episodes = episodes.reindex(columns=[*condition_columns(episodes), *COLUMNS]).assign(
        run=runs.to_numpy(),
        seed=lambda table: pd.to_numeric(table["seed"]).astype("Int64"),
        diverged=episodes["diverged"].isin([True, "True", "TRUE"]).to_numpy(),
    )
    conditions = dict.fromkeys(condition_columns(episodes), "")
    return episodes.reset_index(drop=True).fillna(conditions).astype({"episode": int})


def _find(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if files := sorted(path.rglob(EPISODES_FILE)):
        return files
    if (path / STORE_FILE).exists():
        raise FileNotFoundError(f"the sweep in {path} is unfinished; run its command again first")
    raise FileNotFoundError(f"no {EPISODES_FILE} in {path}; give the folder of a fit or a sweep")


def _from_fit(table: pd.DataFrame, file: Path) -> tuple[pd.DataFrame, str, str]:
    """A fit's episodes, what it has in common with repeats of it, and what sets it apart."""
    model, seeds = _model_and_seeds(file)
    diverged = pd.Series(dtype=float)
    if file.with_name("diverged.csv").exists():
        diverged = read_csv(file.with_name("diverged.csv"), numeric=["run"])["run"]
    if table["steps"].hasnans or table["return"].hasnans:
        raise ValueError(f"{file} has an episode with no steps or no return; remove that row")
    # An unfinished fit counts as far as all of its healthy runs have come.
    reached = table.groupby("run")["episode"].max()
    healthy = reached.drop(diverged, errors="ignore")
    last = healthy.min() if len(healthy) else max(reached, default=0) + len(diverged.head(1))
    table = table[table["episode"] <= last]
    if len(diverged):
        rows = [reached.index.union(diverged), range(1, int(last) + 1)]
        index = pd.MultiIndex.from_product(rows, names=["run", "episode"])
        table = table.set_index(["run", "episode"]).reindex(index).reset_index()
    table["diverged"] = table["run"].isin(diverged)
    for setting in PER_RUN:
        holder = model if setting == "model.lr" else _sampler_arguments(model)
        if isinstance(values := holder.get(setting.rpartition(".")[2]), list):
            table[setting] = table["run"].map(dict(enumerate(map(str, values))))
    return table, json.dumps([model or str(file), last], sort_keys=True, default=str), seeds


def _model_and_seeds(file: Path) -> tuple[dict[str, Any], str]:
    path = file.with_name("config.yaml")
    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        config = yaml.load(path.read_bytes(), loader) if path.exists() else {"model": {}}
        model = config["model"]
        seeds = [model.pop("seeds", None) or config.get("seed_everything"), model.pop("runs", 1)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{path} is not the config of a fit; restore it or remove it") from None
    return model, str(file if isinstance(seeds[0], bool) else seeds)


def _sampler_arguments(model: dict[str, Any]) -> dict[str, Any]:
    sampler = model.get("sampler")
    return sampler.get("init_args", {}) if isinstance(sampler, dict) else {}
