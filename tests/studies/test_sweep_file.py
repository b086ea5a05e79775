from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rb_torchrl.studies.plan import Run, pack, resolve
from rb_torchrl.studies.search import random_points
from rb_torchrl.studies.sweep_file import Trial, expand, read_sweep


def read(folder, text):
    (folder / "sweep.yaml").write_text(text)
    return read_sweep(folder / "sweep.yaml")


def test_a_plain_grid_with_numbers_as_people_write_them(tmp_path):
    trials = read(
        tmp_path, "config: a\nseeds: 2\ngrid: {model.lr: [1e-3], model.capacity: [5_000, 7]}"
    )
    assert [trial.searched for trial in trials] == [
        {"model.lr": 0.001, "model.capacity": 5000},
        {"model.lr": 0.001, "model.capacity": 7},
    ]
    assert trials[0].seeds == (0, 1)


def test_later_variants_win_and_tuned_settings_fill_in(tmp_path):
    (tmp_path / "best.csv").write_text("Agent;model.gamma;model.hidden\n50;0,5;[4]\nNA;0,25;\n")
    first, *rest = read(
        tmp_path,
        """
        config: base
        grid: {model.lr: [1, 2]}
        tuned: best.csv
        axes:
          task: {maze: {config: [maze], seeds: {first: 7, count: 2}, cost: 2}}
          agent:
            50: {config: fifo, set: {model.lr: 3}, cost: 3}
            NA:
        """,
    )
    tuned = {"model.gamma": 0.5, "model.hidden": [4]}
    labels = {"task": "maze", "agent": "50"}
    assert first == Trial(labels, ("base", "maze", "fifo"), {"model.lr": 3}, tuned, (7, 8), 6)
    assert [trial.fixed | trial.searched for trial in rest] == [
        {"model.gamma": 0.25, "model.lr": lr} for lr in (1, 2)
    ]


def test_every_matching_tuned_row_is_tried_and_a_total_of_runs_is_shared(tmp_path):
    (tmp_path / "best.csv").write_text("agent,model.lr\na,1\na,2\na,3\nb,4.0\n")
    text = "config: c\ntuned: best.csv\nseeds: {first: 5, total: 7}\naxes: {agent: {a: , b: }}"
    assert [(t.searched["model.lr"], t.seeds) for t in read(tmp_path, text)] == [
        *((lr, (5, 6)) for lr in (1, 2, 3)),
        (4, (5, 6, 7, 8, 9, 10, 11)),
    ]
    assert type(read(tmp_path, text)[-1].searched["model.lr"]) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no config"),
        ("config: [a", "sweep.yaml"),
        ("config: a\nset: {a.a: 1}\nset: {a.b: 2}", "'set' a second time"),
        ("config: a\ngird: {}", "'gird'.*grid"),
        ("config: a\ngrid: {lr: [1]}", "grid.lr.*model.lr"),
        ("config: a\ngrid: {model.lr: 1}", "grid.model.lr is 1.*list"),
        ("config: a\nset: {model.runs: 2}", "seeds"),
        ("config: a\nrandom: {model.lr: [1]}", "budget"),
        ("config: a\nbudget: 2\nrandom: {model.lr: {log_uniform: [0, 1]}}", "above 0"),
        ("model: {lr: 1}", "a fit's config"),
        ("config: a\nseeds: {first: 0, total: 1}\ngrid: {model.lr: [1, 2]}", "total is 1"),
        ("config: a\nseeds: [-1]", r"seeds is \[-1\]"),
        ("config: a\naxes: {x: {off: {}}}", "quotes"),
        ("config: a\nseeds: 1_000_000_000_000", "1,000,000,000,000 runs.*100,000"),
        ("config: a\nseeds: 60_000\naxes: {x: {a: , b: }}", "120,000 runs"),
        (f"config: a\ngrid: { {f'a.{n}': [*range(10)] for n in range(9)} }", "1,000,000,000 set"),
        (f"axes: { {f'x{n}': {'a': {}, 'b': {}} for n in range(30)} }", "1,073,741,824 cells"),
        ("config: a\nbudget: 20_000\nrandom: {a.a: {uniform: [0, 1]}}", "20,000 settings"),
        ("config: a\naxes: {seed: {a: {}}}", "'seed'"),
        ("config: a\naxes: {x: {y: {budget: 0}}}", "axes.x.y.budget is 0"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_random_search_covers_values_evenly_and_keeps_earlier_points():
    space = {"a.a": list(range(8)), "a.b": {"log_uniform": [1e-4, 1.0]}}
    points = random_points(space, 16)
    assert Counter(point["a.a"] for point in points) == dict.fromkeys(range(8), 2)
    assert sum(1e-4 <= point["a.b"] < 1e-2 for point in points) == 8
    assert random_points(space, 100)[:16] == points
    assert sorted(point["a.a"] for point in random_points({"a.a": [1, 2, 3]}, 50)) == [1, 2, 3]


def test_a_random_point_that_repeats_one_of_the_grid_is_tried_once():
    sweep = {"config": "a", "set": {"a.on": True}, "grid": {"a.a": [1], "a.on": [True, False]}}
    trials = expand(sweep | {"random": {"a.a": [1, 2]}, "budget": 2}, Path())
    assert [trial.searched for trial in trials] == [
        {"a.a": 1, "a.on": True},
        {"a.a": 1, "a.on": False},
        {"a.a": 2},
    ]


def test_tuned_must_name_a_table_of_settings(tmp_path):
    with pytest.raises(ValueError, match=r"sweep\.yaml: tuned is .*best\.csv, which is no file"):
        read(tmp_path, "{config: a, tuned: best.csv}")
    (tmp_path / "summary.csv").write_text("model.lr,runs,diverged,mean\n0.1,2,0,50\n")
    with pytest.raises(ValueError, match="scores every setting"):
        read(tmp_path, "{config: a, tuned: summary.csv}")


def keys(**sweep):
    return [run.key for run in resolve(expand({"config": "blocking_maze"} | sweep, Path()))]


def test_a_key_follows_the_resolved_config_and_the_seed(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {lr: 1, sampler: {init_args: {tau: 0.5}}}")
    layered = {"config": ["blocking_maze", str(tmp_path / "a.yaml")]}
    same = keys(**layered)
    assert keys(set={"model.lr": 1.0}, grid={"model.sampler.tau": [0.5]}) == same
    assert keys(set={"model.lr": 1, "model.sampler.init_args.tau": 0.5}, seeds=2)[:1] == same
    assert keys(**layered, set={"trainer.default_root_dir": "elsewhere"}) == same
    others = [keys(**layered, seeds=[1]), keys(**layered, set={"trainer.max_epochs": 9})]
    (tmp_path / "a.yaml").write_text("model: {lr: 1, sampler: {init_args: {tau: auto}}}")
    assert len({key for (key,) in (same, keys(**layered), *others)}) == 4


def test_runs_that_differ_in_exploration_share_a_population():
    axes = {"task": {name: {"config": name} for name in ("random_walk", "random_walk_constant")}}
    (population,) = pack(resolve(expand({"axes": axes}, Path())), workers=1, size=9)
    model = population.job[0]["model"]
    assert (model["epsilon"], model["epsilon_decay"]) == ([1, 0.1], [0.99, 1])


def test_populations_shrink_until_their_buffers_fit():
    runs = [Run(Trial({}, (), {}, {}, ()), s, "", {}, 10, capacity=10**6) for s in range(40)]
    assert [len(p.runs) for p in pack(runs, workers=2, size=160, memory=4e9)] == [10] * 4


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 4), st.integers(0, 9)), min_size=1),
    st.integers(1, 8),
    st.integers(1, 12),
)
def test_packing_trains_each_run_once_and_has_work_for_every_worker(wanted, workers, size):
    trial = Trial({}, (), {}, {}, (), 1.0)
    runs = [Run(trial, seed, shared, {"lr": lr}, 10) for shared, lr, seed in wanted]
    populations = pack(runs, workers, size)
    packed = [(run.shared, run.own["lr"], run.seed) for p in populations for run in p.runs]
    assert sorted(packed) == sorted(set(wanted))
    assert all(len({run.shared for run in p.runs}) == 1 for p in populations)
    sizes = [len(population.runs) for population in populations]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] <= size
    assert len(sizes) >= min(workers, len(packed))
