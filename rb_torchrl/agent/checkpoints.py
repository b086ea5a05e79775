"""Reads a checkpoint without running code from it, and refuses one that does not fit."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
import yaml

from rb_torchrl.agent import recipes
from rb_torchrl.agent.checks import budget, require
from rb_torchrl.atomic import can_map
from rb_torchrl.replay.saving.migrations import FORMAT

if TYPE_CHECKING:
    from rb_torchrl.agent.base import AgentModule

Source = str | Path | IO[bytes]


def read_checkpoint(source: Source, mapped: bool = False) -> dict[str, Any]:
    """A checkpoint's content, on the CPU. If `mapped`, tensors are read only when they are used."""
    if isinstance(source, str | Path) and not Path(source).is_file():
        raise FileNotFoundError(f"the checkpoint must be a file, got {str(source)!r}")
    mapped = mapped and can_map()
    try:
        checkpoint = dict(torch.load(source, map_location="cpu", weights_only=True, mmap=mapped))
    except Exception as error:  # torch raises a different kind for each sort of damage
        raise ValueError(
            f"the checkpoint must be a whole one of `rb-torchrl fit`, got {str(source)!r}, "
            "which cannot be read as one"
        ) from error
    return checkpoint


def kind_of(checkpoint: Mapping[str, Any]) -> str:
    """The `KIND` of the module that saved it."""
    found = checkpoint.get("rb_torchrl", {}).get("format")
    if found not in range(1, FORMAT + 1):
        raise ValueError(
            f"the checkpoint must be one of rb_torchrl in a format from 1 to {FORMAT}, "
            f"got format {found}"
        )
    return checkpoint["rb_torchrl"].get("module", "sarsa")


def check_kind(checkpoint: Mapping[str, Any], kind: str) -> None:
    if (saved := kind_of(checkpoint)) != kind:
        raise ValueError(f"the checkpoint is of the module {saved!r}, and cannot serve {kind!r}")


def check_checkpoint(
    checkpoint: Mapping[str, Any], module: "AgentModule", episodes: int | None
) -> None:
    """Refuse a checkpoint that does not fit `module`, or is past `episodes` already."""
    check_kind(checkpoint, module.KIND)
    for name, value in module.structure().items():
        if value != (saved := checkpoint["rb_torchrl"]["structure"][name]):
            raise ValueError(
                f"{name} cannot change on resuming: the checkpoint has {saved}, got {value}. "
                "Resume with the config.yaml of that fit"
            )
    most = int(checkpoint["rb_torchrl"]["tally"]["ended"].max())
    enough = f"at least {most}, the most episodes that a run of the checkpoint has ended"
    require(most <= budget(episodes), "trainer.max_epochs", episodes, enough)


def changed_settings(checkpoint: Mapping[str, Any], module: "AgentModule") -> dict[str, str]:
    """The options in which `module` differs from the one that was saved, and how."""
    if (kind := kind_of(checkpoint)) != module.KIND:
        return {"module": f"from {kind} to {module.KIND}"}
    saved = checkpoint["rb_torchrl"].get("recipe", {}).get("arguments", {})  # None in format 1.
    before = dict(recipes.flattened(saved, "model."))
    return {
        name: f"from {before[name]} to {value}"
        for name, value in recipes.flattened(module.recipe["arguments"], "model.")
        if before.get(name, value) != value
    }


def saved_arguments(
    checkpoint: Mapping[str, Any],
    source: Source,
    owner: type,
    given: Collection[str],
    trusted: Collection[str],
) -> dict[str, Any]:
    """The arguments of `owner` that the checkpoint holds and that are not `given`."""
    parameters = inspect.signature(owner).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def wanted(name: str) -> bool:
        return name not in given and (takes_any or name in parameters)

    recipe = checkpoint["rb_torchrl"].get("recipe") or _old_recipe(checkpoint, source, given)
    if missing := list(filter(wanted, recipe["missing"])):
        raise ValueError(
            f"the checkpoint does not hold {' and '.join(missing)}, since it keeps only classes, "
            f"partials and plain data. Give load_from_checkpoint {'=..., '.join(missing)}=..."
        )
    # A subclass may have called `save_hyperparameters`.
    own = {k: v for k, v in checkpoint.get("hyper_parameters", {}).items() if k in parameters}
    saved = recipe["arguments"] | own
    return {name: recipes.rebuild(saved[name], trusted) for name in filter(wanted, saved)}


def _old_recipe(
    checkpoint: Mapping[str, Any], source: Source, given: Collection[str]
) -> dict[str, Any]:
    """Format 1 kept no arguments, but a fit's folder has them in its config.yaml."""
    seeds = {"seeds": checkpoint["rb_torchrl"]["structure"]["model.seeds (or seed_everything)"]}
    if given:
        return {"arguments": seeds, "missing": []}
    config = Path(source).resolve().parents[1] if isinstance(source, str | Path) else Path()
    if not (config := config / "config.yaml").is_file():
        raise ValueError(
            f"a checkpoint of format 1 holds no arguments, and there is no {config} to give them. "
            "Restore that file, or give load_from_checkpoint the module's arguments"
        )
    model = yaml.safe_load(config.read_bytes())["model"]
    for part in ("env", "sampler", "writer", "buffer"):
        if isinstance(model.get(part), str):
            model[part] = {"class_path": model[part]}
    if isinstance(model["sampler"], dict):  # As text there, and of no use to a loaded policy.
        model["sampler"].get("init_args", {}).pop("dtype", None)
    return {"arguments": model | seeds, "missing": []}
