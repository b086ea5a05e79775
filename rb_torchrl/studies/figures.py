"""Learning curves and sensitivity plots: panels of lines with 95% bands."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from rb_torchrl.atomic import replacing
from rb_torchrl.studies.statistics import interval

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#555555", "#E69F00", "#009E73", "#0072B2", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are the user's text
}
CURVE_POINTS = 60
MOST_TICKS = 12
Panels = Mapping[str, Mapping[str, pd.DataFrame]]  # title -> name of a line -> its rows


def plot_curves(panels: Panels, metric: str, path: Path, change: int | None = None) -> None:
    """Each line is the mean over runs of its episodes, taken a few episodes at a time."""
    with _figure(panels, metric, "Episode", path) as lines:
        for axes, episodes, style in lines:
            width = math.ceil(episodes["episode"].max() / CURVE_POINTS)
            # Bins are laid out from the change, so that none straddles it.
            bins = (episodes["episode"] - 1 - (change or 0)) // width
            by_run = episodes.groupby([bins, "run"])[metric].mean().unstack()
            middles = episodes["episode"].groupby(bins).mean().to_numpy()
            _band(axes, middles, *interval(by_run.to_numpy()), **style)
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
            if change is not None and len(axes.lines) == 1:
                axes.axvline(change + 0.5, color="0.6", linestyle=":", linewidth=1)


def plot_sensitivity(panels: Panels, metric: str, setting: str, name: str, path: Path) -> None:
    """Each line is rows of a summary, one for each value of `setting`.

    A point is hollow if a step limit stopped any of its runs.
    """
    tried = pd.concat(rows[setting] for lines in panels.values() for rows in lines.values())
    values = tried.drop_duplicates().sort_values(key=lambda v: pd.to_numeric(v, errors="coerce"))
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float)
    # Words have no scale, and a grid that starts at 0 seldom has a linear one.
    by_rank = np.isnan(numbers).any() or (numbers[0] == 0 and len(values) <= MOST_TICKS)
    logarithmic = not by_rank and 0 < 8 * numbers[0] <= numbers[-1]
    spots = np.arange(len(values)) if by_rank else numbers
    places = dict(zip(values, spots, strict=True))
    gaps = np.diff(np.log(spots) if logarithmic else spots)
    ticks = [text if np.isnan(n) else f"{n:g}" for text, n in zip(values, numbers, strict=True)]
    with _figure(panels, metric, name, path) as lines:
        for axes, rows, style in lines:
            rows = rows.assign(place=rows[setting].map(places)).sort_values("place")
            columns = rows[["place", "mean", "mean_low", "mean_high"]].to_numpy(float).T
            _band(axes, *columns, marker="o", markersize=4, **style)
            x, y = columns[:2, rows["cut_short"] > 0]
            axes.scatter(x, y, s=7, color="white", linewidths=0, zorder=3)
            if logarithmic:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
                axes.xaxis.set_minor_formatter(NullFormatter())
            if by_rank or (gaps * MOST_TICKS >= gaps.sum()).all():
                axes.set_xticks(spots, ticks, rotation=40, ha="right")
                axes.set_xticks([], minor=True)
            elif logarithmic and numbers[-1] < 1000 * numbers[0]:
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))


def _band(axes: Axes, x: np.ndarray, *estimates: np.ndarray, **style: object) -> None:
    mean, low, high = estimates
    (line,) = axes.plot(x, mean, linewidth=1.4, **style)  # type: ignore[arg-type]
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


@contextmanager
def _figure(
    panels: Panels, metric: str, x_name: str, path: Path
) -> Iterator[Sequence[tuple[Axes, pd.DataFrame, dict]]]:
    """Yields each line's axes, rows and style; then labels the figure and saves it."""
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        legend_columns = max(1, min(len(names), 45 * max(columns, 2) // (max(map(len, names)) + 6)))
        height = 2.9 * rows + 0.25 * math.ceil(len(names) / legend_columns)
        figure = Figure((max(3.5 * columns, 6.5), height), layout="constrained")
        titles = (textwrap.fill(title, 36) for title in panels)
        grid = [figure.add_subplot(rows, columns, n + 1, title=t) for n, t in enumerate(titles)]
        yield [
            (axes, table, _style(names.index(name)) | {"label": f" {name}"})
            for axes, lines in zip(grid, panels.values(), strict=True)
            for name, table in lines.items()
        ]
        for axes in grid:
            axes.set_xlabel(x_name)
            _scale_y(axes, metric)
        for axes in grid[::columns]:
            axes.set_ylabel(f"{metric.capitalize()} per episode")
        drawn = {line.get_label(): line for axes in grid for line in axes.lines}
        if any(names):
            handles = [drawn[f" {name}"] for name in names]
            figure.legend(handles=handles, loc="outside lower center", ncols=legend_columns)
        with replacing(path) as scratch:
            figure.savefig(scratch, dpi=160)


def _style(index: int) -> dict:
    dashes, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[dashes % len(DASHES)]}


def _scale_y(axes: Axes, metric: str) -> None:
    if metric == "steps" and axes.dataLim.ymax > 5 * axes.dataLim.ymin:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
