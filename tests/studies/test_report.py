import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import stats

from rb_torchrl.studies.commands import report
from rb_torchrl.studies.files import markdown, read_csv, write_csv
from rb_torchrl.studies.report import panels_of
from rb_torchrl.studies.results import load_results
from rb_torchrl.studies.statistics import interval


def write_fit(folder, runs, seed=0, lr="0.1", diverged=None, pay=lambda n: 1 / n, scored_by=None):
    """A fit's files. `runs` holds each run's steps in each episode."""
    folder.mkdir(parents=True)
    rows = [f"{r},{e},{n},{pay(n)}" for r, run in enumerate(runs) for e, n in enumerate(run, 1)]
    (folder / "episodes.csv").write_text("\n".join(["run,episode,steps,return", *rows]))
    (folder / "config.yaml").write_text(f"seed_everything: {seed}\nmodel: {{lr: {lr}}}")
    if scored_by:
        lines = [f"{run},{scored_by}" for run in range(len(runs))]
        (folder / "scoring.csv").write_text("\n".join(["run,scored_by", *lines]))
    if diverged:
        (folder / "diverged.csv").write_text(f"run,episode\n{diverged}\n")


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are saved, which are left empty since drawing is slow."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda f, path, **_: (figures.append(f), path.touch()))
    return figures


def summary_of(folder, *options):
    report([str(folder), *options])
    return pd.read_csv(folder / "report" / "summary.csv")


def test_means_and_interquartile_means_before_and_after(tmp_path):
    write_fit(tmp_path / "fit", [[1, 3, 10], [2, 4, 20], [3, 5, 30], [4, 6, 100]])
    summary = summary_of(tmp_path, "--change", "2").set_index("phase")
    assert summary["mean"].tolist() == pytest.approx([188 / 12, 3.5, 40])
    assert summary["iqm"].tolist() == pytest.approx([64 / 6, 3.5, 25])
    assert 10 <= summary.at["after", "mean_low"] < 40 < summary.at["after", "mean_high"] <= 100
    assert "| 40.0 [" in (tmp_path / "report" / "summary.md").read_text()
    assert (tmp_path / "report" / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="--change is 3; give an episode from 1 to 2"):
        summary_of(tmp_path, "--change", "3")


def test_the_interval_agrees_with_the_normal_one_on_normal_data():
    sample = np.random.default_rng(0).normal(50, 10, 400)
    _, low, high = interval(sample)
    assert (low, high) == pytest.approx(
        stats.norm.interval(0.95, sample.mean(), stats.sem(sample)), abs=0.1
    )
    assert np.isnan(interval(sample[:1])[1])


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ([], (2 + 8 + 4 + 8 + 8 + 8) / 6),
        (["--diverged-as", "100"], (2 + 8 + 4 + 300) / 6),
        (["--metric", "return"], (1 / 2 + 1 / 4 + 4 / 8) / 6),
    ],
)
def test_diverged_runs_stay_in_the_mean(tmp_path, drawn, options, mean):
    write_fit(tmp_path / "fit", [[2, 8], [4], []], diverged="1,2\n2,1")
    (row,) = summary_of(tmp_path, *options).to_dict("records")
    assert (row["runs"], row["diverged"], row["mean"]) == (3, 2, pytest.approx(mean))


def test_fits_that_differ_only_in_seed_are_pooled_and_repeats_count_once(tmp_path, capsys):
    write_fit(tmp_path / "a", [[10, 10]], seed=1)
    write_fit(tmp_path / "b", [[20, 20]], seed=2)
    write_fit(tmp_path / "c", [[20, 20]], seed=2)
    write_fit(tmp_path / "d", [[7, 7]], seed=2, lr="0.2")
    write_fit(tmp_path / "unfinished", [[1, 99], [3]], seed=3)
    episodes = load_results(tmp_path, tmp_path / "a")
    means = episodes.groupby("source")["steps"].mean().to_dict()
    assert means == {
        "a (episodes=2, lr=0.1)": 15,
        "d (episodes=2, lr=0.2)": 7,
        "unfinished (episodes=1, lr=0.1)": 2,
    }
    assert f"{tmp_path / 'c'} is left out: it repeats {tmp_path / 'b'}" in capsys.readouterr().err
    assert episodes["run"].nunique() == 5


@pytest.mark.parametrize("metric", ["steps", "return"])
def test_the_best_setting_is_the_one_with_fewest_steps_or_most_return(
    tmp_path, drawn, metric, capsys
):
    write_fit(tmp_path / "$^$", [[9], [3], [5], [9]], lr="[0.1, 0.2, 0.2, 0.3]")
    summary_of(tmp_path, "--metric", metric)
    assert pd.read_csv(tmp_path / "report" / "best.csv")["model.lr"].tolist() == [0.2]
    assert "summary.md has all of them" in capsys.readouterr().out
    assert (tmp_path / "report" / "sensitivity-model.lr.png").exists()
    write_fit(tmp_path / "more" / "fit", [[9], [3], [8], [5]], lr="[0.1, 0.2, 0.3, 0.4]")
    summary_of(tmp_path / "more", "--metric", metric, "--top", "2")
    assert pd.read_csv(tmp_path / "more/report/best.csv")["model.lr"].tolist() == [0.2, 0.4]


@pytest.mark.parametrize(
    ("pay", "scored_by", "best"),
    [
        (lambda steps: steps, "return", 0.3),
        (lambda steps: steps, "steps", 0.1),
        (lambda steps: -abs(steps - 5), "return", 0.2),
        (lambda steps: int(steps < 9), "return", 0.1),  # Only a timeout misses the goal.
        (lambda steps: int(steps == 5), "return", 0.2),  # So does a quick death.
        (lambda steps: steps, None, 0.3),
        (lambda steps: 1, None, 0.1),
    ],
)
def test_the_task_says_what_is_better(tmp_path, drawn, pay, scored_by, best):
    write_fit(tmp_path / "fit", [[5], [3], [9]], lr=[0.2, 0.1, 0.3], pay=pay, scored_by=scored_by)
    summary_of(tmp_path)
    assert pd.read_csv(tmp_path / "report" / "best.csv")["model.lr"].tolist() == [best]


def test_each_task_has_its_own_metric_and_no_old_file_outlives_a_report(tmp_path, drawn):
    write_fit(tmp_path / "maze", [[9, 9], [3, 3]], lr=[0.1, 0.2], scored_by="steps")
    write_fit(tmp_path / "pole", [[9], [3]], lr=[0.3, 0.4], pay=float, scored_by="return")
    summary = summary_of(tmp_path, "--change", "1").query("phase == 'overall'")
    assert summary["scored_by"].tolist() == ["steps", "steps", "return", "return"]
    out = tmp_path / "report"
    assert pd.read_csv(out / "best.csv")["model.lr"].tolist() == [0.2, 0.3]
    assert len(list(out.glob("*.png"))) == 4
    (out / "mine.png").touch()
    write_fit(tmp_path / "one", [[4]])
    report([str(tmp_path / "one"), "--out", str(out)])
    kept = {"curves.png", "mine.png", "runs.csv", "summary.csv", "summary.md"}
    assert {path.name for path in out.iterdir()} == kept


def test_fits_share_a_panel_beside_a_sweep_with_axes(tmp_path, capsys):
    write_fit(tmp_path / "a", [[1]], lr="0.1")
    write_fit(tmp_path / "b", [[2]], lr="0.2")
    for sweep in ("done", "half"):
        (tmp_path / sweep).mkdir()
        (tmp_path / sweep / "runs.sqlite").touch()
    (tmp_path / "done" / "episodes.csv").write_text(
        "task,agent,seed,diverged,run,episode,steps,return\n"
        "maze,per,0,False,0,1,3,1\nmaze,cer,0,False,1,1,4,1\n"
    )
    panels = panels_of(load_results(tmp_path), ["source", "task", "agent"])
    assert {title: list(lines) for title, lines in panels.items()} == {
        "": ["a (lr=0.1)", "b (lr=0.2)"],
        "done, maze": ["per", "cer"],
    }
    assert f"{tmp_path / 'half'} is unfinished, and is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "scale", "places"),
    [
        ([0.001, 0.0012, 0.1], "log", [0.001, 0.0012, 0.1]),
        ([0.2, 0.3, 0.9], "linear", [0.2, 0.3, 0.9]),
        ([0, 0.001, 0.1], "linear", [0, 1, 2]),
    ],
)
def test_a_sensitivity_plot_is_to_scale(tmp_path, drawn, values, scale, places):
    write_fit(tmp_path / "fit", [[9], [3], [5]], lr=str(values))
    summary_of(tmp_path)
    (axes,) = drawn[-1].axes
    assert (axes.get_xscale(), axes.lines[0].get_xdata().tolist()) == (scale, places)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fot", "fot does not exist"),
        ("fit/config.yaml", "holds settings"),
        ("fit --out fit/config.yaml", "which is a file"),
    ],
)
def test_a_wrong_path_is_named(tmp_path, monkeypatch, arguments, message):
    write_fit(tmp_path / "fit", [[1]])
    monkeypatch.chdir(tmp_path)
    with pytest.raises((OSError, ValueError), match=message):
        report(arguments.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a CSV"),
        ("run,steps,return\n0,2,3", "one column episode"),
        ("run;episode;steps;return\n0;1;1.000;1", "line 2: steps is '1.000'.*thousands"),
        ("run,episode,steps,return\n0,1,5,1\n\n0,1,5,1", "line 4: .*once each"),
        ("run,episode,steps,return\n0,1,5,1\n0,3,6,1", "line 3: .*no gap"),
        ("run,episode,steps,return\n0,1,5,1\n0,2,6,1\n0,1.5,5.5,1", "line 4: .*whole"),
        ("agent,run,episode,steps,return\nper,0,1,5,1\nPer,0,2,5,1", "line 3: agent is 'Per'"),
        ("diverged,run,episode,steps,return\nWAHR,0,1,5,1", "line 2: diverged is 'WAHR'"),
        ("run,episode,steps,return\n0,1,many,3", "many"),
        ("run,episode,steps,return\n0,1,5,1\n0,2,5", "no return"),
        ("run,episode,steps,return\n", "no finished episode"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (tmp_path / "episodes.csv").write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        load_results(tmp_path)
    assert "episodes.csv" in str(error.value)


SWEPT = [
    ["model.lr", "seed", "diverged", "run", "episode", "steps", "return"],
    ["0.1", "7", "False", "0", "1", "30", "0.5"],
    ["0.1", "7", "False", "0", "2", "20", "0.25"],
    ["1e-05", "7", "True", "1", "1", "10", "-1.5"],
    ["1e-05", "7", "True", "1", "2", "", ""],
]
PLAIN = "".join(",".join(row) + "\n" for row in SWEPT)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace("0.", "0,").replace("1.5", "1,5"),
        "\ufeffMy runs\n\n"
        + PLAIN.replace(",", ", ").replace("run", "Run").replace("ue", "UE").replace("div", "Div"),
        PLAIN.replace("\n", ",\r\n,,,,,,,\r\n"),
        PLAIN + "Total,28,,2,6,60,-0.75",
        PLAIN + ",,,Total,,60,-0.75",
        "".join(",".join([str(n or ""), *SWEPT[n], f"note {n}"]) + "\n" for n in (0, 2, 1, 4, 3)),
    ],
)
def test_a_file_that_a_spreadsheet_saved_reads_the_same(tmp_path, text):
    (tmp_path / "episodes.csv").write_bytes(text.encode())
    assert load_results(tmp_path).fillna(-9).to_numpy().tolist() == [
        ["0.1", 7, False, 0, 1, 30, 0.5, ""],
        ["0.1", 7, False, 0, 2, 20, 0.25, ""],
        ["1e-05", 7, True, 1, 1, 10, -1.5, ""],
        ["1e-05", 7, True, 1, 2, -9, -9, ""],
    ]


def test_the_file_that_stood_in_for_an_open_one_is_read(tmp_path):
    write_fit(tmp_path / "fit", [[1, 2]])
    (tmp_path / "fit/episodes.csv").rename(tmp_path / "fit/episodes.new.csv")
    (tmp_path / "fit/episodes.csv").write_text("run,episode,steps,return\n0,1,1,1")
    assert load_results(tmp_path)["steps"].tolist() == [1, 2]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.text("=+-@'\",\n\t 1.eNA", max_size=6))
def test_text_survives_csv_and_is_no_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(pd.DataFrame({"label": [text], "steps": [-1.5]}), path)
    assert read_csv(path, ["steps"]).to_numpy().tolist() == [[text.strip(" "), -1.5]]
    with path.open(newline="") as file:
        cell = list(csv.reader(file))[1][0]
    assert not cell.startswith(("=", "@", "\t", "+", "-")) or set(cell[1:]) <= set("1.e+-")


def test_text_is_no_markup():
    row = markdown(pd.DataFrame({"a": ["x|<b>\n[y](z) *w* _v_ a_b"]})).splitlines()[2]
    assert row == r"| x\|\<b\> [y\](z) \*w\* \_v\_ a_b |"
