"""Tables and plots from any episodes."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from rb_torchrl.atomic import replacing
from rb_torchrl.studies.figures import Panels, plot_curves, plot_sensitivity
from rb_torchrl.studies.files import markdown, write_csv
from rb_torchrl.studies.results import condition_columns, is_setting
from rb_torchrl.studies.statistics import (
    LOWER_IS_BETTER,
    best_rows,
    fill_unplayed,
    grouped,
    run_means,
    summarise,
)

MOST_LINES = 16


def write_report(
    episodes: pd.DataFrame,
    out: Path,
    metric: str = "steps",
    change: int | None = None,
    diverged_as: float | None = None,
    top: int = 1,
) -> str:
    """Write the report on `episodes` into `out`, and return the table of each cell's best."""
    episodes = fill_unplayed(episodes, metric, diverged_as)
    runs = run_means(episodes, metric, change)
    summary = summarise(runs)
    conditions = condition_columns(episodes)
    settings = [name for name in conditions if is_setting(name)]
    labels = [name for name in conditions if not is_setting(name)]
    best = best_rows(summary, labels, metric)

    if out.is_file():
        raise ValueError(f"--out is {out}, which is a file; give a folder")
    out.mkdir(parents=True, exist_ok=True)
    write_csv(runs, out / "runs.csv")
    write_csv(summary, out / "summary.csv")
    headline = markdown(_readable(_matching(summary, best, conditions), conditions))
    text = (
        f"# {metric.capitalize()} per episode\n\n"
        f"{'Lower' if LOWER_IS_BETTER[metric] else 'Higher'} is better. IQM is the interquartile "
        "mean over runs, and brackets hold 95% bootstrap intervals. Stopped runs are included.\n\n"
    )
    if len(best) < (summary["phase"] == "overall").sum():
        write_csv(best_rows(summary, labels, metric, top)[conditions], out / "best.csv")
        text += (
            "## Best settings\n\nThese were chosen on the runs that score them, which flatters "
            f"them.\n\n{headline}\n## All settings\n\n"
        )
    with replacing(out / "summary.md") as scratch:
        scratch.write_text(text + markdown(_readable(summary, conditions)), encoding="utf-8")

    shown = _leaders(best, labels, metric)
    curves = panels_of(_matching(episodes, shown, conditions), labels)
    plot_curves(curves, metric, out / "curves.png", change)
    for setting in settings:
        tried = _matching(summary[summary[setting] != ""], shown, labels)
        if any(cell[setting].nunique() > 1 for _, cell in grouped(tried, labels)):
            panels = panels_of(best_rows(tried, [*labels, setting], metric), labels)
            path = out / f"sensitivity-{re.sub(r'[^A-Za-z0-9_.]', '-', setting)}.png"
            plot_sensitivity(panels, metric, setting, setting, path)
    return headline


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
