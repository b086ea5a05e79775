"""Reads a sweep file into trials. `docs/studies.md` describes the format."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from jsonargparse import get_loader

from rb_torchrl.limits import MOST_RUNS, MOST_SETTINGS
from rb_torchrl.shipped import refuse_repeated_keys
from rb_torchrl.studies.files import read_csv
from rb_torchrl.studies.results import COLUMNS, SEEDING, is_setting
from rb_torchrl.studies.search import check_choices, grid_points, random_points

VARIANT_KEYS = ("config", "set", "grid", "random", "budget", "seeds", "step_limit", "cost")
load_yaml = get_loader("yaml")  # unlike PyYAML's own, it reads 1e-3 as a number


@dataclass(frozen=True)
class Trial:
    """One point of the search in one cell, a cell being a choice of variant on every axis.

    `searched` wins over `fixed`, and becomes columns of the results. Tuned settings are in it.
    """

    labels: dict[str, str]
    configs: tuple[str, ...]
    fixed: dict[str, Any]
    searched: dict[str, Any]
    seeds: tuple[int, ...]
    cost: float = 1.0
    step_limit: int | None = None
    #: The sweep file's, where the user's own classes may be.
    folder: Path = field(default=Path(), compare=False)


@dataclass
class _Cell:
    configs: list[str] = field(default_factory=list)
    fixed: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] = field(default_factory=dict)
    budget: int | None = None
    seeds: Sequence[int] = (0,)  # a range, until it is known to be of a sane length
    shares_seeds: bool = False  # `seeds` are the runs of the whole cell
    step_limit: int | None = None
    cost: float = 1.0

    def size(self, chosen: int) -> tuple[int, int]:
        """At most how many settings and runs the cell has, without listing any."""
        grid = math.prod(map(len, self.grid.values())) if self.grid or not self.random else 0
        choices = (len(c) if isinstance(c, list) else math.inf for c in self.random.values())
        settings = chosen * (grid + bool(self.random) * min(self.budget or 0, math.prod(choices)))
        return int(settings), len(self.seeds) * (1 if self.shares_seeds else int(settings))

    def points(self, chosen: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The distinct settings to try: the search, on top of each of the `chosen` ones."""
        if self.random and self.budget is None:
            raise ValueError("random needs a number of settings to try; add `budget: 16`")
        searched = grid_points(self.grid) if self.grid or not self.random else []
        if self.random and self.budget:
            searched += random_points(self.random, min(self.budget, MOST_SETTINGS))
        distinct: dict[str, dict[str, Any]] = {}
        for first, second in product(chosen, searched):
            distinct.setdefault(repr(sorted((self.fixed | first | second).items())), first | second)
        return list(distinct.values())

    def seeds_for_each_of(self, points: int) -> tuple[int, ...]:
        if not self.shares_seeds:
            return tuple(self.seeds)
        if len(self.seeds) < points:
            raise ValueError(f"seeds.total is {len(self.seeds)}; {points} settings need {points}")
        return tuple(self.seeds[: len(self.seeds) // points])


def read_sweep(path: Path) -> list[Trial]:
    try:
        refuse_repeated_keys(yaml.compose(text := path.read_text(encoding="utf-8-sig")))
        return expand(load_yaml(text), path.parent)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from None


def expand(sweep: Any, folder: Path) -> list[Trial]:
    """The trials of a parsed sweep file, whose own files are looked for in `folder` first."""
    if isinstance(sweep, dict) and sweep.keys() & {"model", "trainer"}:
        raise ValueError("this is a fit's config; a sweep file names one: `config: mine.yaml`")
    base = dict(_mapping(sweep, "the sweep", (*VARIANT_KEYS, "axes", "tuned")))
    axes = _axes(base.pop("axes", None))
    tuned = _tuned(folder / str(base.pop("tuned"))) if "tuned" in base else None
    _require_at_most(math.prod(map(len, axes.values())), MOST_RUNS, "the axes make", "cells")
    cells, runs = [], 0
    for names in product(*axes.values()):
        labels = dict(zip(axes, names, strict=True))
        cell = _Cell()
        _apply(cell, base, "", folder)
        for axis, name in labels.items():
            _apply(cell, axes[axis][name], f"axes.{axis}.{name}.", folder)
        if not cell.configs:
            raise ValueError(f"{labels or 'the sweep'} has no config; add `config: blocking_maze`")
        chosen = [{}] if tuned is None else _tuned_settings(tuned, labels)
        settings, more = cell.size(len(chosen))
        _require_at_most(settings, MOST_SETTINGS, f"{labels or 'the sweep'} has", "settings")
        cells.append((labels, cell, chosen))
        runs += more
    _require_at_most(runs, MOST_RUNS, "the sweep has", "runs")
    trials = []
    for labels, cell, chosen in cells:
        points = cell.points(chosen)
        rest = cell.seeds_for_each_of(len(points)), cell.cost, cell.step_limit, folder
        trials += [Trial(labels, tuple(cell.configs), cell.fixed, p, *rest) for p in points]
    return trials


def _require_at_most(count: int, limit: int, subject: str, unit: str) -> None:
    if count > limit:
        raise ValueError(
            f"{subject} {count:,} {unit}, and the limit is {limit:,}; use fewer seeds or values, "
            "or `random` with a `budget` in place of a large grid"
        )


def spell(value: Any) -> str:
    """A setting's value as a table holds it, in a form that `load_yaml` reads back."""
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value)


def _axes(axes: Any) -> dict[str, dict[str, Any]]:
    checked = {}
    for axis, variants in _mapping(axes, "axes").items():
        if is_setting(axis) or axis in COLUMNS:
            raise ValueError(f"an axis is named {axis!r}; use no dot and none of {COLUMNS}")
        named = _mapping(variants, f"axes.{axis}")
        if not named:
            raise ValueError(f"axes.{axis} is empty; add a variant such as `per: {{config: ...}}`")
        checked[axis] = {
            name: _mapping(variant, f"axes.{axis}.{name}", VARIANT_KEYS)
            for name, variant in named.items()
        }
    return checked


def _apply(cell: _Cell, variant: dict[str, Any], prefix: str, folder: Path) -> None:
    # `set` comes first: it ends a search that an earlier variant began, not one of its own.
    for key, value in sorted(variant.items(), key=lambda item: item[0] != "set"):
        match key, value:
            case "config", str() | [str(), *_]:
                names = [value] if isinstance(value, str) else map(str, value)
                cell.configs += [str(folder / n) if (folder / n).is_file() else n for n in names]
            case "config", _:
                raise ValueError(f"{prefix}config is {value!r}; give a config or a list of them")
            case "seeds", _:
                cell.seeds = _seeds(value, prefix + key)
                cell.shares_seeds = isinstance(value, dict) and "total" in value
            case "budget" | "step_limit", int() if value > 0:
                setattr(cell, key, value)
            case "cost", int() | float() if 0 < value < float("inf"):
                cell.cost *= value
            case "budget" | "step_limit" | "cost", _:
                kind = "number" if key == "cost" else "whole number"
                raise ValueError(f"{prefix}{key} is {value!r}; give a {kind} above 0")
            case _:
                for setting, choices in _mapping(value, prefix + key).items():
                    _check_setting(key, setting, choices, f"{prefix}{key}.{setting}")
                    if key == "set":
                        cell.grid.pop(setting, None)
                        cell.random.pop(setting, None)
                    getattr(cell, "fixed" if key == "set" else key)[setting] = choices


def _check_setting(section: str, setting: str, choices: Any, where: str) -> None:
    if not is_setting(setting):
        raise ValueError(f"{where} is no setting; give its full path, such as model.lr")
    if setting.removeprefix("model.") in SEEDING:
        raise ValueError(f"{where} is the sweep's to choose; use `seeds` instead")
    if section == "random":
        check_choices(choices, where)
    if section == "grid" and not (isinstance(choices, list) and choices):
        raise ValueError(f"{where} is {choices!r}; give a list of values, such as [0.25, 0.5]")


def _seeds(seeds: Any, where: str) -> Sequence[int]:
    match seeds:
        case int(count) if 0 < count <= sys.maxsize:
            return range(count)
        case {"first": int(first), "count": int(count)} | {
            "first": int(first),
            "total": int(count),
        } if first >= 0 and 0 < count <= sys.maxsize and len(seeds) == 2:
            return range(first, first + count)
        case [_, *_] if all(isinstance(seed, int) and seed >= 0 for seed in seeds):
            return tuple(dict.fromkeys(seeds))
    raise ValueError(
        f"{where} is {seeds!r}; give a count, a list of whole numbers from 0 up, "
        "{first: 100, count: 10} or {first: 100, total: 80}"
    )


def _tuned(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise ValueError(f"tuned is {path}, which is no file; give a report's best.csv")
    tuned = read_csv(path)
    if "diverged" in tuned:
        raise ValueError(f"tuned is {path}, which scores every setting; give the report's best.csv")
    if not any(map(is_setting, tuned.columns)):
        raise ValueError(
            f"tuned has the columns {list(tuned.columns)}; "
            "give comma-separated axes and settings, such as agent,model.lr"
        )
    return tuned


def _tuned_settings(tuned: pd.DataFrame, labels: dict[str, str]) -> list[dict[str, Any]]:
    """The settings in each row of `tuned` that agrees with `labels` on the axes it has."""
    axes = {axis.lower(): name for axis, name in labels.items()}
    rows = [
        row
        for row in tuned.to_dict("records")
        if all(axes.get(column.lower(), text) == text for column, text in row.items())
    ]
    if not rows:
        raise ValueError(f"tuned has no row for {labels}; it needs one or more")
    return [{k: _tuned_value(t) for k, t in row.items() if is_setting(k) and t} for row in rows]


def _tuned_value(text: str) -> Any:
    if text.startswith("#"):  # A spreadsheet's #N/A would be a comment, and so None.
        return text
    # pandas writes the whole numbers of a column with gaps as 5000.0.
    return load_yaml(text.removesuffix(".0") if text[0].isdigit() else text)


def _mapping(value: Any, where: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{where} is {value!r}; give `name: value` pairs")
    for key in value:
        if isinstance(key, bool) or key is None:
            raise ValueError(f"{where} has a name that YAML reads as {key}; put it in quotes")
        if keys and key not in keys:
            raise ValueError(f"{where} has the key {key!r}; the keys are {', '.join(keys)}")
    return {str(key): item for key, item in value.items()}
