"""The parser of configs, and the modules and quiet fits that they describe."""

import json
import logging
import re
import warnings
from argparse import ArgumentError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from inspect import signature
from pathlib import Path
from pydoc import locate
from typing import Any

import numpy as np
import yaml
from jsonargparse import ActionConfigFile, Namespace
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.environments import LightningEnvironment

from rb_torchrl.agent.base import AgentModule
from rb_torchrl.agent.checks import require
from rb_torchrl.agent.layering import check_order, find_own_classes, module_named
from rb_torchrl.agent.off_policy.module import OffPolicyModule
from rb_torchrl.agent.sarsa.module import SarsaModule
from rb_torchrl.own_code import WHERE
from rb_torchrl.shipped import find_config

MODULES: dict[str, type[AgentModule]] = {m.KIND: m for m in (SarsaModule, OffPolicyModule)}
TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 300,
    "default_root_dir": "logs",
    "log_every_n_steps": 5,
    "enable_model_summary": False,
}
# Lightning's advice on data loaders and on the CPU, and a deprecation inside Lightning itself.
NOISE = ".*(number of training batches|does not have many workers|GPU available but|LeafSpec).*"
# What jsonargparse puts around the cause of an error in a class's options.
TYPE_DUMPS = r"Type \S*Callable.* expects a function or a callable class: | Got value: Namespace.*"


class Parser(LightningArgumentParser):
    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        """Without the default classes' own defaults, which any other class would inherit."""
        defaults = super().get_defaults(*args, **kwargs)
        for part in ("model.env", "model.sampler", "model.writer", "model.optimizer"):
            if isinstance(spec := defaults.get(part), Namespace):
                owner: Any = locate(spec.class_path)
                for name, parameter in signature(owner.__init__).parameters.items():
                    if parameter.default is not parameter.empty:
                        spec.init_args.pop(name, None)
        return defaults


def module_class(kind: object) -> type[AgentModule]:
    require(isinstance(kind, str) and kind in MODULES, "module", kind, " or ".join(MODULES))
    return MODULES[str(kind)]


def chosen_module(arguments: Sequence[str]) -> type[AgentModule]:
    """The module that a command line trains, once its configs are in order and can be imported."""
    check_order(arguments)
    find_own_classes(arguments)
    return module_class(module_named(arguments) or SarsaModule.KIND)


def add_fit_options(parser: LightningArgumentParser) -> None:
    """What a config may hold besides `model`, `trainer` and `seed_everything`."""
    parser.add_argument(
        "--module",
        choices=list(MODULES),
        default=SarsaModule.KIND,
        help="The LightningModule, which decides the options under `model`.",
    )
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to continue from.")
    parser.add_argument(
        "--checkpoint_seconds",
        type=float,
        default=60.0,
        help="The least time between two checkpoints. One is also saved at the end.",
    )
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})


def refuse_blanks(options: dict[str, Any], owner: Any, path: str = "model") -> None:
    """A key with no value reads as None, which the parser lets through whatever the type."""
    parameters = signature(owner.__init__).parameters
    for name, value in options.items():
        if isinstance(value, dict) and "class_path" in value:
            refuse_blanks(value.get("init_args", {}), locate(value["class_path"]), f"{path}.{name}")
        elif value is None and name in parameters:
            parameter = parameters[name]
            optional = parameter.default is None or "None" in str(parameter.annotation)
            require(optional, f"{path}.{name}", value, "given a value")


def load_config(*names: str | Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Merge configs, later over earlier, then `overrides` such as `{"model.sampler.tau": 0.1}`.

    The result is plain data with every default filled in, as `rb-torchrl fit` would see it.
    """
    arguments = [f"--config={find_config(name)}" for name in names]
    for key, value in (overrides or {}).items():
        text = value if isinstance(value, str) else json.dumps(value, default=np.ndarray.tolist)
        arguments.append(f"--{key}={text}")
    parser = _parser(chosen_module(arguments).KIND)
    with value_errors():
        return yaml.safe_load(parser.dump(parser.parse_args(arguments), skip_unset=False))


def build_module(config: dict[str, Any]) -> Any:
    """The module that `rb-torchrl fit` would build. Like it, this sets the global seed."""
    seed = config.get("seed_everything", 0)
    if seed is not False:
        seed_everything(None if seed is True else seed, verbose=False)
    owner = module_class(config.get("module", SarsaModule.KIND))
    with value_errors():
        parsed = _parser(owner.KIND).parse_object({"model": config.get("model", {})})
        del parsed["trainer"]
        refuse_blanks(parsed.model.as_dict(), owner)
        return _parser(owner.KIND).instantiate(parsed).model


def train(config: dict[str, Any], progress: Callable[[int], object] | None = None) -> Any:
    """Fit with no logger, checkpoint or output, and give the trained module.

    It continues from `config["ckpt_path"]` if that is given. `progress` is called with the number
    of each episode once every run has ended it.
    """

    def report(trainer: Trainer, _: AgentModule) -> None:
        if progress is not None:
            progress(trainer.current_epoch + 1)

    fit_quietly(module := build_module(config), config, report)
    return module


def fit_quietly(
    module: AgentModule, config: dict[str, Any], after_epoch: Callable[[Trainer, Any], None]
) -> None:
    """Of `config["trainer"]`, only `max_epochs`, `accelerator` and `devices` count."""
    options = TRAINER_DEFAULTS | config.get("trainer", {})
    with quiet_lightning():
        Trainer(
            **{name: options[name] for name in ("max_epochs", "accelerator", "devices")},
            barebones=True,
            callbacks=[LambdaCallback(on_train_epoch_end=after_epoch)],
            plugins=one_process(),
        ).fit(module, ckpt_path=config.get("ckpt_path"), weights_only=True)


def one_process() -> LightningEnvironment:
    """Without this plugin, Lightning takes a fit in a SLURM or MPI job for one rank of many."""
    return LightningEnvironment()


@contextmanager
def value_errors() -> Iterator[None]:
    """The parser's complaints, as the `ValueError` that they are to a caller."""
    try:
        yield
    except ArgumentError as error:
        message = re.sub(TYPE_DUMPS, "", str(error))
        hint = f"\nIf the module is your own, {WHERE}" * ("No module named" in message)
        raise ValueError(message + hint) from error


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without the banners of Lightning and TorchRL, or warnings that do not apply here."""
    names = "lightning.pytorch", "lightning.fabric", "torchrl"
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", NOISE)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@cache
def _parser(kind: str) -> Parser:
    parser = Parser(exit_on_error=False)
    parser.add_argument("--config", action=ActionConfigFile)
    parser.add_argument("--seed_everything", type=bool | int, default=0)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_lightning_class_args(MODULES[kind], "model")
    add_fit_options(parser)
    return parser
