"""Tables and plots from any episodes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from rb_torchrl.atomic import replacing
from rb_torchrl.studies.figures import Panels, plot_curves, plot_sensitivity
from rb_torchrl.studies.files import markdown, plain, write_csv
from rb_torchrl.studies.results import LOWER_IS_BETTER, condition_columns, is_setting
from rb_torchrl.studies.statistics import (
    best_rows,
    by_metric,
    fill_unplayed,
    grouped,
    run_means,
    summarise,
)

MOST_LINES = 16
# What one report writes and the next may not.
OPTIONAL_FILES = ("best.csv", "curves-return.png", "sensitivity-*.png")
ONLY_THE_BEST = "\nThese are the best settings, which luck flatters. summary.md has all of them.\n"


class Section(NamedTuple):
    """The runs that one metric scores."""

    metric: str
    episodes: pd.DataFrame
    runs: pd.DataFrame
    summary: pd.DataFrame
    labels: list[str]
    conditions: list[str]

    def best(self, count: int = 1) -> pd.DataFrame:
        return best_rows(self.summary, self.labels, self.metric, count)

    @property
    def searched(self) -> bool:
        """Whether any cell has more than one setting."""
        return len(self.best()) < int((self.summary["phase"] == "overall").sum())

    @property
    def headline(self) -> str:
        best = _matching(self.summary, self.best(), self.conditions)
        return markdown(_readable(best, self.conditions))

    @property
    def title(self) -> str:
        better = "lower" if LOWER_IS_BETTER[self.metric] else "higher"
        return f"{self.metric.capitalize()} per episode: {better} is better"


def write_report(
    episodes: pd.DataFrame,
    out: Path,
    metric: str | None = None,
    change: int | None = None,
    diverged_as: float | None = None,
    top: int = 1,
) -> str:
    """Write the report on `episodes` into `out`, and return the table of each cell's best.

    Without a `metric`, each run is scored by its task's own.
    """
    if out.is_file():
        raise ValueError(f"--out is {out}, which is a file; give a folder")
    first, last = episodes["episode"].agg(["min", "max"])
    if change is not None and not first <= change < last:
        raise ValueError(f"--change is {change}; give an episode from {first} to {last - 1}")
    parts = by_metric(episodes) if metric is None else {metric: episodes}
    if diverged_as is not None and len(parts) > 1:
        raise ValueError(f"--diverged-as is {diverged_as:g}; add --metric steps or --metric return")
    sections = [_section(part, name, change, diverged_as) for name, part in parts.items()]

    if (out / "summary.md").exists():  # So the folder holds an earlier report.
        for old in [path for pattern in OPTIONAL_FILES for path in out.glob(pattern)]:
            old.unlink()
    with replacing(out / "summary.md") as scratch:
        scratch.write_text(_text(sections, episodes.attrs.get("notes", [])), encoding="utf-8")
    write_csv(pd.concat(s.runs.assign(scored_by=s.metric) for s in sections), out / "runs.csv")
    summary = pd.concat(s.summary.assign(scored_by=s.metric) for s in sections)
    write_csv(summary, out / "summary.csv")
    if any(section.searched for section in sections):
        write_csv(pd.concat(s.best(top)[s.conditions] for s in sections), out / "best.csv")
    for position, section in enumerate(sections):
        _plot(section, out, f"-{section.metric}" * position, change)
    return "\n".join(f"{s.title}\n\n{s.headline}{ONLY_THE_BEST * s.searched}" for s in sections)


def _section(
    episodes: pd.DataFrame, metric: str, change: int | None, diverged_as: float | None
) -> Section:
    conditions = condition_columns(episodes)
    labels = [name for name in conditions if not is_setting(name)]
    episodes = fill_unplayed(episodes, metric, diverged_as)
    runs = run_means(episodes, metric, change)
    return Section(metric, episodes, runs, summarise(runs), labels, conditions)


def _text(sections: list[Section], notes: list[str]) -> str:
    text = "".join(f"**Note:** {plain(note)}\n\n" for note in notes)
    for section in sections:
        text += (
            f"# {section.title}\n\nIQM is the interquartile mean over runs, and brackets hold 95% "
            "bootstrap intervals. Stopped runs are included.\n\n"
        )
        if section.searched:
            text += (
                "## Best settings\n\nThese were chosen on the runs that score them, which flatters "
                f"them.\n\n{section.headline}\n## All settings\n\n"
            )
        text += markdown(_readable(section.summary, section.conditions)) + "\n"
    return text


def _plot(section: Section, out: Path, suffix: str, change: int | None) -> None:
    metric, episodes, runs, summary, labels, conditions = section
    shown = _leaders(section.best(), labels, metric)
    chosen = _matching(runs.reset_index(), shown, conditions)["run"]
    curves = panels_of(episodes[episodes["run"].isin(chosen)], labels)
    plot_curves(curves, metric, out / f"curves{suffix}.png", change)
    for setting in filter(is_setting, conditions):
        tried = _matching(summary[summary[setting] != ""], shown, labels)
        if any(cell[setting].nunique() > 1 for _, cell in grouped(tried, labels)):
            panels = panels_of(best_rows(tried, [*labels, setting], metric), labels)
            path = out / f"sensitivity-{re.sub(r'[^A-Za-z0-9_.]', '-', setting)}{suffix}.png"
            plot_sensitivity(panels, metric, setting, setting, path)


def panels_of(table: pd.DataFrame, labels: list[str]) -> Panels:
    """A line for each value of the last label, in a panel for each choice of the others."""
    panels: dict[str, dict[str, pd.DataFrame]] = {}
    for cell, rows in grouped(table, labels):
        # Sources differ in their labels. A fit has only its name, so fits share a panel.
        *title, name = list(filter(None, cell.values())) or [""]
        panels.setdefault(", ".join(title), {})[name] = rows
    return panels


def with_interval(*figures: Any) -> str:
    """An estimate and its bounds as text, such as "45.1 [43.0, 47.9]"."""
    estimate, low, high = map(float, figures)
    digits = 1 if abs(estimate) >= 10 else 2 if abs(estimate) >= 1 else 3
    if pd.isna(low):
        return "" if pd.isna(estimate) else f"{estimate:.{digits}f}"
    return f"{estimate:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def _leaders(best: pd.DataFrame, labels: list[str], metric: str) -> pd.DataFrame:
    """As many of each panel's best rows as a legend can name."""
    ranked = best.sort_values("mean", ascending=LOWER_IS_BETTER[metric], kind="stable")
    panels = panels_of(ranked, labels).values()
    return pd.concat(row for lines in panels for row in list(lines.values())[:MOST_LINES])


def _matching(table: pd.DataFrame, chosen: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    return table.merge(chosen[columns], on=columns) if columns else table


def _readable(summary: pd.DataFrame, conditions: list[str]) -> pd.DataFrame:
    """One row for each condition, with its phases side by side."""
    counts = ["runs", "diverged", *["cut_short"] * int(summary["cut_short"].any())]
    table = summary.loc[summary["phase"] == "overall", [*conditions, *counts]]
    for phase, rows in summary.groupby("phase", sort=False):
        for column, title in (("mean", "mean"), ("iqm", "IQM")):
            figures = rows[[column, f"{column}_low", f"{column}_high"]].to_numpy()
            name = title if phase == "overall" else f"{title} {phase}"
            table = table.assign(**{name: [with_interval(*row) for row in figures]})
    return table
