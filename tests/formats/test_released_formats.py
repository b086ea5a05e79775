"""Files in each released format open whole, and go on as they would have.

Run this file to add a folder for a new format. Never rewrite an old one.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyReplayBuffer, RecencyWriter
from rb_torchrl.cli import main

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))
EACH_FORMAT = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def new_buffer():
    return RecencyReplayBuffer(
        storage=LazyTensorStorage(120),
        alpha=0.6,
        beta=0.4,
        writer=RecencyWriter(evict="redundant"),
        generator=torch.Generator().manual_seed(0),
    )


def play(buffer, steps):
    """The rows that are drawn. The reward changes at step 15, after the save."""
    drawn = []
    for step in steps:
        state = (np.arange(16 * step, 16 * step + 16) * 0.37 % 1)[:, None]
        rows = {"observation": state, "action": np.zeros(16, int), "reward": [step >= 15] * 16}
        buffer.extend(TensorDict(rows | {"name": np.arange(16) + 16 * step}, [16]))
        batch = buffer.sample(8)
        buffer.update_priority(batch["index"], batch["name"] % 5)
        drawn += batch["name"].tolist()
    return drawn


def fit(root, episodes, *more):
    model = "runs=2", "capacity=60", "hidden=[4]", "env.max_steps=25", "sampler.tau=0.1"
    options = [f"--trainer.max_epochs={episodes}", f"--trainer.default_root_dir={root}", *more]
    main(["fit", "--trainer.enable_progress_bar=false", *options, *(f"--model.{m}" for m in model)])
    return torch.load(next(Path(root).rglob("last.ckpt")), weights_only=True)


@EACH_FORMAT
def test_a_saved_buffer(folder):
    unbroken, loaded = new_buffer(), new_buffer()
    play(unbroken, range(12))
    loaded.loads(folder)
    assert (loaded[:] == unbroken[:]).all()
    assert torch.equal(loaded.sampler.counts(), unbroken.sampler.counts())
    assert play(loaded, range(12, 25)) == play(unbroken, range(12, 25))
    assert loaded.sampler.stats()["changes"] > 0


@EACH_FORMAT
def test_a_checkpoint(folder, tmp_path):
    resumed = fit(tmp_path / "resumed", 5, f"--ckpt_path={folder / 'last.ckpt'}")
    unbroken = fit(tmp_path / "unbroken", 5)
    # Another processor rounds the saved part of the training differently.
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=5e-5, rtol=0)
    first, second = (path.read_text() for path in tmp_path.rglob("episodes.csv"))
    assert first == second


if __name__ == "__main__":
    target, buffer = Path(__file__).parent / sys.argv[1], new_buffer()
    target.mkdir()
    play(buffer, range(12))
    buffer.dumps(target)
    with TemporaryDirectory() as scratch:
        fit(scratch, 3)
        (target / "last.ckpt").write_bytes(next(Path(scratch).rglob("last.ckpt")).read_bytes())
