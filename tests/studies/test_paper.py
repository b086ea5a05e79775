from collections import Counter

import pandas as pd
import pytest

from rb_torchrl.agent.config import load_config
from rb_torchrl.shipped import find_sweep
from rb_torchrl.studies.paper import write_paper
from rb_torchrl.studies.sweep_file import read_sweep

ROUNDS = {"refining": ["refining_maze", "refining_walk"], "finals": ["finals", "refined_finals"]}


def trials(name):
    """Those of a sweep, or of the sweeps that make up a round."""
    return [t for file in ROUNDS.get(name, [name]) for t in read_sweep(find_sweep(f"paper/{file}"))]


def runs_by_cell(name):
    return Counter(tuple(t.labels.values()) for t in trials(name) for _ in t.seeds)


def test_the_tables_have_the_papers_runs_and_the_tuning_is_fair():
    tables = runs_by_cell("tables")
    assert len(tables) == 25
    assert all(count == (50 if "maze" in task else 25) for (task, _), count in tables.items())
    for name in ("tuning", "refining", "finals", "step_sizes"):
        budgets = runs_by_cell(name)
        assert budgets == Counter({cell: budgets[cell[0], "recency"] for cell in tables})
    rounds = ("tuning", "refining", "finals", "tables")
    seeds = [{seed for trial in trials(name) for seed in trial.seeds} for name in rounds]
    assert len(set().union(*seeds)) == sum(map(len, seeds))


def test_the_tables_use_settings_from_the_last_round():
    finalists = [(trial.labels, trial.searched) for trial in trials("finals")]
    assert all((trial.labels, trial.searched) in finalists for trial in trials("tables"))


@pytest.mark.parametrize("task", ["blocking_maze", "random_walk"])
def test_our_best_agents_keep_the_papers_task_and_budget(task):
    paper, best = (load_config(name) for name in (task, f"{task}_best"))
    assert best["trainer"] == paper["trainer"]
    schedule = "epsilon", "epsilon_decay", "min_epsilon"
    for name in ("env", "capacity", "batch_size", "replay_period", "gamma", *schedule):
        assert best["model"][name] == paper["model"][name]


@pytest.mark.parametrize("name", ["tables", "quick"])
def test_tables_and_claims_come_from_the_right_cells(tmp_path, name):
    rows = [
        trial.labels | {"seed": seed, "diverged": False, "run": 2 * n + seed, "episode": episode}
        for n, trial in enumerate(trials(name))
        for seed in (0, 1)
        for episode in (150, 151)
    ]
    episodes = pd.DataFrame(rows).assign(steps=20.0)
    episodes.loc[episodes.eval("task == 'maze-50k' & agent == 'per' & episode > 150"), "steps"] = 80
    text = write_paper(episodes, tmp_path)
    for cell in ("50.0 [50.0, 50.0] (248.4)", "80.0 [80.0, 80.0] (447.6)", "0.250] (0.20)"):
        assert cell in text
    assert ("4.00 [4.00, 4.00] (8.08)" in text) == (name == "tables")
    assert len(list(tmp_path.glob("paper-*.png"))) == 4
