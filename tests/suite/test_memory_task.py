"""The memory task needs memory, and its two changes differ only in what can be seen."""

import pytest
import torch

from benchmarks import memory_task as task

CUES = torch.arange(task.ROOMS).repeat_interleave(task.ROOMS)
ACTIONS = torch.arange(task.ROOMS).repeat(task.ROOMS)[:, None].expand(-1, task.STEPS)


def pay(change):
    """The return of each cue, by row, and each door, by column."""
    return task.play(CUES, ACTIONS, change)["next", "reward"].sum(1).view(task.ROOMS, task.ROOMS)


@pytest.mark.parametrize("change", [None, "doors", "cues"])
def test_without_the_cue_every_door_is_right_once_in_four(change):
    assert len(task.play(CUES, ACTIONS, change)["observation"][:, 1:].unique(dim=0)) == 1
    assert pay(change).mean(0).tolist() == [0.25] * 4
    assert pay(change).amax(1).tolist() == [1] * 4


def test_both_changes_make_the_same_other_doors_pay():
    assert torch.equal(pay("doors"), pay("cues"))
    assert not (pay(None) * pay("doors")).any()


def test_only_new_doors_show_in_the_observations():
    old, doors, cues = (
        task.play(CUES, ACTIONS, change)["next", "observation"]
        for change in (None, "doors", "cues")
    )
    assert torch.equal(old, cues)
    assert (old != doors)[:, -1].all()


def test_a_lucky_round_is_not_a_recovery():
    after = [0, 1, 0.5] + [1] * (task.AFTER - 3)
    run = {"success": [1] * task.BEFORE + after}
    assert task.episodes_to_recover(run) == 3 * task.EPISODES
    assert task.episodes_lost(run) == 1.5 * task.EPISODES
