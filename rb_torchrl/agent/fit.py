"""`rb-torchrl fit`: LightningCLI, with configs by name and this agent's callbacks."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from rb_torchrl.agent.checks import check_checkpoint, check_trainer
from rb_torchrl.agent.config import (
    Parser,
    add_fit_options,
    quiet_lightning,
    refuse_blanks,
    value_errors,
)
from rb_torchrl.agent.files import EpisodeFiles, TimedCheckpoint, log_folder
from rb_torchrl.agent.module import SarsaModule
from rb_torchrl.agent.progress import EpisodeBar
from rb_torchrl.shipped import find_config


class FitCLI(LightningCLI):
    """Parses the arguments and builds the module and the trainer."""

    model: SarsaModule

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # As the base class, less `--data`: the module makes its own.
        parser.add_lightning_class_args(SarsaModule, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        add_fit_options(parser)

    def before_instantiate_classes(self) -> None:
        refuse_blanks(self.config.model.as_dict())

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init.trainer
        given = options.callbacks or []
        callbacks: list[Callback] = [
            *(given if isinstance(given, list) else [given]),
            EpisodeFiles(),
        ]
        if options.enable_progress_bar is not False:
            callbacks.append(EpisodeBar())
        if options.enable_checkpointing is not False:
            callbacks.append(TimedCheckpoint(self.config.checkpoint_seconds))
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)


def fit(argv: list[str]) -> None:
    """Train as the command-line arguments say."""
    with value_errors(), quiet_lightning():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        try:
            cli = FitCLI(
                SarsaModule,
                args=_with_config_paths(argv),
                run=False,
                seed_everything_default=0,
                save_config_callback=SaveConfigCallback,
                save_config_kwargs={"overwrite": True},
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_class=Parser,
                parser_kwargs={
                    "prog": "rb-torchrl fit",
                    "description": "Train one agent, or a population of independent runs.",
                    "exit_on_error": False,
                },
            )
            check_trainer(cli.trainer)
            if cli.config.ckpt_path is not None:
                checkpoint = _read_checkpoint(Path(cli.config.ckpt_path))
                check_checkpoint(checkpoint, cli.model, cli.trainer.max_epochs)
            cli.trainer.fit(cli.model, ckpt_path=cli.config.ckpt_path, weights_only=True)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from error
        except SIGTERMException:  # whose exit status would be 0
            sys.exit(128 + signal.SIGTERM)
    _summarise(cli.model, log_folder(cli.trainer))


def _with_config_paths(argv: list[str]) -> list[str]:
    resolved: list[str] = []
    for argument in argv:
        flag, _, name = argument.partition("=")
        if resolved[-1:] in (["--config"], ["-c"]):
            argument = str(find_config(argument))
        elif flag == "--config" and name:
            argument = f"--config={find_config(name)}"
        resolved.append(argument)
    return resolved


def _read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"ckpt_path must be a file, got {str(path)!r}")
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:  # torch raises a different kind for each sort of damage
        raise ValueError(
            f"ckpt_path must be a whole checkpoint of `rb-torchrl fit`, got {str(path)!r}, "
            "which cannot be read as one"
        ) from error


def _summarise(module: SarsaModule, folder: Path) -> None:
    if len(module.diverged) == module.runs:
        raise ValueError(f"every run diverged ({folder / 'diverged.csv'}); try a smaller model.lr")
    steps = [episode.steps for episode in module.episodes]
    stopped = f", {len(module.diverged)} diverged" if module.diverged else ""
    print(
        f"{sum(steps) / max(len(steps), 1):.1f} steps per episode over {len(steps)} episodes "
        f"in all, from {module.runs} run{'s' * (module.runs > 1)}{stopped}. Results are in {folder}"
    )
