"""`rb-torchrl fit`: LightningCLI, with configs by name and this agent's callbacks."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from rb_torchrl.agent.base import AgentModule
from rb_torchrl.agent.checkpoints import changed_settings, check_checkpoint, read_checkpoint
from rb_torchrl.agent.checks import check_trainer
from rb_torchrl.agent.config import (
    Parser,
    add_fit_options,
    chosen_module,
    one_process,
    quiet_lightning,
    refuse_blanks,
    value_errors,
)
from rb_torchrl.agent.files import EpisodeFiles, TimedCheckpoint, log_folder
from rb_torchrl.agent.progress import EpisodeBar
from rb_torchrl.shipped import find_config


class FitCLI(LightningCLI):
    """Parses the arguments and builds the module and the trainer."""

    model: AgentModule
    model_class: type[AgentModule]

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # As the base class, less `--data`: the module makes its own.
        parser.add_lightning_class_args(self.model_class, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        add_fit_options(parser)

    def before_instantiate_classes(self) -> None:
        refuse_blanks(self.config.model.as_dict(), self.model_class)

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
        return super().instantiate_trainer(
            callbacks=callbacks, plugins=options.plugins or one_process(), **kwargs
        )


def fit(argv: list[str]) -> None:
    """Train as the command-line arguments say."""
    with value_errors(), quiet_lightning():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        arguments = _with_config_paths(argv)
        try:
            cli = FitCLI(
                chosen_module(arguments),
                args=arguments,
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
            check_trainer(cli.trainer, cli.model.TAKES_MAX_STEPS)
            if cli.config.ckpt_path is not None:
                _check_resuming(cli, arguments)
            cli.trainer.fit(cli.model, ckpt_path=cli.config.ckpt_path, weights_only=True)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from error
        except SIGTERMException:  # whose exit status would be 0
            sys.exit(128 + signal.SIGTERM)
    _summarise(cli.model, log_folder(cli.trainer))


def _check_resuming(cli: FitCLI, arguments: list[str]) -> None:
    """Settings never come from the checkpoint, so none may differ from its own unnoticed."""
    checkpoint = read_checkpoint(cli.config.ckpt_path, mapped=True)
    changed = changed_settings(checkpoint, cli.model)
    flags = [argument.partition("=")[0].replace(".init_args", "") for argument in arguments]
    given = tuple(f"{flag}." for flag in flags)
    unasked = [name for name in changed if not f"--{name}.".startswith(given)]
    if unasked and "--config" not in flags:
        raise ValueError(
            f"without a config, {unasked[0]} would change {changed[unasked[0]]} on resuming. Give "
            f"that fit's settings: --config {Path(cli.config.ckpt_path).parent.parent}/config.yaml"
        )
    check_checkpoint(checkpoint, cli.model, cli.trainer.max_epochs)
    for name, change in changed.items():
        print(f"On resuming, {name} changes {change}", file=sys.stderr)


def _with_config_paths(argv: list[str]) -> list[str]:
    """With each config as the one argument `--config=PATH`."""
    resolved: list[str] = []
    for argument in argv:
        flag, _, name = argument.partition("=")
        if resolved[-1:] in (["--config"], ["-c"]):
            resolved[-1] = f"--config={find_config(argument)}"
        elif flag in ("--config", "-c") and name:
            resolved.append(f"--config={find_config(name)}")
        else:
            resolved.append(argument)
    return resolved


def _summarise(module: AgentModule, folder: Path) -> None:
    if len(module.diverged) == module.runs:
        raise ValueError(f"every run diverged ({folder / 'diverged.csv'}); try a smaller lr")
    count = len(episodes := module.episodes)
    steps = sum(episode.steps for episode in episodes) / max(count, 1)
    total = sum(episode.return_ for episode in episodes) / max(count, 1)
    stopped = f", {len(module.diverged)} diverged" if module.diverged else ""
    print(
        f"{steps:.1f} steps per episode and a mean return of {total:.4g} over {count} episodes "
        f"in all, from {module.runs} run{'s' * (module.runs > 1)}{stopped}. Results are in {folder}"
    )
