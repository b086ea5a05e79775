"""What a fit shows to Lightning's callbacks, in TensorBoard, and in any other logger."""

import math
from collections import defaultdict
from functools import partial
from io import BytesIO
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL.Image import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import hparams, text

from rb_torchrl.agent.age_chart import AgeChart
from rb_torchrl.agent.episodes import Episode
from rb_torchrl.agent.recipes import flattened
from rb_torchrl.replay.change.watcher import Change
from rb_torchrl.replay.samplers.base import BaseSampler

SCORES = ("episode/steps_so_far", "episode/return_so_far")
PICTURE_PERIOD = 20
# The paper's effective horizon ends where a row has faded to this share of its weight.
HORIZON_SHARE = 0.01


class Monitor(Callback):
    """Logs each episode's mean over all runs, and diagnostics, changes and pictures of run 0.

    The step of every tag is the episode. Every scalar also goes to `trainer.callback_metrics`.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._hook = partial(self._after_episode, module)
        module.episode_hooks.append(self._hook)
        self._trainer, self._period = trainer, trainer.log_every_n_steps
        monitored = [getattr(callback, "monitor", None) for callback in trainer.callbacks]
        if any(str(tag).startswith(("learning/", "replay/")) for tag in monitored):
            self._period = 1  # A stale value would count as an epoch without improvement.
        self._boards = [
            logger.experiment._get_file_writer()
            for logger in trainer.loggers
            if isinstance(logger, TensorBoardLogger)
        ]
        self._others = [each for each in trainer.loggers if not isinstance(each, TensorBoardLogger)]
        self._totals, self._told, self._chart = np.zeros(2), 0, AgeChart()
        self._log_settings(_settings(module))
        # A resumed fit has a new folder, which gets the whole learning curve.
        for episode in range(1, trainer.current_epoch + 1):
            self._log_means(module, episode)
        self._tell_changes(module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._log_means(module, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if (last := len(module.tally.by_run[0])) % PICTURE_PERIOD and last > 1:
            self._show_chart(last)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.on_exception(trainer, module, None)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException | None) -> None:
        if hook := vars(self).pop("_hook", None):
            module.episode_hooks.remove(hook)

    def _after_episode(self, module: Any, episode: Episode) -> None:
        run, number = episode[:2]
        if run != 0:
            return
        self._tell_changes(module, number)
        if number == 1 or (self._period and number % self._period == 0):
            stats = replay_statistics(module.sampler, 0)
            self._log(module.diagnostics(number) | stats, number)
            if self._boards and module.sampler:
                self._chart.add(number, module.sampler)
        if self._boards and (number == 1 or number % PICTURE_PERIOD == 0):
            self._show(module.pictures(number), number)
            self._show_chart(number)

    def _log_means(self, module: Any, number: int) -> None:
        if not (episodes := module.tally.nth(number)):
            return
        means = fmean(e.steps for e in episodes), fmean(e.return_ for e in episodes)
        self._totals += means
        tags = "episode/steps", "episode/return", *SCORES
        scalars = dict(zip(tags, (*means, *self._totals / number), strict=True))
        if len(episodes) < module.runs:
            scalars["episode/diverged_runs"] = module.runs - len(episodes)
        self._log(scalars, number)

    def _tell_changes(self, module: Any, now: int | None = None) -> None:
        """Write the changes that are news: at episode `now`, or else where each was found."""
        sampler = module.sampler
        if not (self._boards and hasattr(sampler, "changes")):
            return
        news, self._told = sampler.change_count(0) - self._told, sampler.change_count(0)
        if news <= 0:
            return
        ends = np.cumsum([episode.steps for episode in module.tally.by_run[0]])
        lines = defaultdict(list)
        for change in sampler.changes(0)[-news:]:
            episode = now or min(int(ends.searchsorted(change.found)) + 1, len(ends))
            lines[episode].append(_in_words(change))
        for episode, told in lines.items():
            for board in self._boards:
                board.add_summary(text("replay/change", "\n\n".join(told)), episode)

    def _log(self, scalars: dict[str, float], step: int) -> None:
        # `self.log` and `add_scalar` would each cost a quarter of a learning step for each tag.
        numbers = torch.tensor(list(scalars.values()), dtype=torch.float32)
        self._trainer.callback_metrics.update(zip(scalars, numbers.unbind(), strict=True))
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for board in self._boards:
            board.add_summary(Summary(value=values), step)
        for logger in self._others:
            logger.log_metrics(scalars, step)

    def _show_chart(self, step: int) -> None:
        if self._chart.columns:
            self._show({"replay/weight_by_age": self._chart.draw()}, step)

    def _show(self, images: dict[str, Image], step: int) -> None:
        for tag, image in images.items():
            image.save(png := BytesIO(), "PNG", compress_level=1)
            encoded = Summary.Image(
                height=image.height, width=image.width, encoded_image_string=png.getvalue()
            )
            for board in self._boards:
                board.add_summary(Summary(value=[Summary.Value(tag=tag, image=encoded)]), step)

    def _log_settings(self, settings: dict[str, Any]) -> None:
        # `log_hyperparams` would add a false point to the scores' curves.
        for board in self._boards:
            for summary in hparams(settings, dict.fromkeys(SCORES, 0))[:2]:
                board.add_summary(summary)
        for logger in self._others:
            logger.log_hyperparams(settings)


def replay_statistics(sampler: BaseSampler | None, run: int) -> dict[str, float]:
    """A run's `replay/` scalars, by tag."""
    stats = sampler.stats(partition=run) if sampler else {}
    if stats.get("tau", 0) > 0:
        stats["effective_horizon"] = -math.log(HORIZON_SHARE) / stats["tau"]
    return {f"replay/{name}": value for name, value in stats.items()}


def _in_words(change: Change) -> str:
    rows = f"Faded {change.faded:,} transitions and restored {change.restored:,}."
    if change.key is None:
        return f"**Marked** at transition {change.found:,}. {rows}"
    key = change.key if isinstance(change.key, str) else ".".join(change.key)
    where = key if change.variable is None else f"{key}[{change.variable}]"
    return (
        f"**Found in `{where}`** at transition {change.found:,}. "
        f"It began {change.found - change.began:,} transitions earlier. {rows}"
    )


def _settings(module: Any) -> dict[str, Any]:
    """The hyperparameters, as numbers and text."""
    arguments, sampler = dict(module.recipe["arguments"]), module.memory.sampler
    seeds = module.task.seeds
    for told_below in ("sampler", "seed"):
        arguments.pop(told_below, None)
    settings = dict(flattened(arguments))
    settings |= {name: getattr(sampler, name) for name in getattr(sampler, "SETTINGS", ())}
    settings |= {"env": type(module.task.env).__name__, "sampler": type(sampler).__name__}
    settings |= {"runs": module.runs, "seeds": str(seeds[0]) + ", ..." * (len(seeds) > 1)}
    return {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in settings.items()
    }
