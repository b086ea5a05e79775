"""What a fit shows in TensorBoard, or in any other Lightning logger."""

import math
from collections import deque
from io import BytesIO
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL.Image import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard.summary import hparams

from rb_torchrl.agent import pictures
from rb_torchrl.agent.episodes import Episode
from rb_torchrl.agent.exploration import epsilon_schedule
from rb_torchrl.agent.learner import Cohort
from rb_torchrl.envs import GridWorld

SCORE = "episode/steps_so_far"
PICTURE_PERIOD = 20
RECENT_UPDATES = 32
# The paper's effective horizon ends where a row has faded to this share of its weight.
HORIZON_SHARE = 0.01


class Monitor(Callback):
    """Logs each episode's mean over all runs, and diagnostics and pictures of run 0.

    The step of every tag is the episode. Runs do not wait for each other, so the module calls
    `after_episode` when a run ends one, which may be epochs before the slowest does.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        module.monitor = self
        self._loggers, self._period = trainer.loggers, trainer.log_every_n_steps
        self._boards = [
            logger.experiment._get_file_writer()
            for logger in self._loggers
            if isinstance(logger, TensorBoardLogger)
        ]
        self._updates: deque[tuple[Tensor, Tensor]] = deque(maxlen=RECENT_UPDATES)
        self._total_steps = 0.0
        self._log_settings(module.settings)
        # A resumed fit has a new folder, which gets the whole learning curve.
        for episode in range(1, trainer.current_epoch + 1):
            self._log_means(module, episode)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._log_means(module, trainer.current_epoch + 1)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        module.monitor = None

    def after_update(self, cohort: Cohort, errors: Tensor, weights: Tensor) -> None:
        if cohort.runs[0] == 0:
            self._updates.append((errors, weights))

    def after_episode(self, module: Any, cohort: Cohort, episode: Episode) -> None:
        run, number = episode[:2]
        if run != 0:
            return
        if number == 1 or (self._period and number % self._period == 0):
            self._log(self._learning(module, number) | _replay(module.memory), number)
        due = number == 1 or number % PICTURE_PERIOD == 0
        if due and self._boards and isinstance(module.task.env, GridWorld):
            self._show(_pictures(module, cohort, number), number)

    def _log_means(self, module: Any, number: int) -> None:
        if not (episodes := module.tally.nth(number)):
            return
        steps = fmean(episode.steps for episode in episodes)
        self._total_steps += steps
        scalars = {
            "episode/steps": steps,
            "episode/return": fmean(episode.return_ for episode in episodes),
            SCORE: self._total_steps / number,
        }
        if len(episodes) < module.runs:
            scalars["episode/diverged_runs"] = module.runs - len(episodes)
        self._log(scalars, number)

    def _learning(self, module: Any, number: int) -> dict[str, float]:
        epsilon = epsilon_schedule(np.array([number - 1]), module.schedules)[0, 0]
        scalars = {"learning/epsilon": epsilon}
        if self._updates:
            errors, weights = (
                np.array([batch.numpy(force=True)[0] for batch in batches], np.float64)
                for batches in zip(*self._updates, strict=True)
            )
            scalars["learning/loss"] = (weights * errors**2).mean()
            scalars["learning/td_error"] = np.abs(errors).mean()
            scalars["replay/importance_weight"] = weights.mean()
            scalars["replay/importance_weight_min"] = weights.min()
        return scalars

    def _log(self, scalars: dict[str, float], step: int) -> None:
        # One event for all of them: `add_scalar` would cost a quarter of a learning step each.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for board in self._boards:
            board.add_summary(Summary(value=values), step)
        for logger in self._loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_metrics(scalars, step)

    def _show(self, images: dict[str, Image], step: int) -> None:
        summary = Summary()
        for tag, image in images.items():
            image.save(png := BytesIO(), "PNG", compress_level=1)
            encoded = Summary.Image(
                height=image.height, width=image.width, encoded_image_string=png.getvalue()
            )
            summary.value.add(tag=tag, image=encoded)
        for board in self._boards:
            board.add_summary(summary, step)

    def _log_settings(self, settings: dict[str, Any]) -> None:
        # `log_hyperparams` would add a false point to the score's curve.
        for board in self._boards:
            for summary in hparams(settings, {SCORE: 0})[:2]:
                board.add_summary(summary)
        for logger in self._loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(settings)


def describe(module: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The hyperparameters, as numbers and text, from the `arguments` of the module."""
    sampler = module.memory.sampler
    settings = dict(arguments)
    settings |= {name: getattr(sampler, name) for name in sampler.SETTINGS}
    settings |= {"env": type(module.task.env).__name__, "runs": module.runs}
    settings["seeds"] = str(module.seeds[0]) + ", ..." * (module.runs > 1)
    return {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in settings.items()
        if not callable(value)
    }


def _replay(memory: Any) -> dict[str, float]:
    if not memory.draws:
        return {}
    stats = memory.sampler.stats(partition=0)
    if stats.get("tau", 0) > 0:
        stats["effective_horizon"] = -math.log(HORIZON_SHARE) / stats["tau"]
    return {f"replay/{name}": value for name, value in stats.items()}


def _pictures(module: Any, cohort: Cohort, episode: int) -> dict[str, Image]:
    env, memory = module.task.env, module.memory
    grid = env.grid(0)
    states = torch.arange(grid.size, device=module.device).unsqueeze(0)
    values = cohort.network([weight[:1] for weight in cohort.weights], states)[0].numpy(force=True)
    images = {"grid/greedy_policy": pictures.greedy_policy(grid, env.moves, values, episode)}
    if memory.draws:
        cells, probabilities = memory.replay_mass(run=0)
        mass = np.bincount(cells, probabilities, grid.size)
        images["grid/replay_mass"] = pictures.replay_mass(grid, mass, episode)
    return images
