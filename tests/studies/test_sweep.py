import runpy
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest
import yaml

from rb_torchrl.agent.config import build_module, load_config, train
from rb_torchrl.cli import main
from rb_torchrl.studies import workers
from rb_torchrl.studies.commands import sweep
from rb_torchrl.studies.report import write_report
from rb_torchrl.studies.results import load_results
from rb_torchrl.studies.store import Store
from rb_torchrl.studies.sweep import run_sweep
from rb_torchrl.studies.sweep_file import expand
from rb_torchrl.studies.workers import Workers

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-m", "rb_torchrl.cli", "sweep"]
SMALL = {"trainer.max_epochs": 4, "model.capacity": 50, "model.env.max_steps": 40}
SWEEP = {
    "config": "blocking_maze",
    # With little exploration, what a run has learned shows in its steps.
    "set": SMALL | {"model.epsilon": 0.7, "model.env.max_steps": 150},
    "seeds": 2,
    "grid": {"model.lr": [0.001, 0.01]},
    "axes": {"agent": {"per": {"config": "agents/per"}, "=recency": {}}},
}


@contextmanager
def inline(trained=None):
    """Workers that are this process. `trained` collects each population's keys."""

    def submit(function, config, keys, step_limit, events):
        if trained is not None:
            trained.append(keys)
        future = Future()
        try:
            future.set_result(function(config, keys, step_limit, events))
        except ValueError as error:
            future.set_exception(error)
        return future

    yield Workers(1, submit, Queue())


def run(folder, start=inline, **changes):
    return run_sweep(expand(SWEEP | changes, folder), folder, start)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    run(folder)
    return folder


def test_each_run_is_the_plain_fit_with_its_settings_and_seed(reference):
    runs = load_results(reference).groupby(["agent", "model.lr", "seed"])["steps"].agg(tuple)
    assert runs.nunique() > 4
    for (agent, lr, seed), steps in runs.items():
        configs = ["blocking_maze", *(["agents/per"] if agent == "per" else [])]
        overrides = SWEEP["set"] | {"model.lr": float(lr), "model.seeds": [int(seed)]}
        module = train(load_config(*configs, overrides=overrides))
        assert tuple(episode.steps for episode in module.episodes) == steps


def test_only_new_work_is_done(tmp_path):
    trained = []
    for changes in ({}, {}, {"seeds": 2}, {"set": SMALL | {"model.gamma": 0.5}}):
        run(tmp_path, partial(inline, trained), **{"set": SMALL, "axes": {}, "seeds": 1} | changes)
    assert [len(keys) for keys in trained] == [2, 2, 2]
    assert len({key for keys in trained for key in keys}) == 6


def test_a_diverged_run_is_reported_and_spares_the_others(tmp_path, reference):
    episodes = run(tmp_path, grid={"model.lr": [0.001, 1e30, 0.01]})
    pd.testing.assert_frame_equal(episodes, load_results(tmp_path), check_dtype=False)
    assert (episodes["diverged"] == (episodes["model.lr"] == "1e+30")).all()
    assert episodes.loc[episodes["diverged"], "steps"].isna().sum() >= 4
    healthy = episodes.loc[~episodes["diverged"], "steps"]
    assert healthy.tolist() == load_results(reference)["steps"].tolist()


def test_a_step_limit_ends_a_run_with_the_episode_that_passes_it(tmp_path, reference):
    episodes, whole = run(tmp_path, step_limit=160), load_results(reference)
    begun_in_time = whole.groupby("run")["steps"].cumsum() - whole["steps"] <= 160
    assert episodes["steps"].equals(whole["steps"].where(begun_in_time))
    assert episodes["steps"].hasnans
    assert not episodes["diverged"].any()


def test_a_population_that_fails_spares_the_others(tmp_path):
    axes = {"agent": {"bad": {"set": {"model.gamma": 7}}, "good": {}}}
    with pytest.raises(ValueError, match=r"4 runs did not finish.*'bad'.*gamma"):
        run(tmp_path, axes=axes, set=SMALL)
    assert len(Store(tmp_path / "runs.sqlite").outcomes()) == 4
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_results(tmp_path)


def test_a_full_disk_leaves_earlier_results_whole(tmp_path):
    resource = pytest.importorskip("resource")
    before = run(tmp_path, set=SMALL, axes={})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room, seeds in ((20_000, 60), (100, 2)):  # full for the store, then for episodes.csv
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=r"runs\.sqlite|too large"):
                run(tmp_path, set=SMALL, axes={}, seeds=seeds)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert load_results(tmp_path)["steps"].tolist() == before["steps"].tolist()
    trained = []
    assert run(tmp_path, partial(inline, trained), set=SMALL, axes={}).equals(before)
    assert not trained


@pytest.fixture
def survives_a_kill(tmp_path, reference, monkeypatch):
    """Checks that the command, given these options, matches `reference` though a worker dies."""
    monkeypatch.setenv("DYING_MAZE_MARKER", str(tmp_path / "killed"))
    (tmp_path / "dying_maze.py").write_text((HERE / "dying_maze.py").read_text())
    file = tmp_path / "sweep.yaml"
    settings = {"model.env": "dying_maze.DyingMaze"} | SWEEP["set"]
    file.write_text(yaml.dump(SWEEP | {"set": settings}, sort_keys=False))

    def check(*options):
        command = [*COMMAND, file, "--out", tmp_path, "--population", "3", *options]
        subprocess.run(command, check=True, timeout=600)
        assert (tmp_path / "killed").exists()
        assert (tmp_path / "episodes.csv").read_text() == (reference / "episodes.csv").read_text()

    return check


def test_two_local_workers_give_the_same_results_though_one_is_killed(survives_a_kill):
    survives_a_kill("--workers", "2")


@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_ray_gives_the_same_results_though_a_worker_is_killed(
    survives_a_kill, monkeypatch, tmp_path
):
    # Ray reads these on import, so both the cluster and its client are new processes.
    for name, value in runpy.run_path(str(HERE / "loopback_ray.py"))["ENVIRONMENT"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes a token there
    command = [sys.executable, HERE / "loopback_ray.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:
        address = ray.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        survives_a_kill("--ray", address)


def test_a_missing_ray_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r'pip install "\.\[ray\]"'):
        sweep(["paper/quick", "--ray", "auto", "--out", str(tmp_path)])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_keeps_finished_runs_and_leaves_no_worker(tmp_path, stop):
    endless = {"set": {"trainer.max_epochs": 10**6}, "cost": 1e-9}
    file = tmp_path / "sweep.yaml"
    file.write_text(yaml.dump(SWEEP | {"axes": {"agent": {"short": {}, "long": endless}}}))
    store = Store(tmp_path / "runs.sqlite")
    command = [*COMMAND, file, "--workers", "1", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while len(store.outcomes()) < 4 and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(stop)
        output = process.stderr.read()  # ends only when the workers, which share it, have gone
    assert process.returncode != 0
    assert "Traceback" not in output
    assert "leaked" not in output
    with closing(sqlite3.connect(store.path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    trained = []
    assert len(run(tmp_path, partial(inline, trained), axes={})) == 16
    assert not trained


def test_neither_help_nor_a_sweeps_own_process_loads_torch():
    check = """
import contextlib, sys
from rb_torchrl.studies import commands
for name in ("sweep", "reproduce", "report"):
    with contextlib.suppress(SystemExit):
        getattr(commands, name)(["--help"])
assert not {"torch", "pandas"} & set(sys.modules)
import rb_torchrl.studies.sweep
assert not {"torch", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", check], check=True, stdout=subprocess.DEVNULL)


def test_each_runs_replay_statistics_are_kept(reference):
    replay, episodes = pd.read_csv(reference / "replay.csv"), load_results(reference)
    stored = episodes.groupby("run")["steps"].cumsum().clip(upper=50)
    assert replay["replay/rows"].tolist() == stored.tolist()
    assert ((replay["replay/tau"] == 0) == (replay["agent"] == "per")).all()


def test_an_off_policy_run_is_the_plain_fit_with_its_seed(tmp_path):
    settings = {"trainer.max_epochs": 2, "model.warm_up": 5, "model.updates_per_step": 0.1}
    changes = {"config": "cartpole_dqn", "set": settings, "axes": {}}
    episodes = run(tmp_path, grid={"model.sampler.alpha": [0.3]}, **changes)
    for seed, steps in episodes.groupby("seed")["steps"]:
        overrides = settings | {"model.sampler.alpha": 0.3, "seed_everything": seed}
        module = train(load_config("cartpole_dqn", overrides=overrides))
        assert steps.tolist() == [episode.steps for episode in module.episodes]
    assert episodes["steps"].nunique() > 2
    assert len(pd.read_csv(tmp_path / "replay.csv")) == 4
    assert set(load_results(tmp_path)["scored_by"]) == {"return"}


def test_a_report_says_when_a_sweep_was_started_again_and_interrupted(tmp_path):
    def interrupted():
        raise KeyboardInterrupt

    small = {"set": SMALL, "axes": {}, "grid": {}}
    run(tmp_path, **small)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, interrupted, **small, seeds=3)
    write_report(load_results(tmp_path), tmp_path / "report")
    assert "OLD results" in (tmp_path / "report" / "summary.md").read_text()
    run(tmp_path, **small, seeds=3)
    assert load_results(tmp_path).attrs["notes"] == []


@pytest.fixture
def own_maze(tmp_path, monkeypatch):
    """A folder, not the working one, with a class and a config that names it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mymaze.py").write_text(
        "from rb_torchrl.envs import BlockingMaze\nclass Door(BlockingMaze): pass"
    )
    (tmp_path / "door.yaml").write_text("model: {env: {class_path: mymaze.Door}}")
    yield tmp_path
    sys.modules.pop("mymaze", None)


def test_a_fit_finds_a_class_beside_its_config_and_records_its_metric(own_maze):
    small = [f"--{key}={value}" for key, value in SMALL.items()]
    main(
        ["fit", f"--config={own_maze}/door.yaml", *small, f"--trainer.default_root_dir={own_maze}"]
    )
    assert set(load_results(own_maze)["scored_by"]) == {"steps"}
    (own_maze / "other").mkdir()
    for name in ("mymaze.py", "door.yaml"):
        (own_maze / "other" / name).write_text((own_maze / name).read_text())
    with pytest.raises(ValueError, match=r"other.mymaze\.py cannot be imported.*rename"):
        load_config(own_maze / "other" / "door.yaml")


def test_an_edit_of_a_class_beside_the_sweep_file_makes_new_runs(own_maze):
    trained = []
    changes = {"set": {"model.env": "mymaze.Door"} | SMALL, "axes": {}, "grid": {}, "seeds": 1}
    for edit in ("", "", "\nDoor.moves = Door.moves[::-1]"):
        with (own_maze / "mymaze.py").open("a") as file:
            file.write(edit)
        run(own_maze, partial(inline, trained), **changes)
    assert len(trained) == 2


@pytest.mark.parametrize(
    ("config", "setting", "value", "message"),
    [
        ("blocking_maze", "runs", 10**6, "runs must be from 1 to 100,000"),
        ("blocking_maze", "runs", 10**4, r"10,000 runs .* 50\.0 GB .* has 1\.0 GB"),
        ("blocking_maze", "capacity", 10**9, r"capacity of 1,000,000,000 .* 100\.0 GB"),
        ("blocking_maze", "hidden", [10**5, 10**5], r"280\.2 GB"),
        ("cartpole", "capacity", 9 * 10**6, r"1\.2 GB"),  # only with its observations
        ("cartpole_dqn", "capacity", 10**9, r"132\.0 GB"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(monkeypatch, config, setting, value, message):
    monkeypatch.setattr("rb_torchrl.limits.machine_memory", lambda: 10**9)
    config = load_config(config)
    config["model"][setting] = value
    with pytest.raises(ValueError, match=message):
        build_module(config)


def test_a_sweep_with_too_many_episodes_is_refused_before_it_trains(tmp_path):
    with pytest.raises(ValueError, match="a table of 8,000,000,000,000 episodes would need"):
        run(tmp_path, set={"trainer.max_epochs": 10**12})


@pytest.mark.parametrize(
    ("address", "variable"), [("local", ""), ("", ""), ("auto", "local"), ("local://a:1", "")]
)
def test_an_address_that_could_start_a_cluster_is_refused(monkeypatch, address, variable):
    monkeypatch.setitem(sys.modules, "ray", None)  # So that none starts if this test fails.
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.raises(ValueError, match="give HOST:PORT"), workers.ray_workers(address):
        pass


def test_windows_gets_no_more_workers_than_it_allows(monkeypatch):
    monkeypatch.setattr(workers, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(workers, "SyncManager", Mock())
    monkeypatch.setattr(workers, "ProcessPoolExecutor", pool := Mock())
    with workers.local_workers(64) as started:
        assert started.count == pool.call_args.args[0] == 61
