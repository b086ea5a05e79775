"""Each partition behaves as it would alone."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from rb_torchrl import RecencyReplayBuffer, RecencyWriter

CAPACITY = 150


def history(make_sampler, runs, tau, evict, steps):
    """The rows drawn by each run, and its last probabilities. Run 1 stops early."""
    alphas = [0.3 + 0.2 * run for run in runs]
    sampler = make_sampler(CAPACITY * len(runs), alphas, 0.5, tau=tau, min_weight=0.01)
    sampler.partition(runs)
    storage = LazyTensorStorage(CAPACITY * len(runs), device=make_sampler.device)
    replay = RecencyReplayBuffer(
        storage=storage, sampler=sampler, writer=RecencyWriter(evict=evict)
    )
    rngs = {run: np.random.default_rng(run) for run in runs}
    drawn = {run: [] for run in runs}
    for step in range(steps):
        active = [run for run in runs if run != 1 or step < steps // 5]
        if not active:
            break
        sampler.active = [runs.index(run) for run in active]
        # Only run 2 has continuous states, so only it should come to use cells.
        state = torch.tensor([rngs[r].integers(3) + (r == 2) * rngs[r].random() for r in active])
        row = {
            "observation": state.view(-1, 1),
            "action": torch.zeros(len(active), dtype=torch.long),
            "reward": torch.full([len(active)], float(step > steps // 2)),
            "name": torch.tensor(active) * 1000 + step,
        }
        replay.extend(TensorDict(row, [len(active)]))
        batch = replay.sample(4 * len(active)).cpu()
        replay.update_priority(batch["index"], (batch["name"] % 7) * (1 + batch["name"] // 1000))
        for run, own in zip(active, batch.split(4), strict=True):
            drawn[run].append((own["name"].tolist(), own["priority_weight"].tolist()))
    return {run: (drawn[run], sampler.probabilities(i).tolist()) for i, run in enumerate(runs)}


@pytest.mark.parametrize(("tau", "evict"), [(0.05, "fifo"), ("auto", "redundant")])
def test_a_run_is_the_same_alone_and_among_others(make_sampler, gpu, tau, evict):
    steps = 15 if gpu else 200
    together = history(make_sampler, [0, 1, 2], tau, evict, steps)
    for run in range(3):
        assert history(make_sampler, [run], tau, evict, steps)[run] == together[run]
        assert {name // 1000 for names, _ in together[run][0] for name in names} == {run}


def test_a_batch_must_divide_among_the_active_runs(make_sampler):
    sampler = make_sampler(6, 0.5, 0.5, similarity="none")
    sampler.partition([1, 2, 3])
    replay = RecencyReplayBuffer(storage=LazyTensorStorage(6), sampler=sampler)
    with pytest.raises(ValueError, match="3 active runs"):
        replay.extend(TensorDict({"x": torch.zeros(2)}, [2]))
    replay.extend(TensorDict({"x": torch.zeros(3)}, [3]))
    with pytest.raises(ValueError, match="multiple of 3, got 4"):
        replay.sample(4)
