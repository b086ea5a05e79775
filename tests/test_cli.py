"""`rb-torchrl fit`, as a user meets it."""

import errno
import io
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rb_torchrl import SarsaModule
from rb_torchrl.agent.config import build_module, load_config, train
from rb_torchrl.cli import main

SMALL = {
    "model.env": "rb_torchrl.envs.GridWorld",
    "model.env.maps": [["S..", "#.G"]],
    "model.env.max_steps": 40,
    "model.env.slip": 0.1,
    "model.capacity": 30,
    "model.runs": 3,
    "trainer.max_epochs": 5,
}


def fit(root, *arguments):
    """Run a small fit, and give its folder."""
    small = [f"--{key}={value}" for key, value in SMALL.items()]
    place = f"--trainer.default_root_dir={root}"
    main(["fit", "--config", "blocking_maze", *small, place, *map(str, arguments)])
    return max(root.glob("lightning_logs/version_*"))


def refusal(capsys, root, *arguments):
    with pytest.raises(SystemExit) as stop:
        fit(root, *arguments)
    assert stop.value.code not in (0, None)
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message[message.index("rb-torchrl fit: error") :]


def episodes(folder):
    return (folder / "episodes.csv").read_text()


def events(folder):
    return EventAccumulator(str(folder), {"images": 0}).Reload()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("fit"))


def test_help_loads_no_torch():
    code = "import sys; from rb_torchrl.cli import main\ntry: main(['--help'])\n"
    code += "finally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(
        command in done.stdout for command in ("fit", "play", "sweep", "reproduce", "report")
    )


def test_the_seed_decides_the_episodes(finished, tmp_path):
    def weights(folder):
        return torch.load(folder / "checkpoints/last.ckpt")["state_dict"]["learner.weights.0"]

    again = fit(
        tmp_path, "--config", finished / "config.yaml", "--trainer.default_root_dir", tmp_path
    )
    assert episodes(again) == episodes(finished)
    assert torch.equal(weights(again), weights(finished))
    assert not torch.equal(weights(fit(tmp_path, "--seed_everything=1")), weights(finished))
    quiet = train(load_config("blocking_maze", overrides=SMALL))
    assert torch.equal(quiet.learner.weights[0], weights(finished))


def test_tensorboard_holds_the_episodes_diagnostics_and_pictures(finished):
    table, board = pd.read_csv(finished / "episodes.csv"), events(finished)
    assert list(table) == ["run", "episode", "steps", "return"]
    assert len(table) == 15
    for column in "steps", "return":
        logged = {event.step: event.value for event in board.Scalars(f"episode/{column}")}
        assert logged == pytest.approx(table.groupby("episode")[column].mean().to_dict())
    assert [e.value for e in board.Scalars("learning/epsilon")] == pytest.approx([1, 0.99**4])
    assert board.Scalars("replay/effective_horizon")[0].value == pytest.approx(147.4, abs=0.1)
    assert board.Tags()["images"] == [
        "grid/greedy_policy",
        "grid/replay_mass",
        "replay/weight_by_age",
    ]
    for tag in board.Tags()["images"][:2]:
        picture = Image.open(io.BytesIO(board.Images(tag)[0].encoded_image_string))
        assert (
            sum(pixels > 400 for pixels, _ in picture.getcolors(2**16)) > 4
        )  # Cells of each shade.
    assert b"epsilon_decay" in board.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    manual = (Path(__file__).parents[1] / "docs/plots.md").read_text()
    assert [tag for tag in board.Tags()["scalars"] if f"`{tag}`" not in manual] == []


def test_progress_bar_shows_episode_steps_and_time_left(tmp_path, capsys):
    fit(tmp_path, "--config=agents/online")
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("5/5", "steps/episode", "<00:00"))


def test_numbers_mean_what_they_say(tmp_path):
    text = "model:\r\n  lr: 1e-3\r\n  capacity: 50_000\r\n"
    (path := tmp_path / "mine.yaml").write_text(text, "utf-8-sig")
    config = load_config("random_walk", path, overrides={"model.sampler.tau": "1e-2"})
    module = build_module(config)
    assert (module.learner.lr.tolist(), module.memory.capacity) == ([0.001], 50_000)
    assert module.memory.sampler.tau == 0.01


@pytest.mark.parametrize("configs", [(), ("blocking_maze",)])
def test_another_class_has_its_own_defaults(configs, capsys):
    other = "rb_torchrl.envs.RetentionMaze"
    with pytest.raises(SystemExit):
        main(["fit", *(f"--config={c}" for c in configs), f"--model.env={other}", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    for config in (printed, load_config(*configs, overrides={"model.env": other})):
        assert config["model"]["env"]["init_args"]["max_steps"] == 40
    assert load_config(*configs)["model"]["env"]["init_args"]["max_steps"] == 1000


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--config=missing.yaml", "missing.yaml"),
        ("--config=paper/tuning", "rb-torchrl sweep paper/tuning"),
        ("--ckpt_path=missing.ckpt", "missing.ckpt"),
        ("--model.gama=0.5", "gama"),
        ("--model.sampler.tua=1", "tua"),
        ("--model.capacity=many", "capacity"),
        ("--model.sampler.tau=-1", "tau"),
        ("--model.env=rb_torchrl.envs.Nowhere", "Nowhere"),
        ("--trainer.max_steps=10", "max_steps"),
        ("--trainer.precision=bf16-mixed", "precision"),
        ("--trainer.devices=2", "devices"),
        ("--trainer.gradient_clip_val=1", "gradient_clip_val"),
        ("--trainer.accumulate_grad_batches=2", "accumulate_grad_batches"),
        ("--trainer.limit_train_batches=3", "limit_train_batches"),
    ],
)
def test_mistakes_end_in_a_short_message(tmp_path, capsys, argument, named):
    message = refusal(capsys, tmp_path, argument)
    assert named in message
    assert len(message) < 600
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "mine.yaml"),
        ("model:\n\tlr: 0.1", 'mine.yaml", line 2'),
        ("model:\n  gamma:", "gamma"),
        ("model:\n  sampler:\n    init_args:\n      similarity: EXACT", "similarity"),
        ("model:\n  sampler:\n    init_args:\n      similarity:", "similarity"),
        ("model:\n  env:\n    init_args:\n      slip:", "slip"),
        ("model:\n  lr: 0.1\nmodel:\n  gamma: 0.5", "'model' a second time"),
        ("modle:\n  lr: 0.1", "modle"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, capsys, text, named):
    (path := tmp_path / "mine.yaml").write_text(text)
    assert named in refusal(capsys, tmp_path, "--config", path)


def test_divergence_is_reported(tmp_path, capsys):
    with pytest.warns(UserWarning, match="Run 1 diverged in episode 1"):
        folder = fit(tmp_path, "--model.lr=[1e-3, 1e30, 1e-3]")
    assert (folder / "diverged.csv").read_text() == "run,episode\n1,1\n"
    assert "1 diverged" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="diverged"):
        assert "every run diverged" in refusal(capsys, tmp_path, "--model.lr=1e30")


def test_resuming_with_more_episodes_equals_an_unbroken_fit(finished, tmp_path):
    start = fit(tmp_path, "--trainer.max_epochs=2") / "checkpoints/last.ckpt"
    resumed = fit(tmp_path, "--ckpt_path", start)
    assert episodes(resumed) == episodes(finished)
    assert [event.step for event in events(resumed).Scalars("episode/steps")] == [1, 2, 3, 4, 5]
    saved = [torch.load(folder / "checkpoints/last.ckpt") for folder in (resumed, finished)]
    torch.testing.assert_close(saved[0]["state_dict"], saved[1]["state_dict"], atol=0, rtol=0)


def test_overrides_apply_on_resuming(finished, tmp_path):
    start = finished / "checkpoints/last.ckpt"
    changes = "--model.lr=1e-30", "--model.sampler.tau=0.5", "--model.env.max_steps=3"
    resumed = fit(tmp_path, "--ckpt_path", start, "--trainer.max_epochs=10", *changes)
    assert events(resumed).Scalars("replay/tau")[-1].value == 0.5
    assert set(pd.read_csv(resumed / "episodes.csv").query("episode > 5").steps) == {3}
    before, after = (
        torch.load(p)["state_dict"] for p in (start, resumed / "checkpoints/last.ckpt")
    )
    assert torch.equal(before["learner.weights.0"], after["learner.weights.0"])
    assert yaml.safe_load((resumed / "config.yaml").read_text())["model"]["lr"] == 1e-30


@pytest.mark.parametrize(
    "change",
    [
        "--model.runs=2",
        "--model.capacity=31",
        "--model.hidden=[8]",
        "--model.bias=false",
        "--model.target_period=5",
        "--model.sampler.similarity=none",
        "--seed_everything=3",
        "--trainer.max_epochs=3",
    ],
)
def test_overrides_that_cannot_apply_are_refused_by_name(finished, tmp_path, capsys, change):
    message = refusal(capsys, tmp_path, "--ckpt_path", finished / "checkpoints/last.ckpt", change)
    assert change.removeprefix("--").partition("=")[0].rpartition(".")[2] in message


def test_no_setting_changes_unnoticed_on_resuming(tmp_path, capsys):
    def bare_fit(*options):
        main(["fit", f"--trainer.default_root_dir={tmp_path}", "--model.env.max_steps=3", *options])
        return capsys.readouterr().err

    bare_fit("--model.gamma=0.5", "--trainer.max_epochs=1")
    folder = tmp_path / "lightning_logs/version_0"
    resume = f"--ckpt_path={folder}/checkpoints/last.ckpt", "--trainer.max_epochs=2"
    with pytest.raises(SystemExit, match="2"):
        bare_fit(*resume)
    message = capsys.readouterr().err
    assert "model.gamma would change from 0.5 to 0.9" in message
    assert f"--config {folder}/config.yaml" in message
    assert "model.gamma changes from 0.5 to 0.7" in bare_fit(*resume, "--model.gamma", "0.7")


def test_a_damaged_or_foreign_checkpoint_is_refused(finished, tmp_path, capsys):
    (cut := tmp_path / "cut.ckpt").write_bytes(
        (finished / "checkpoints/last.ckpt").read_bytes()[:999]
    )
    assert "cut.ckpt" in refusal(capsys, tmp_path, "--ckpt_path", cut)
    torch.save({"state_dict": {}}, cut)
    assert "format" in refusal(capsys, tmp_path, "--ckpt_path", cut)


@pytest.mark.parametrize("accident", ["full disk", "interrupt"])
def test_an_accident_leaves_whole_files_to_resume_from(finished, tmp_path, monkeypatch, accident):
    save, step = Trainer.save_checkpoint, SarsaModule._step

    def save_until_full(trainer, path, **options):
        if trainer.current_epoch < 2:
            return save(trainer, path, **options)
        Path(path).write_bytes(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    def step_until_interrupted(module, cohort):
        ended = step(module, cohort)
        if module.current_epoch == 2:
            raise KeyboardInterrupt
        return ended

    with monkeypatch.context() as patch:
        patch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore Ctrl-C for good
        if accident == "full disk":
            patch.setattr(Trainer, "save_checkpoint", save_until_full)
        else:
            patch.setattr(SarsaModule, "_step", step_until_interrupted)
        with pytest.raises(SystemExit):
            fit(tmp_path, "--checkpoint_seconds=0")
    folder = tmp_path / "lightning_logs/version_0"
    assert 1 < len(lines := episodes(folder).splitlines()) < 16
    assert set(lines) < set(episodes(finished).splitlines())
    (checkpoint,) = (folder / "checkpoints").iterdir()
    resumed = fit(tmp_path, "--ckpt_path", checkpoint)
    assert episodes(resumed) == episodes(finished)
    saved = [torch.load(folder / "checkpoints/last.ckpt") for folder in (resumed, finished)]
    torch.testing.assert_close(saved[0]["state_dict"], saved[1]["state_dict"], atol=0, rtol=0)


@pytest.mark.cuda
def test_a_gpu_fit_logs_and_resumes_on_the_cpu(tmp_path):
    folder = fit(tmp_path, "--trainer.accelerator=gpu", "--trainer.max_epochs=2")
    assert events(folder).Images("grid/replay_mass")
    resumed = fit(tmp_path, "--ckpt_path", folder / "checkpoints/last.ckpt")
    assert len(pd.read_csv(resumed / "episodes.csv")) == 15


def test_play_scores_and_films_the_greedy_policy(finished, tmp_path, capsys):
    path = finished / "checkpoints/last.ckpt"
    main(["play", str(path), "--run=2", "--episodes=3", f"--gif={tmp_path / 'film.gif'}"])
    steps, _ = SarsaModule.load_from_checkpoint(path).score(3)
    assert f"{steps[2].mean():.1f} steps per episode" in capsys.readouterr().out
    assert Image.open(tmp_path / "film.gif").size == (48, 32)
    with pytest.raises(SystemExit, match="2"):
        main(["play", str(finished), "--run=3"])  # A fit's folder stands for its checkpoint.
    assert "--run must be from 0 to 2" in capsys.readouterr().err


def test_a_fit_of_format_1_loads_with_its_config(tmp_path):
    (path := tmp_path / "checkpoints/last.ckpt").parent.mkdir()
    path.write_bytes((Path(__file__).parent / "formats/1/last.ckpt").read_bytes())
    with pytest.raises(ValueError, match=r"config\.yaml"):
        SarsaModule.load_from_checkpoint(path)
    model = {"runs": 2, "capacity": 60, "hidden": [4], "env.max_steps": 25, "sampler.tau": 0.1}
    config = load_config(overrides={f"model.{name}": value for name, value in model.items()})
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    assert len(SarsaModule.load_from_checkpoint(path).episodes) == 6


def test_configs_in_the_wrong_order_are_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config", "agents/uniform", "-c", "blocking_maze"])
    assert "overwrites model.sampler.alpha" in capsys.readouterr().err
    with pytest.raises(ValueError, match="task's config first"):
        load_config("agents/online", "random_walk")
    assert load_config("agents/recency", "blocking_maze") == load_config("blocking_maze")
    with pytest.warns(UserWarning, match="overwrites model.lr"), pytest.raises(SystemExit):
        main(["fit", "--model.lr", "0.1", "--config=blocking_maze", "--print_config"])


def test_a_slurm_job_is_not_taken_for_one_rank_of_many(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # As Lightning sets it on import.
    assert len(events(folder := fit(tmp_path)).Scalars("episode/steps")) == 5
    assert episodes(folder) == episodes(finished)
    assert len(train(load_config("blocking_maze", overrides=SMALL)).episodes) == 15


@pytest.mark.skipif(not find_spec("mujoco"), reason="needs the mujoco extra")
def test_sac_is_fitted_branched_and_played_from_its_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = ["--model.env.max_episode_steps=5", "--model.warm_up=8", "--model.capacity=50"]
    main(["fit", "--config=half_cheetah", *small, "--trainer.max_epochs=2"])
    trunk, branch = (tmp_path / f"logs/lightning_logs/version_{n}" for n in range(2))
    resume = f"--config={trunk}/config.yaml", f"--ckpt_path={trunk}/checkpoints/last.ckpt"
    uniform = "--model.sampler=rb_torchrl.rivals.UniformSampler"
    main(["fit", *resume, uniform, "--trainer.max_epochs=3"])
    assert episodes(branch).startswith(episodes(trunk))
    assert events(branch).Scalars("replay/effective_sample_size")[-1].value == pytest.approx(15)
    main(["play", f"{branch}/checkpoints/last.ckpt", "--episodes=1", "--no-gif"])
    assert "5.0 steps per episode" in capsys.readouterr().out.splitlines()[-1]
