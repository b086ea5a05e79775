"""Files in each released format open whole, and go on as they would have.

`expected.pt` holds what the release that wrote a folder's files reported of them. Run this file to
add a folder for a new format. Never rewrite an old one.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer, RecencyWriter
from rb_torchrl.cli import main
from rb_torchrl.rivals import CuriousSampler

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))
EACH_FORMAT = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
SAMPLERS = {
    "auto": lambda: RecencyPrioritizedSampler(160, 0.7, 0.3, eps=1e-3),
    "fixed": lambda: RecencyPrioritizedSampler(160, 0.7, 0.3, tau=0.05),
    "cosine": lambda: RecencyPrioritizedSampler(160, 0.7, 0.3, tau=0.05, similarity="cosine"),
    "curious": lambda: CuriousSampler(160, bonus=30.0),
    "redundant": lambda: RecencyPrioritizedSampler(120, 0.6, 0.4),
}


def new_buffer(name):
    sampler = SAMPLERS[name]()
    return RecencyReplayBuffer(
        storage=LazyTensorStorage(sampler.max_size),
        sampler=sampler,
        writer=RecencyWriter(evict="redundant" if name == "redundant" else "fifo"),
        generator=torch.Generator().manual_seed(0),
    )


def place(folder, name):
    return folder if name == "redundant" else folder / name


def play(buffer, steps, change=8):
    """The rows that are drawn. One of three states changes its reward at step `change`."""
    drawn = []
    for step in steps:
        names = np.arange(16 * step, 16 * step + 16)
        rows = {"observation": names % 3, "action": np.zeros(16, int), "name": names}
        buffer.extend(TensorDict(rows | {"reward": (names % 3 == 0) * float(step >= change)}, [16]))
        batch = buffer.sample(8)
        buffer.update_priority(batch["index"], batch["name"] % 5)
        drawn += batch["name"].tolist()
    return drawn


def facts(buffer):
    sampler = buffer.sampler
    found = {
        name: getattr(sampler, name)() for name in ("probabilities", "counts", "decay", "stats")
    }
    return found | {"names": buffer[:]["name"].clone()}


def fit(root, episodes, *more, tau=0.1):
    model = "runs=2", "capacity=60", "hidden=[4]", "env.max_steps=25", f"sampler.tau={tau}"
    options = [f"--trainer.max_epochs={episodes}", f"--trainer.default_root_dir={root}", *more]
    main(["fit", "--trainer.enable_progress_bar=false", *options, *(f"--model.{m}" for m in model)])
    return torch.load(next(Path(root).rglob("last.ckpt")), weights_only=True)


@EACH_FORMAT
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("part", ["buffer", "sampler"])
def test_a_saved_buffer(folder, name, part):
    expected, buffer = torch.load(folder / "expected.pt")[name], new_buffer(name)
    settings = repr(buffer.sampler)
    if name != "curious":
        buffer.sampler.alpha, buffer.sampler.tau = 0.1, 2.0 if name == "auto" else "auto"
    buffer.loads(place(folder, name))
    if part == "sampler":
        buffer.sampler.clear()
        buffer.sampler.load_state_dict(torch.load(place(folder, name) / "buffer.pt")["sampler"])
    found = facts(buffer)
    assert repr(buffer.sampler) == settings
    for fact in ("names", "probabilities", "counts", "decay"):
        torch.testing.assert_close(found[fact], expected[fact], rtol=1e-12, atol=1e-12)
    for stat in found["stats"].keys() - {"groups"}:
        assert found["stats"][stat] == pytest.approx(expected["stats"][stat])
    if name in ("fixed", "cosine"):
        assert play(buffer, range(12, 16)) == expected["next_draws"]


@EACH_FORMAT
def test_a_loaded_default_keeps_its_fades_and_finds_the_next_change(folder):
    (buffer := new_buffer("auto")).loads(folder / "auto")
    faded = buffer[:]["name"][buffer.sampler.decay() > 1]
    play(buffer, range(12, 14))
    assert (buffer.sampler.decay()[torch.isin(buffer[:]["name"], faded)] > 1).sum() > 10
    play(buffer, range(14, 18), change=99)
    rewarded = buffer[:]["reward"] == 1
    assert buffer.sampler.probabilities()[rewarded].sum() < 0.05 < rewarded.double().mean()


@EACH_FORMAT
def test_a_checkpoint_of_the_default(folder, tmp_path):
    path = folder / "auto" / "last.ckpt"
    saved = torch.load(path)["rb_torchrl"]
    resumed = fit(tmp_path, 5, f"--ckpt_path={path}", tau="auto")["rb_torchrl"]
    writes = [state["memory"]["sampler"]["arrays"]["writes"] for state in (saved, resumed)]
    assert (writes[1] - writes[0]).tolist() == [2 * 25] * 2


@EACH_FORMAT
def test_a_checkpoint(folder, tmp_path):
    resumed = fit(tmp_path / "resumed", 5, f"--ckpt_path={folder / 'last.ckpt'}")
    unbroken = fit(tmp_path / "unbroken", 5)
    # Another processor rounds the saved part of the training differently.
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=5e-5, rtol=0)
    first, second = (path.read_text() for path in tmp_path.rglob("episodes.csv"))
    assert first == second


if __name__ == "__main__":
    target, expected = Path(__file__).parent / sys.argv[1], {}
    target.mkdir()
    for name in SAMPLERS:
        play(buffer := new_buffer(name), range(12))
        buffer.dumps(place(target, name))
        expected[name] = facts(buffer) | {"next_draws": play(buffer, range(12, 16))}
    torch.save(expected, target / "expected.pt")
    for tau, folder in ((0.1, target), ("auto", target / "auto")):
        with TemporaryDirectory() as scratch:
            fit(scratch, 3, tau=tau)
            (folder / "last.ckpt").write_bytes(next(Path(scratch).rglob("last.ckpt")).read_bytes())
