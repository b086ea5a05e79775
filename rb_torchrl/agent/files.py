"""The files that a fit leaves. Each is replaced whole, so that no interruption can damage it."""

import csv
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn

from rb_torchrl.agent.checks import require
from rb_torchrl.atomic import replacing

CSV_SECONDS = 10.0


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Windows cannot replace a file that a spreadsheet has open, so NAME.new.csv stands in."""
    lines, stand_in = [header, *rows], path.with_suffix(".new.csv")
    try:
        _write_lines(path, lines)
    except PermissionError:
        _write_lines(stand_in, lines)
        rank_zero_warn(f"{path} is open in another program, so the results go to {stand_in.name}.")
    else:
        with suppress(PermissionError):
            stand_in.unlink(missing_ok=True)


def _write_lines(path: Path, lines: list[Sequence[object]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)


def log_folder(trainer: Trainer) -> Path:
    return Path(trainer.log_dir or trainer.default_root_dir)


class EpisodeFiles(Callback):
    """Keeps `episodes.csv`, `scoring.csv` and, if a run diverges, `diverged.csv` up to date."""

    def __init__(self) -> None:
        self._written_at = time.monotonic()
        self._reported: set[int] = set()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        news = sorted(module.diverged.keys() - self._reported)
        for run in news:
            rank_zero_warn(
                f"Run {run} diverged in episode {module.diverged[run]} and was stopped. "
                "A smaller step size (lr) may help."
            )
        self._reported.update(news)
        if news or time.monotonic() - self._written_at >= CSV_SECONDS:
            self._write(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._write(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # A full disk must not hide the exception that is on its way.
        with suppress(OSError):
            if module.episodes:
                self._write(trainer, module)

    def _write(self, trainer: Trainer, module: Any) -> None:
        folder = log_folder(trainer)
        scoring = [(run, module.task.scored_by) for run in range(module.runs)]
        write_csv(folder / "scoring.csv", ("run", "scored_by"), scoring)
        write_csv(folder / "episodes.csv", ("run", "episode", "steps", "return"), module.episodes)
        if module.diverged:
            write_csv(folder / "diverged.csv", ("run", "episode"), sorted(module.diverged.items()))
        else:  # An earlier fit may have used this folder.
            (folder / "diverged.csv").unlink(missing_ok=True)
        self._written_at = time.monotonic()


class TimedCheckpoint(Checkpoint):
    """Saves `checkpoints/last.ckpt` between epochs, by elapsed time, and at the end.

    Args:
        seconds: The least time between two checkpoints.
    """

    def __init__(self, seconds: float = 60.0) -> None:
        require(seconds >= 0, "checkpoint_seconds", seconds, "0 or more")
        self.seconds = seconds
        self._saved_at = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        last |= 0 <= trainer.max_steps <= trainer.global_step
        if last or time.monotonic() - self._saved_at >= self.seconds:
            with replacing(log_folder(trainer) / "checkpoints" / "last.ckpt") as partial:
                trainer.save_checkpoint(partial, weights_only=False)
            self._saved_at = time.monotonic()
