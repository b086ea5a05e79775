"""One progress bar for the whole fit."""

from collections import deque
from statistics import fmean
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

RECENT_EPISODES = 10


class EpisodeBar(ProgressBar):
    """Shows the episode, the recent steps and return of an episode, and the time left."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None
        self._enabled = True
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_EPISODES)

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            desc="Episode",
            initial=trainer.current_epoch,
            total=max(trainer.max_epochs or 0, 0) or None,
            unit="episode",
            mininterval=0.25,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        assert self._bar is not None
        if episodes := module.tally.nth(trainer.current_epoch + 1):
            means = fmean(e.steps for e in episodes), fmean(e.return_ for e in episodes)
            self._recent.append(means)
            steps, total = map(fmean, zip(*self._recent, strict=True))
            text = f"{steps:.1f} steps/episode, return {total:.4g}"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
