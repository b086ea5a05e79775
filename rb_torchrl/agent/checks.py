"""Refusals, by name, of settings that cannot work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rb_torchrl.limits import MOST_RUNS
from rb_torchrl.replay.inputs import PerRun

SEEDS_PER_GLOBAL_SEED = 2**20


def require(holds: bool, name: str, value: object, what_works: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {what_works}, got {value!r}")


def require_counts(**values: int | None) -> None:
    for name, value in values.items():
        require(value is None or value >= 1, name, value, "at least 1")


def run_seeds(runs: int, seeds: Sequence[int] | None) -> list[int]:
    """`seeds` if given. Otherwise a range that depends on torch's seed and meets no other's."""
    require(1 <= runs <= MOST_RUNS, "runs", runs, f"from 1 to {MOST_RUNS:,}")
    if seeds is None:
        first = torch.initial_seed() % 2**32 * SEEDS_PER_GLOBAL_SEED
        return list(range(first, first + runs))
    require(min(seeds, default=-1) >= 0, "seeds", seeds, "one or more integers from 0 up")
    require(runs in (1, len(seeds)), "runs", runs, f"{len(seeds)}, the number of seeds")
    return [int(seed) for seed in seeds]


def _by_run(name: str, value: PerRun, runs: int) -> np.ndarray:
    values = np.array(value, np.float64)
    require(values.shape in ((), (runs,)), name, value, f"one number, or {runs}: one for each run")
    return np.full(runs, values)


def step_sizes(lr: PerRun, runs: int) -> np.ndarray:
    sizes = _by_run("lr", lr, runs)
    require(bool(((sizes > 0) & (sizes < np.inf)).all()), "lr", lr, "finite and above 0")
    return sizes


def schedules(epsilon: PerRun, decay: PerRun, floor: float, runs: int) -> np.ndarray:
    """Each run's row of `epsilon_schedule`'s argument."""
    columns = []
    for name, value in (("epsilon", epsilon), ("epsilon_decay", decay)):
        columns.append(values := _by_run(name, value, runs))
        require(bool(((values >= 0) & (values <= 1)).all()), name, value, "from 0 to 1")
    least = columns[0].min()
    require(0 <= floor <= least, "min_epsilon", floor, f"from 0 to {least}")
    return np.stack([*columns, np.full(runs, floor)], 1)


def budget(max_epochs: int | None) -> float:
    """Each run's number of episodes. Lightning spells "no limit" as None or -1."""
    return np.inf if max_epochs is None or max_epochs < 0 else max_epochs


def check_trainer(trainer: Any, takes_max_steps: bool = False) -> None:
    """Lightning would accept these and then ignore them, or train something else."""
    one_batch = "an epoch is one episode of every run; set max_epochs or max_time"
    scale_out = "use `rb-torchrl sweep`, model.runs or model.copies to scale out"
    own_updates = "the module makes its own float32 updates"
    no_evaluation = "there is no validation loop"
    clipping = "the module makes its own updates; OffPolicyModule has model.max_grad_norm"
    # Lightning itself refuses gradient accumulation under manual optimisation.
    for name, value, works, why in (
        ("num_nodes", trainer.num_nodes, 1, scale_out),
        ("devices", trainer.world_size, 1, scale_out),
        ("precision", trainer.precision, "32-true", own_updates),
        ("gradient_clip_val", trainer.gradient_clip_val or None, None, clipping),
        ("gradient_clip_algorithm", trainer.gradient_clip_algorithm, None, clipping),
        ("fast_dev_run", trainer.fast_dev_run, False, one_batch),
        ("max_steps", -1 if takes_max_steps else trainer.max_steps, -1, one_batch),
        ("min_steps", trainer.min_steps, None, one_batch),
        ("overfit_batches", trainer.overfit_batches, 0, one_batch),
        ("limit_train_batches", trainer.limit_train_batches, 1, one_batch),
        ("val_check_interval", trainer.val_check_interval, 1, no_evaluation),
        ("check_val_every_n_epoch", trainer.check_val_every_n_epoch, 1, no_evaluation),
    ):
        if value != works:
            raise ValueError(f"trainer.{name} must be {works}, got {value}: {why}")
