"""Refusals, by name, of settings that cannot work."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rb_torchrl.replay.inputs import PerRun
from rb_torchrl.replay.saving.migrations import FORMAT

if TYPE_CHECKING:
    from rb_torchrl.agent.module import SarsaModule

SEEDS_PER_GLOBAL_SEED = 2**20


def require(holds: bool, name: str, value: object, what_works: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {what_works}, got {value!r}")


def require_counts(**values: int | None) -> None:
    for name, value in values.items():
        require(value is None or value >= 1, name, value, "at least 1")


def run_seeds(runs: int, seeds: Sequence[int] | None) -> list[int]:
    """`seeds` if given. Otherwise a range that depends on torch's seed and meets no other's."""
    require(1 <= runs <= SEEDS_PER_GLOBAL_SEED, "runs", runs, f"from 1 to {SEEDS_PER_GLOBAL_SEED}")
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


def check_trainer(trainer: Any) -> None:
    """Lightning would accept these and then ignore them, or train something else."""
    one_batch = "an epoch is one episode of every run; set max_epochs or max_time"
    scale_out = "use model.runs or `rb-torchrl sweep` to scale out"
    own_updates = "the module makes its own float32 updates"
    no_evaluation = "there is no validation loop"
    # Lightning itself refuses gradient clipping and accumulation under manual optimisation.
    for name, value, works, why in (
        ("num_nodes", trainer.num_nodes, 1, scale_out),
        ("devices", trainer.world_size, 1, scale_out),
        ("precision", trainer.precision, "32-true", own_updates),
        ("gradient_clip_algorithm", trainer.gradient_clip_algorithm, None, own_updates),
        ("fast_dev_run", trainer.fast_dev_run, False, one_batch),
        ("max_steps", trainer.max_steps, -1, one_batch),
        ("min_steps", trainer.min_steps, None, one_batch),
        ("overfit_batches", trainer.overfit_batches, 0, one_batch),
        ("limit_train_batches", trainer.limit_train_batches, 1, one_batch),
        ("val_check_interval", trainer.val_check_interval, 1, no_evaluation),
        ("check_val_every_n_epoch", trainer.check_val_every_n_epoch, 1, no_evaluation),
    ):
        if value != works:
            raise ValueError(f"trainer.{name} must be {works}, got {value}: {why}")


def structure(module: "SarsaModule") -> dict[str, Any]:
    """The settings that the saved state depends on. All others may change on resuming."""
    network = module.learner.network
    shapes = [weight for weight, *_ in network.layers]
    return {
        "model.runs": module.runs,
        "model.seeds (or seed_everything)": module.seeds,
        "model.env": type(module.task.env).__name__,
        "model.hidden": shapes if network.bias else [*shapes, "model.bias: false"],
        "model.capacity": module.memory.capacity,
        "whether model.batch_size leaves room for replay": module.memory.draws > 0,
        "whether model.target_period is set": module.learner.target_period is not None,
    }


def check_checkpoint(
    checkpoint: Mapping[str, Any], module: "SarsaModule", episodes: int | None
) -> None:
    """Refuse a checkpoint that does not fit `module`, or is past `episodes` already."""
    found = checkpoint.get("rb_torchrl", {}).get("format")
    if found not in range(1, FORMAT + 1):  # Only the buffer's part differs between formats.
        raise ValueError(
            f"ckpt_path must be a checkpoint of SarsaModule in a format from 1 to {FORMAT}, "
            f"got format {found}"
        )
    for name, value in structure(module).items():
        if value != (saved := checkpoint["rb_torchrl"]["structure"][name]):
            raise ValueError(
                f"{name} cannot change on resuming: the checkpoint has {saved}, got {value}. "
                "Resume with the config.yaml of that fit"
            )
    most = int(checkpoint["rb_torchrl"]["tally"]["ended"].max())
    enough = f"at least {most}, the most episodes that a run of the checkpoint has ended"
    require(most <= budget(episodes), "trainer.max_epochs", episodes, enough)
