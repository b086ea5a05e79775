import pytest
import torch
from lightning.pytorch import Trainer

from rb_torchrl.agent.config import quiet_lightning


@pytest.fixture(scope="session")
def fit():
    """Trains a module for some episodes, quietly, and gives it back."""

    def run(module, episodes, ckpt_path=None, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        defaults = quiet | {"accelerator": "cpu", "devices": 1, "enable_model_summary": False}
        with quiet_lightning():
            Trainer(max_epochs=episodes, **defaults | options).fit(module, ckpt_path=ckpt_path)
        return module

    return run


@pytest.fixture
def assert_same_run():
    """Holds a run of one module to a run of another: every episode, every bit of every weight."""

    def check(module, run, other, other_run):
        episodes = [
            [e[1:] for e in m.tally.by_run[r]] for m, r in ((module, run), (other, other_run))
        ]
        assert episodes[0] == episodes[1] != []
        for ours, theirs in zip(module.parameters(), other.parameters(), strict=True):
            assert torch.equal(ours[run], theirs[other_run])

    return check
