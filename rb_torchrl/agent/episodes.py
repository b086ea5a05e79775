"""The count of every run's steps and episodes."""

from typing import Any, NamedTuple

import numpy as np
import torch

COUNTERS = ("steps", "ended", "started_at", "returns")


class Episode(NamedTuple):
    """A row of `episodes.csv`. Runs count from 0 and episodes from 1."""

    run: int
    episode: int
    steps: int
    return_: float


class Tally:
    """Each run's finished episodes, and how far it is into the present one."""

    def __init__(self, runs: int) -> None:
        self.steps = np.zeros(runs, np.int64)
        self.ended = np.zeros(runs, np.int64)
        self.started_at = np.zeros(runs, np.int64)
        self.returns = np.zeros(runs)
        self.by_run: list[list[Episode]] = [[] for _ in range(runs)]
        self.diverged: dict[int, int] = {}

    def record(self, runs: np.ndarray, rewards: np.ndarray, done: np.ndarray) -> list[Episode]:
        """Count one step of each of `runs`, and give the episodes that it ended."""
        self.steps[runs] += 1
        self.returns[runs] += rewards
        return [self._end(run) for run in runs[done].tolist() if run not in self.diverged]

    def add(self, run: int, steps: int, total_reward: float) -> Episode:
        """Count a whole episode at once."""
        self.steps[run] += steps
        self.returns[run] += total_reward
        return self._end(run)

    def abandon(self) -> None:
        """Leave out the episodes that have not ended."""
        self.started_at[:], self.returns[:] = self.steps, 0.0

    def stop(self, runs: np.ndarray) -> None:
        """Note that `runs` diverged in their present episode."""
        self.diverged.update(zip(runs.tolist(), (self.ended[runs] + 1).tolist(), strict=True))

    def short_of(self, episodes: float) -> np.ndarray:
        """The runs that can go on and have ended fewer than `episodes`."""
        short = self.ended < episodes
        short[list(self.diverged)] = False
        return short.nonzero()[0]

    def nth(self, episode: int) -> list[Episode]:
        """That episode of every run that has ended it."""
        return [ended[episode - 1] for ended in self.by_run if len(ended) >= episode]

    def state_dict(self) -> dict[str, Any]:
        episodes = [episode for ended in self.by_run for episode in ended]
        return {
            **{name: torch.tensor(getattr(self, name)) for name in COUNTERS},
            "episodes": torch.from_numpy(np.array(episodes, np.float64)),
            "diverged": dict(self.diverged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in COUNTERS:
            getattr(self, name)[:] = state[name].cpu().numpy()
        self.by_run = [[] for _ in self.by_run]
        for run, episode, steps, total in state["episodes"].tolist():
            self.by_run[int(run)].append(Episode(int(run), int(episode), int(steps), total))
        self.diverged = dict(state["diverged"])

    def _end(self, run: int) -> Episode:
        ended, now = self.by_run[run], self.steps.item(run)
        steps = now - self.started_at.item(run)
        ended.append(Episode(run, len(ended) + 1, steps, self.returns.item(run)))
        self.ended[run], self.started_at[run], self.returns[run] = len(ended), now, 0.0
        return ended[-1]
