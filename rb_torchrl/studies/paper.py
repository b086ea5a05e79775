"""The paper's tables, claims and figures, from the sweeps in `configs/paper`."""

from pathlib import Path

import numpy as np
import pandas as pd

from rb_torchrl.atomic import replacing
from rb_torchrl.shipped import config_folder
from rb_torchrl.studies.figures import Panels, plot_curves, plot_sensitivity
from rb_torchrl.studies.files import markdown, read_csv, write_csv
from rb_torchrl.studies.report import panels_of, with_interval
from rb_torchrl.studies.results import FLAGS
from rb_torchrl.studies.statistics import (
    fill_unplayed,
    interval,
    ratio_of_means,
    run_means,
    summarise,
)

CHANGE = 150
TIME_LIMIT = 1000
PHASES = ("overall", "before", "after")
AGENTS = {
    "online": "Online",
    "uniform": "Uniform",
    "cer": "CER",
    "per": "PER",
    "recency": "Recency PER",
}
MAZES = {"maze-50": "Capacity 50", "maze-10k": "Capacity 10,000", "maze-50k": "Capacity 50,000"}
WALKS = {"walk-decaying": "Decaying epsilon", "walk-constant": "Constant epsilon"}
RIVALS = ("online", "uniform", "cer", "per")
# The ratios of two cells' mean steps that test each claim: (phase, (task, agent), (task, agent)).
CLAIMS = {
    "After the change: capacity 50,000 over capacity 50": {
        agent: ("after", ("maze-50k", agent), ("maze-50", agent)) for agent in list(AGENTS)[1:]
    },
    "After the change, at capacity 50,000: Recency PER over each rival": {
        agent: ("after", ("maze-50k", "recency"), ("maze-50k", agent)) for agent in RIVALS
    },
    "Constant epsilon: Recency PER over each rival": {
        agent: ("overall", ("walk-constant", "recency"), ("walk-constant", agent))
        for agent in RIVALS
    },
}


def write_paper(episodes: pd.DataFrame, out: Path) -> str:
    """Write the tables and figures into `out`, and return the tables.

    The step-size plots show the committed runs of `step_sizes.yaml`.
    """
    folder = config_folder() / "paper"
    published = read_csv(folder / "published.csv", PHASES).set_index(["task", "agent"])
    by_step_size = read_csv(folder / "step_sizes.csv", ["overall"])
    by_step_size = by_step_size.assign(**{flag: by_step_size[flag] == "True" for flag in FLAGS})
    step_sizes = summarise(by_step_size)

    episodes = fill_unplayed(episodes, "steps", TIME_LIMIT)
    in_maze = episodes["task"].isin(MAZES)
    mazes, walks = (
        run_means(episodes[in_maze], "steps", CHANGE),
        run_means(episodes[~in_maze], "steps"),
    )
    summary = pd.concat([summarise(mazes), summarise(walks)])
    summary["paper"] = [published.at[(r.task, r.agent), r.phase] for r in summary.itertuples()]
    write_csv(summary.round(2), out / "tables.csv")

    tables = {
        "Table 1: Blocking Maze": _table(summary, MAZES, "overall"),
        "Table 1: before the change": _table(summary, MAZES, "before"),
        "Table 1: after the change": _table(summary, MAZES, "after"),
        "Table 2: Random Walk": _table(summary, WALKS, "overall"),
        "Ratios of mean steps": _claims(pd.concat([mazes, walks]), published),
        "Mean steps over all eight step sizes": _over_step_sizes(by_step_size),
    }
    text = (
        "Mean steps per episode [95% bootstrap interval], then the paper's figure in parentheses. "
        f"{mazes['diverged'].sum() + walks['diverged'].sum()} runs diverged.\n"
    ) + "".join(f"\n## {title}\n\n{markdown(table)}" for title, table in tables.items())
    with replacing(out / "tables.md") as scratch:
        scratch.write_text(text, encoding="utf-8")

    plot_curves(_panels(episodes, MAZES), "steps", out / "paper-maze-curves.png", CHANGE)
    plot_curves(_panels(episodes, WALKS), "steps", out / "paper-walk-curves.png")
    for name, tasks in (("maze", MAZES), ("walk", WALKS)):
        path = out / f"paper-{name}-step-sizes.png"
        plot_sensitivity(_panels(step_sizes, tasks), "steps", "model.lr", "Step size", path)
    return text


def _table(summary: pd.DataFrame, tasks: dict[str, str], phase: str) -> pd.DataFrame:
    rows = summary[summary["task"].isin(tasks) & (summary["phase"] == phase)]
    cells = [
        f"{with_interval(mean, low, high)} ({paper:.1f})"
        for mean, low, high, paper in rows[["mean", "mean_low", "mean_high", "paper"]].to_numpy()
    ]
    return _by_agent(rows.assign(cell=cells), tasks)


def _claims(runs: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    cells = dict(list(runs.groupby(["task", "agent"])))
    table = pd.DataFrame("", index=pd.Index(CLAIMS, name="Ratio"), columns=list(AGENTS))
    for claim, ratios in CLAIMS.items():
        for agent, (phase, *pair) in ratios.items():
            if all(cell in cells for cell in pair):  # the quick study leaves some out
                samples = [cells[cell][phase].to_numpy() for cell in pair]
                ours = with_interval(*interval(*samples, statistic=ratio_of_means))
                top, bottom = published.loc[pair, phase]
                table.at[claim, agent] = f"{ours} ({top / bottom:.2f})"
    return table.rename(columns=AGENTS).reset_index()


def _over_step_sizes(by_step_size: pd.DataFrame) -> pd.DataFrame:
    """What a user gets who picks one of the step sizes blindly, with each one's runs resampled."""

    def grand_mean(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([sample.mean(axis) for sample in samples], axis=0)

    rows = []
    for (task, agent), runs in by_step_size.groupby(["task", "agent"]):
        samples = [steps.to_numpy() for _, steps in runs.groupby("model.lr")["overall"]]
        cell = with_interval(*interval(*samples, statistic=grand_mean))
        rows.append({"task": task, "agent": agent, "cell": cell})
    return _by_agent(pd.DataFrame(rows), MAZES | WALKS)


def _by_agent(rows: pd.DataFrame, tasks: dict[str, str]) -> pd.DataFrame:
    table = rows.pivot(index="agent", columns="task", values="cell")
    table = table.loc[list(AGENTS), [task for task in tasks if task in table]]
    return table.rename(index=AGENTS, columns=tasks).rename_axis("Agent").reset_index()


def _panels(table: pd.DataFrame, tasks: dict[str, str]) -> Panels:
    rows = table[table["task"].isin(tasks)]
    named = rows.assign(task=rows["task"].map(tasks), agent=rows["agent"].map(AGENTS))
    return panels_of(named, ["task", "agent"])
