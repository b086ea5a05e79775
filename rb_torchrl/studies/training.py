"""What a worker does: train one population, and hand over each run as soon as it has ended."""

from queue import Queue
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from rb_torchrl.agent import SarsaModule
from rb_torchrl.agent.config import build_module, quiet_lightning
from rb_torchrl.studies.store import News, Outcome


def train_population(
    config: dict[str, Any], keys: list[str], step_limit: int | None, events: Queue[News]
) -> None:
    """A run ends with its last episode, on diverging, or in the episode that passes the limit."""
    budget = config["trainer"]["max_epochs"]
    unfinished = set(range(len(keys)))

    def tell(_: Trainer, module: SarsaModule) -> None:
        tally, news = module.tally, News({}, [])
        for run in sorted(unfinished):
            over = step_limit is not None and tally.started_at[run] > step_limit
            if over or run in tally.diverged or tally.ended[run] == budget:
                unfinished.remove(run)
                steps, returns = np.array(tally.by_run[run]).reshape(-1, 4).T[2:]
                # How far past the limit a run has come by now depends on its population.
                kept = steps.cumsum() - steps <= (step_limit or np.inf)
                diverged = run in tally.diverged and not over
                news.outcomes.append(Outcome(keys[run], steps[kept], returns[kept], diverged))
                tally.stop(np.array([run]))
            news.episodes[keys[run]] = int(tally.ended[run]) if run in unfinished else budget
        events.put(news)

    with quiet_lightning():
        callbacks = LambdaCallback(on_train_epoch_end=tell)
        Trainer(**config["trainer"], barebones=True, callbacks=callbacks).fit(build_module(config))
