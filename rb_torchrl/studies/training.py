"""What a worker does: train one population, and hand over each run as soon as it has ended."""

import math
from pathlib import Path
from queue import Queue
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from rb_torchrl.agent import Episode
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.agent.base import AgentModule
from rb_torchrl.agent.config import build_module, fit_quietly, quiet_lightning
from rb_torchrl.agent.monitor import replay_statistics
from rb_torchrl.own_code import find_modules
from rb_torchrl.studies.store import News, Outcome

# How often a run's replay statistics are taken. Each time reads its whole buffer.
STATISTICS_PER_RUN = 20


def train_population(
    config: dict[str, Any], keys: list[str], step_limit: int | None, events: Queue[News]
) -> None:
    """A run ends with its last episode, on diverging, or in the episode that passes the limit."""
    budget = config["trainer"]["max_epochs"]
    unfinished = set(range(len(keys)))
    period = math.ceil(budget / STATISTICS_PER_RUN)
    replay: list[list[dict[str, float]]] = [[] for _ in keys]

    def take_statistics(episode: Episode) -> None:
        run, number = episode[:2]
        if module.sampler and (number % period == 0 or number == budget):
            replay[run].append({"episode": number} | replay_statistics(module.sampler, run))

    def tell(_: Trainer, module: AgentModule) -> None:
        tally, news = module.tally, News({}, [])
        for run in sorted(unfinished):
            over = step_limit is not None and tally.started_at[run] > step_limit
            if over or run in tally.diverged or tally.ended[run] == budget:
                unfinished.remove(run)
                steps, returns = np.array(tally.by_run[run]).reshape(-1, 4).T[2:]
                # How far past the limit a run has come by now depends on its population.
                kept = steps.cumsum() - steps <= (step_limit or np.inf)
                diverged = run in tally.diverged and not over
                taken = [row for row in replay[run] if row["episode"] <= kept.sum()]
                news.outcomes.append(
                    Outcome(
                        keys[run],
                        steps[kept],
                        returns[kept],
                        diverged,
                        taken,
                        module.task.scored_by,
                    )
                )
                tally.stop(np.array([run]))
            news.episodes[keys[run]] = int(tally.ended[run]) if run in unfinished else budget
        events.put(news)

    # On one thread, since there is a worker for each core.
    with quiet_lightning(), fast_arithmetic():
        find_modules(config["model"], *map(Path, config["folders"]))
        module = build_module(config)
        module.episode_hooks.append(take_statistics)
        fit_quietly(module, config, tell)
