"""Means, interquartile means and bootstrap intervals. The run is the unit that is resampled."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from rb_torchrl.studies.results import FLAGS, LOWER_IS_BETTER, condition_columns

RESAMPLES = 2000


def by_metric(episodes: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The episodes that steps should score, and those that return should, as the runs recorded."""
    runs = episodes.drop_duplicates("run").set_index("run")
    metrics = runs["scored_by"].copy()

    def episodes_of(chosen: pd.Index) -> pd.DataFrame:
        return episodes if len(chosen) == len(runs) else episodes[episodes["run"].isin(chosen)]

    for _, source in grouped(runs[metrics == ""], ["source"] * ("source" in runs)):
        metrics[source.index] = fitting_metric(episodes_of(source.index))
    # Where a goal pays 1 and only a timeout misses it, the return cannot tell fast from slow.
    by_return = runs.index[runs["scored_by"] == "return"]
    if (paid := episodes_of(by_return))["return"].dropna().isin([0, 1]).all():
        metrics[by_return] = fitting_metric(paid)
    parts = {metric: runs.index[metrics == metric] for metric in LOWER_IS_BETTER}
    return {metric: episodes_of(part) for metric, part in parts.items() if len(part)}


def fitting_metric(episodes: pd.DataFrame) -> str:
    """For episodes that name none: "steps" if a higher return never took longer, else "return"."""
    steps = episodes.groupby("return")["steps"].agg(["min", "max"])
    race = (steps["max"].to_numpy()[1:] <= steps["min"].to_numpy()[:-1]).all()
    if steps["min"].min() == steps["max"].max():  # Steps tell nothing, so returns should.
        race = len(steps) == 1
    elif len(steps) == 1:  # Ending sooner is better only if the end is paid for.
        race = steps.index[0] > 0
    return "steps" if race else "return"


def fill_unplayed(episodes: pd.DataFrame, metric: str, value: float | None = None) -> pd.DataFrame:
    """Score the episodes that stopped runs never played.

    After divergence they count as `value`, by default the worst episode played. After a step
    limit, which the new column `cut_short` marks, they count as the run's own mean.
    """
    if value is None:
        value = episodes[metric].max() if LOWER_IS_BETTER[metric] else episodes[metric].min()
    unplayed = episodes[metric].isna().groupby(episodes["run"]).transform("any")
    own_mean = episodes.groupby("run")[metric].transform("mean")
    scores = episodes[metric].fillna(own_mean.mask(episodes["diverged"], value))
    return episodes.assign(**{metric: scores}, cut_short=unplayed & ~episodes["diverged"])


def run_means(episodes: pd.DataFrame, metric: str, change: int | None = None) -> pd.DataFrame:
    """One row for each run: its mean `overall`, and `before` and `after` episode `change` ends."""
    runs = episodes.drop_duplicates("run").set_index("run")
    runs = runs[[*condition_columns(episodes), "seed", *FLAGS]]
    phases = {"overall": episodes}
    if change is not None:
        early = episodes["episode"] <= change
        phases |= {"before": episodes[early], "after": episodes[~early]}
    return runs.assign(
        **{name: rows.groupby("run")[metric].mean() for name, rows in phases.items()}
    )


def interval(
    *samples: np.ndarray, statistic: Callable[..., np.ndarray] = np.mean
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`statistic` of independent samples along their last axis, and its 95% percentile interval.

    One run says nothing of the spread, so its interval is NaN.
    """
    estimate = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:
        return estimate, estimate * np.nan, estimate * np.nan
    batch = max(1, 2**22 // max(sample.size for sample in samples))
    options = {"n_resamples": RESAMPLES, "batch": batch, "method": "percentile", "rng": 0}
    # Raised for a sample with a gap, such as an episode that only some runs reached.
    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        low, high = stats.bootstrap(samples, statistic, axis=-1, **options).confidence_interval
    return estimate, low, high


def interquartile_mean(sample: np.ndarray, axis: int) -> np.ndarray:
    """As `scipy.stats.trim_mean(sample, 0.25)`, whose partition is slower than a sort."""
    ordered = np.moveaxis(np.sort(sample, axis), axis, -1)
    cut = (count := ordered.shape[-1]) // 4
    return np.where(np.isnan(ordered[..., -1]), np.nan, ordered[..., cut : count - cut].mean(-1))


def ratio_of_means(top: np.ndarray, bottom: np.ndarray, axis: int) -> np.ndarray:
    return top.mean(axis) / bottom.mean(axis)


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """From `run_means`, one row for each condition and phase."""
    phases = [phase for phase in ("overall", "before", "after") if phase in runs]
    conditions = condition_columns(runs.drop(columns=phases))
    columns = {name: runs[name].to_numpy() for name in runs}
    numbers = runs.groupby(conditions, sort=False).ngroup() if conditions else np.zeros(len(runs))
    rows, samples = [], []
    for group in runs.groupby(np.asarray(numbers)).indices.values():
        condition = {name: columns[name][group[0]] for name in conditions}
        counts = {"runs": len(group), **{flag: int(columns[flag][group].sum()) for flag in FLAGS}}
        for phase in phases:
            rows.append({**condition, "phase": phase, **counts})
            samples.append(columns[phase][group])
    summary = pd.DataFrame(rows)
    # Samples of one size share a call: a sweep can have a thousand conditions.
    for _, alike in summary.groupby("runs"):
        stacked = np.stack([samples[row] for row in alike.index])
        for name, statistic in (("mean", np.mean), ("iqm", interquartile_mean)):
            figures = [name, f"{name}_low", f"{name}_high"]
            summary.loc[alike.index, figures] = np.stack(interval(stacked, statistic=statistic), 1)
    return summary


def best_rows(
    summary: pd.DataFrame, within: Sequence[str], metric: str, count: int = 1
) -> pd.DataFrame:
    """The `count` rows with the best overall means among those that agree on `within`."""
    overall = summary[summary["phase"] == "overall"]
    ranked = overall.sort_values("mean", ascending=LOWER_IS_BETTER[metric], kind="stable")
    return (ranked.groupby(list(within)) if within else ranked).head(count).sort_index()


def grouped(table: pd.DataFrame, columns: Sequence[str]) -> list[tuple[dict, pd.DataFrame]]:
    """The groups of `table` in order of appearance; with no columns, the whole of it."""
    if not columns:
        return [({}, table)]
    groups = table.groupby(list(columns), sort=False)
    return [(dict(zip(columns, values, strict=True)), group) for values, group in groups]
