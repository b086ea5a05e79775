"""Loads the episodes of sweeps and fits as one tidy table."""

import csv
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from rb_torchrl.studies.episode_file import MEASURED, read_episodes
from rb_torchrl.studies.files import read_csv

EPISODES_FILE = "episodes.csv"
REPLAY_FILE = "replay.csv"
SCORING_FILE = "scoring.csv"
STORE_FILE = "runs.sqlite"
# Lies beside an `episodes.csv` that a sweep is about to replace.
RESTARTED_FILE = "restarted"
COLUMNS = ("seed", "diverged", *MEASURED, "scored_by")
LOWER_IS_BETTER = {"steps": True, "return": False}
NAMED_SETTINGS = 4
FLAGS = ("diverged", "cut_short")
# The settings of the module and of its sampler that may have a value for each run.
MODEL_PER_RUN = ("lr", "epsilon", "epsilon_decay")
SAMPLER_PER_RUN = ("alpha", "beta", "tau", "min_weight")
# The settings of a module that choose its runs, which in a sweep is for the sweep to do.
SEEDING = ("runs", "seeds", "seed")


def is_setting(column: str) -> bool:
    """Settings are named by their path in a config. Other conditions are labels."""
    return "." in column


def condition_columns(table: pd.DataFrame) -> list[str]:
    """The labels and settings: runs that agree on all of them are repeats of one condition."""
    return [name for name in table.columns if name not in (*COLUMNS, *FLAGS)]


def load_results(*paths: str | Path) -> pd.DataFrame:
    """Every `episodes.csv` at or below `paths`, with one row for each episode.

    The columns are the labels and searched settings, as text, then `seed`, `diverged`, `run`,
    `episode`, `steps`, `return` and `scored_by`. Steps and return are NaN in the episodes that a
    stopped run never played. `scored_by` names one of them, or is empty if the run did not say.

    With several sweeps, or any fit, the label `source` names the folder, and a fit's settings that
    set it apart. Fits that differ only in their seeds share the first one's. Notes on what is left
    out or out of date are printed, and kept in the table's `attrs["notes"]`.
    """
    notes: list[str] = []
    files = dict.fromkeys(file for path in paths for file in _find(Path(path), notes))
    root = Path(os.path.commonpath([file.resolve().parent for file in files]))
    tables, fits, seen = [], dict[str, str](), dict[tuple[str, str], Path]()
    for file in files:
        table = read_episodes(file, notes)
        if file.name.endswith(".new.csv"):
            notes.append(f"{file} is read in place of {EPISODES_FILE}, which could not be written")
        if file.with_name(RESTARTED_FILE).exists():
            notes.append(
                f"the sweep in {file.parent} was started again and is unfinished, so these are "
                "its OLD results; run its command again"
            )
        folder = file.resolve().parent
        source = root.name if folder == root else folder.relative_to(root).as_posix()
        if "diverged" not in table:
            table, config, seeds = _from_fit(table, file)
            if (first := seen.setdefault((config, seeds), file)) != file:
                # It would only narrow the intervals.
                notes.append(f"{file.parent} is left out: it repeats {first.parent}")
                continue
            table.insert(0, "source", fits.setdefault(config, source))
        elif len(files) > 1:
            table.insert(0, "source", source)
        tables.append(table.assign(scored_by=_recorded_metrics(table, file)))
    episodes = pd.concat(tables, keys=range(len(tables)))
    if episodes.empty:
        raise ValueError(f"there is no finished episode in {', '.join(map(str, files))}")
    if len(fits) > 1:
        episodes["source"] = episodes["source"].replace(_with_differences(fits))
    runs = episodes.groupby([episodes.index.get_level_values(0), "run"], sort=False).ngroup()
    episodes = episodes.reindex(columns=[*condition_columns(episodes), *COLUMNS]).assign(
        run=runs.to_numpy(),
        seed=lambda table: table["seed"].astype("Int64"),
    )
    episodes = episodes.reset_index(drop=True).astype({"episode": int})
    for name in condition_columns(episodes):
        codes, texts = episodes[name].factorize()  # A gap gets the code -1.
        episodes[name] = pd.Index([*texts, ""]).array.take(codes)
    episodes.attrs["notes"] = notes
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    return episodes


def _recorded_metrics(table: pd.DataFrame, file: Path) -> pd.Series | str:
    if not (path := file.with_name(SCORING_FILE)).exists():
        return ""
    with path.open(encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.reader(lines))[1:]
    if not all(len(r) == 2 and r[0].isdecimal() and r[1] in (*LOWER_IS_BETTER, "") for r in rows):
        raise ValueError(f"{path} must have rows such as 0,steps or 0,return; mend or remove it")
    return table["run"].map({int(run): metric for run, metric in rows}).fillna("")


def _latest(path: Path) -> Path:
    """A fit writes NAME.new.csv while a spreadsheet has NAME.csv open."""
    return new if (new := path.with_suffix(".new.csv")).exists() else path


def _with_differences(fits: dict[str, str]) -> dict[str, str]:
    """For each folder, a name that also gives the first settings in which the fits differ."""
    configs = pd.DataFrame(dict(_leaves(json.loads(config))) for config in fits).fillna("")
    differing = configs.loc[:, configs.nunique() > 1].drop(columns="unknown", errors="ignore")
    names = {}
    for folder, settings in zip(fits.values(), differing.to_dict("index").values(), strict=True):
        known = [_short(key, value) for key, value in settings.items() if value]
        shown = known[:NAMED_SETTINGS] + ["..."] * (len(known) > NAMED_SETTINGS)
        names[folder] = f"{folder} ({', '.join(shown)})" if shown else folder
    return names


def _leaves(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


def _short(key: str, value: str) -> str:
    """`model.sampler.init_args.tau` as "tau=0.5", and a class by its name alone."""
    name = key.rpartition(".")[2]
    return value.rpartition(".")[2] if name == "class_path" else f"{name}={value}"


def _find(path: Path, notes: list[str]) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give the folder of a fit or a sweep")
    if path.suffix in (".yaml", ".yml"):
        raise ValueError(f"{path} holds settings; give the folder of results, such as logs")
    if path.is_file():
        return [_latest(path)]
    files = sorted(path.rglob(EPISODES_FILE))
    for store in sorted(path.rglob(STORE_FILE)):
        if store.with_name(EPISODES_FILE) not in files:
            unfinished = f"the sweep in {store.parent} is unfinished"
            if not files:
                raise FileNotFoundError(f"{unfinished}; run its command again first")
            notes.append(f"{unfinished}, and is left out")
    if not files:
        raise FileNotFoundError(
            f"no {EPISODES_FILE} in {path}; give the folder of a fit or a sweep"
        )
    return list(map(_latest, files))


def _from_fit(table: pd.DataFrame, file: Path) -> tuple[pd.DataFrame, str, str]:
    """A fit's episodes, what it has in common with repeats of it, and what sets it apart."""
    model, seeds = _model_and_seeds(file)
    diverged = pd.Series(dtype=float)
    if (path := _latest(file.with_name("diverged.csv"))).exists():
        diverged = read_csv(path, numeric=["run"])["run"]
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
    per_run = {f"model.{name}": model.get(name) for name in MODEL_PER_RUN}
    per_run |= {f"model.sampler.{n}": _sampler_arguments(model).get(n) for n in SAMPLER_PER_RUN}
    for setting, values in per_run.items():
        if isinstance(values, list):
            table[setting] = table["run"].map(dict(enumerate(map(str, values))))
    config = (model or {"unknown": str(file)}) | {"episodes": int(last)}
    return table, json.dumps(config, sort_keys=True, default=str), seeds


def _model_and_seeds(file: Path) -> tuple[dict[str, Any], str]:
    path = file.with_name("config.yaml")
    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        config = yaml.load(path.read_bytes(), loader) if path.exists() else {"model": {}}
        model = config["model"]
        runs, listed, own = (model.pop(name, None) for name in SEEDING)
        seeds = [listed or (config.get("seed_everything") if own is None else own), runs or 1]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{path} is not the config of a fit; restore it or remove it") from None
    return model, str(file if isinstance(seeds[0], bool) else seeds)


def _sampler_arguments(model: dict[str, Any]) -> dict[str, Any]:
    sampler = model.get("sampler")
    return sampler.get("init_args", {}) if isinstance(sampler, dict) else {}
