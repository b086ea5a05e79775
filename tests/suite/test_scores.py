"""The suite's scores on made-up episodes, and its sweep files against its method."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from queue import Queue

import numpy as np
import pandas as pd
import pytest

from benchmarks import suite
from benchmarks import suite_scores as scores
from rb_torchrl.agent.config import load_config
from rb_torchrl.studies.sweep_file import read_sweep
from rb_torchrl.studies.workers import Workers


def episodes_of(*agents):
    """Each agent is (name, tau, task, steps in 20 episodes after the change, in the last 20)."""
    return scores.named(
        pd.DataFrame(
            {"task": task, "agent": agent, "model.sampler.tau": tau, "seed": seed}
            | {"episode": episode, "steps": steps}
            for agent, tau, task, early, late in agents
            for seed in range(3)
            for episode, steps in enumerate(
                [77] * scores.TASKS[task].unscored + [early] * 20 + [late] * 20, 1
            )
        )
    )


EPISODES = episodes_of(
    ("per", "", "maze", 200, 28),
    ("fixed", "0.1", "maze", 18, 18),
    ("fixed", "0.5", "maze", 54, 14),
    ("auto", "", "maze", 24, 16),
    ("per", "", "cartpole_sudden", 10, np.nan),
    ("fixed", "0.1", "cartpole_sudden", 20, 28),
    ("fixed", "0.5", "cartpole_sudden", 62, 100),
    ("auto", "", "cartpole_sudden", 72, 90),
)


def test_regret_is_the_shortfall_from_the_best_settled_level():
    assert scores.levels(EPISODES) == {"maze": 14, "cartpole_sudden": 100}
    regret = scores.regrets(EPISODES)
    assert {task: runs.tolist() for task, runs in regret["per"].items()} == {
        "maze": [100] * 3,
        "cartpole_sudden": [95] * 3,  # a diverged run balances for no steps
    }
    assert scores.aggregates(regret)["auto"] == pytest.approx([(6 / 100 + 19 / 95) / 2] * 3)


def test_one_setting_serves_all_tasks_but_the_best_fixed_tau_is_each_task_s_own():
    best = scores.best_settings(EPISODES).set_index("agent")
    assert best.loc["fixed", "model.sampler.tau"] == "0.5"
    row = "| auto / the best fixed tau | 1.50 [1.50, 1.50] | 1.00 [1.00, 1.00] |"
    assert row in scores.changing_tables(EPISODES)[1]


def test_a_stationary_ratio_over_one_is_worse_on_either_kind_of_task():
    episodes = episodes_of(
        ("per", "", "maze", 10, 10),
        ("auto", "", "maze", 900, 900),
        ("per", "", "cartpole_sudden", 100, 100),
        ("auto", "", "cartpole_sudden", 10, 10),
    )
    ratios = scores.stationary_table(episodes).splitlines()[-1].split("|")[2:-1]
    assert [float(cell.split()[0]) > 1 for cell in ratios] == [True, True]


def test_every_rival_has_four_settings_and_no_final_seed_is_tuned_on():
    tuning, final = (suite.trials_of(stage, "changing") for stage in ("tuning", "final"))
    budgets = Counter(t.labels["agent"] for t in tuning if t.labels["task"] == "maze")
    assert budgets.pop("auto") == 1
    assert set(budgets.values()) == {4}
    assert {t.labels["agent"] for t in final} == {"auto", *budgets}
    for part in suite.PARTS:
        seeds = [
            {s for t in suite.trials_of(x, part) for s in t.seeds} for x in ("tuning", "final")
        ]
        assert not seeds[0] & seeds[1]
    assert len(read_sweep(suite.SWEEPS / "minatar.yaml")) == 2


@pytest.mark.parametrize("task", scores.TASKS)
def test_scoring_starts_where_the_config_says(task):
    env = load_config(f"suite/{task}")["model"]["env"]["init_args"]
    if task == "retention":
        start = env["learning"] + env["confined"]
    else:
        start = env["changes"][0] if "changes" in env else env["wrappers"][0]["init_args"]["after"]
    scoring = scores.TASKS[task]
    assert scoring.unscored == start
    assert scoring.worst == (env["max_steps"] if scoring.sign > 0 else 0)


def test_the_command_keeps_a_labelled_agent_beside_earlier_ones(tmp_path, capsys, monkeypatch):
    workers = Workers(1, ThreadPoolExecutor(1).submit, Queue())  # A process takes longer to start.
    monkeypatch.setattr(suite, "local_workers", lambda _: nullcontext(workers))
    options = ["tuning", "--only=auto", f"--out={tmp_path}", "--workers=1", "--parts=stationary"]
    options += ["--tasks=cartpole_sudden", "--set", "trainer.max_epochs=2"]
    suite.main([*options, "--label=short"])
    capsys.readouterr()
    suite.main([*options, "model.sampler.alpha=0.9", "--label=keen"])
    table = capsys.readouterr().out
    assert "| auto short |" in table
    assert "| auto keen |" in table
