from collections import Counter

import pandas as pd
import pytest

from rb_torchrl.shipped import find_sweep
from rb_torchrl.studies.files import read_csv
from rb_torchrl.studies.paper import write_paper
from rb_torchrl.studies.plan import resolve
from rb_torchrl.studies.sweep_file import read_sweep


def trials(name):
    return read_sweep(find_sweep(f"paper/{name}"))


def runs_by_cell(name):
    return Counter(tuple(t.labels.values()) for t in trials(name) for _ in t.seeds)


def test_the_tables_have_the_papers_runs_and_the_tuning_is_fair():
    tables, tuning = runs_by_cell("tables"), runs_by_cell("tuning")
    assert len(tables) == 25
    assert all(count == (50 if "maze" in task else 25) for (task, _), count in tables.items())
    assert tuning == dict.fromkeys(tables, 24)
    used = {seed for trial in trials("tuning") for seed in trial.seeds}
    assert not any(used.intersection(trial.seeds) for trial in trials("tables"))


def test_the_tables_use_the_settings_that_did_best_in_the_tuning():
    recorded = read_csv(find_sweep("paper/tuning").with_name("tuning_runs.csv"), ["overall"])
    tuning, best = resolve(trials("tuning")), {}
    scores = {}
    for run, steps in zip(tuning, recorded["overall"], strict=True):
        setting = (*run.trial.labels.values(), run.shared, repr(run.own))
        scores.setdefault(setting, []).append(steps)
    for setting in sorted(scores, key=lambda s: sum(scores[s]) / len(scores[s])):
        best.setdefault(setting[:2], setting)
    tables = resolve(trials("tables"))
    assert {(*r.trial.labels.values(), r.shared, repr(r.own)) for r in tables} == {*best.values()}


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
