"""Sarsa with recency-weighted replay, for a population of independent runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torchrl.data import Writer
from torchrl.envs import EnvBase

from rb_torchrl.agent import checks
from rb_torchrl.agent.arithmetic import fast_arithmetic, to_numpy
from rb_torchrl.agent.checks import require
from rb_torchrl.agent.episodes import Episode, Tally
from rb_torchrl.agent.exploration import epsilon_greedy, epsilon_schedule
from rb_torchrl.agent.files import EpisodeFiles
from rb_torchrl.agent.learner import Cohort, Learner
from rb_torchrl.agent.memory import BufferFactory, Memory
from rb_torchrl.agent.monitor import Monitor, describe
from rb_torchrl.agent.network import QNetwork
from rb_torchrl.agent.targets import RULES, Successor, td_target
from rb_torchrl.agent.task import Task
from rb_torchrl.envs import BlockingMaze
from rb_torchrl.replay import RecencyPrioritizedSampler, RecencyWriter
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.streams import Streams


class SarsaModule(LightningModule):
    """The paper's Algorithm 1. Epoch k ends when every run has ended k episodes.

    Args:
        env: Makes the task, given the number of copies.
        sampler: Makes the sampler, given the capacity of all runs together.
        writer: Makes the writer.
        buffer: Makes the buffer, given storage, sampler and writer. Default: RecencyReplayBuffer.
        runs: The number of independent runs.
        seeds: A seed for each run. By default they follow from the global seed.
        capacity: The transitions that each run keeps.
        batch_size: The transitions in each run's update.
        include_newest: Make the newest transition one of them: CER, or online with a batch of 1.
        replay_period: The steps between updates.
        lr: Adam's step size, or one for each run.
        gamma: The discount.
        target: The TD target: sarsa, resampled_sarsa, expected_sarsa or q_learning.
        target_period: The updates between copies to a target network. By default there is none.
        epsilon: The probability of a random action in the first episode, or one for each run.
        epsilon_decay: Its factor after each episode, or one for each run. 1 keeps it constant.
        min_epsilon: Its floor.
        hidden: The hidden sizes. By default d and d/2 for d inputs, or 128 for images.
        bias: Whether the layers have biases.
    """

    def __init__(
        self,
        env: Callable[[int], EnvBase] = BlockingMaze,
        sampler: Callable[[int], BaseSampler] = lambda capacity: RecencyPrioritizedSampler(
            capacity, alpha=0.5, beta=0.5
        ),
        writer: Callable[[], Writer] = lambda: RecencyWriter(),
        buffer: BufferFactory | None = None,
        runs: int = 1,
        seeds: list[int] | None = None,
        capacity: int = 50_000,
        batch_size: int = 10,
        include_newest: bool = False,
        replay_period: int = 1,
        lr: float | list[float] = 3.125e-4,
        gamma: float = 0.9,
        target: str = "sarsa",
        target_period: int | None = None,
        epsilon: float | list[float] = 1.0,
        epsilon_decay: float | list[float] = 0.99,
        min_epsilon: float = 0.0,
        hidden: list[int] | None = None,
        bias: bool = True,
    ) -> None:
        arguments = dict(locals())
        super().__init__()
        checks.require_counts(capacity=capacity, batch_size=batch_size, replay_period=replay_period)
        checks.require_counts(target_period=target_period)
        require(0 <= gamma <= 1, "gamma", gamma, "from 0 to 1")
        require(target in RULES, "target", target, f"one of {', '.join(RULES)}")
        require(min(hidden or [1]) >= 1, "hidden", hidden, "sizes of at least 1")
        self.automatic_optimization = False
        self.seeds = seeds = checks.run_seeds(runs, seeds)
        self.runs = len(seeds)
        self.gamma, self.rule, self.replay_period = gamma, RULES[target], replay_period
        self.schedules = checks.schedules(epsilon, epsilon_decay, min_epsilon, self.runs)

        self.task = task = Task(env(self.runs), seeds)
        network = QNetwork(task.shape, task.action_count, hidden, task.indexed, bias)
        self.learner = Learner(network, seeds, checks.step_sizes(lr, self.runs), target_period)
        draws = batch_size - include_newest
        self.memory = Memory(sampler, writer, buffer, seeds, capacity, draws, include_newest)
        self.tally = Tally(self.runs)
        self.streams = Streams(seeds, "policy")
        self.monitor: Monitor | None = None
        # Not `hparams`: those enter the checkpoint, from where LightningCLI would let them
        # override the command line.
        self.settings = describe(self, arguments)
        with fast_arithmetic(), self.learner.cohort(np.arange(self.runs)) as cohort:
            epsilons = self.schedules[:, :1].copy()
            self.actions = self._choose(cohort, task.observations[:, None], epsilons)[:, 0]

    @property
    def episodes(self) -> list[Episode]:
        """Every finished episode, by run and then by episode."""
        return [episode for ended in self.tally.by_run for episode in ended]

    @property
    def diverged(self) -> dict[int, int]:
        """The episode in which each run that was stopped had a TD error that was not finite."""
        return self.tally.diverged

    def _step(self, cohort: Cohort) -> list[Episode]:
        """One step of every run in the cohort: the body of Algorithm 1's loop."""
        runs = cohort.runs
        epsilon = epsilon_schedule(self.tally.ended[runs], self.schedules.take(runs, 0))
        action = self.actions[runs]
        step = self.task.step(runs, self.actions)  # line 5
        # Line 6, in the next state and, in case the episode ended, in the next episode's first.
        states = np.stack((step.next_observation, step.following), 1)
        next_action, first_action = self._choose(cohort, states, epsilon).T.copy()
        self.actions[runs] = np.where(step.done, first_action, next_action)
        self.memory.write(step, action, next_action)  # line 7
        if (self.tally.steps[runs[0]] + 1) % self.replay_period == 0:
            self._learn(cohort, epsilon[:, 0])
        return self.tally.record(runs, step.reward[:, 0], step.done)

    def _learn(self, cohort: Cohort, epsilon: np.ndarray) -> None:
        batch = self.memory.sample()  # lines 9 and 10; the sampler also fades, as in 13 to 15
        rows = batch.action.shape[1]
        chance = self.streams.uniform(cohort.runs, rows)
        next_values = cohort.target_values(batch.next_observation)
        next_value = self.rule(Successor(next_values, batch.next_action, epsilon, chance))
        target = td_target(batch.reward, batch.terminated, next_value, self.gamma)
        prediction = cohort.predict(batch.observation, batch.action)
        errors = target - prediction.detach()  # line 11
        self.memory.prioritise(errors, self._stop_diverged(cohort, errors))  # line 12
        # Lines 16 and 18, from the derivative of each run's loss, mean(weight * error ** 2).
        cohort.descend(prediction, (batch.weight * errors).mul_(-2 / rows))
        if self.monitor:
            self.monitor.after_update(cohort, errors, batch.weight)

    def _choose(self, cohort: Cohort, states: np.ndarray, epsilon: np.ndarray) -> np.ndarray:
        values = to_numpy(cohort.values(torch.as_tensor(states, device=cohort.device)))
        return epsilon_greedy(values, epsilon, self.streams.uniform(cohort.runs, states.shape[1]))

    def _stop_diverged(self, cohort: Cohort, errors: torch.Tensor) -> np.ndarray | None:
        """Which runs of the cohort are still healthy, or None if all are."""
        finite = np.isfinite(to_numpy(errors))
        if finite.all():
            return None
        healthy = finite.all((1, 2))
        self.tally.stop(cohort.runs[~healthy])
        return healthy

    def training_step(self, *_: Any) -> None:
        """Step until the slowest run ends this epoch's episode. The others go on meanwhile."""
        epoch, budget = self.current_epoch + 1, checks.budget(self.trainer.max_epochs)
        with fast_arithmetic():
            while len(self.tally.short_of(epoch)):
                runs = self.tally.short_of(budget)
                # Resumed runs can differ in their steps since an update. The last catch up alone.
                phases = self.tally.steps[runs] % self.replay_period
                in_phase = phases == phases.min()
                self.memory.select(runs[in_phase])
                with self.learner.cohort(runs[in_phase]) as cohort:
                    self._advance(cohort, epoch, budget, once=not in_phase.all())
        # With no torch optimiser `global_step` would stay 0, and ModelCheckpoint never save.
        loop = self.trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.increment_completed()
        if len(self.diverged) == self.runs:
            self.trainer.should_stop = True

    def _advance(self, cohort: Cohort, epoch: int, budget: float, once: bool) -> None:
        """Step until no run is behind `epoch`, or one has to leave the cohort."""
        behind, stopped, last = set(self.tally.short_of(epoch).tolist()), len(self.diverged), False
        while behind and not last:
            ended = self._step(cohort)
            last = once or len(self.diverged) > stopped
            for episode in ended:
                last |= episode.episode == budget
                if episode.episode == epoch:
                    behind.discard(episode.run)
                if self.monitor:
                    self.monitor.after_episode(self, cohort, episode)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        """Action values [runs, rows, actions] of [runs, rows, ...] observations, as stored."""
        return self.learner(observations)

    def setup(self, stage: str) -> None:
        checks.check_trainer(self.trainer)
        self.memory.open(self.trainer.strategy.root_device)

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def configure_callbacks(self) -> list[Callback]:
        wanted = (Monitor, EpisodeFiles) if self.trainer.loggers else ()
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        return [kind() for kind in wanted if not any(isinstance(c, kind) for c in present)]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rb_torchrl"] = {
            "format": checks.FORMAT,
            "structure": checks.structure(self),
            "actions": torch.tensor(self.actions),
            "streams": torch.tensor(self.streams.state),
            **{name: getattr(self, name).state_dict() for name in ("memory", "task", "tally")},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checks.check_checkpoint(
            checkpoint, self, self._trainer.max_epochs if self._trainer else None
        )
        state = checkpoint["rb_torchrl"]
        self.memory.open(self.device)
        for name in ("memory", "task", "tally"):
            getattr(self, name).load_state_dict(state[name])
        self.actions[:] = state["actions"].cpu().numpy()
        self.streams.state[:] = state["streams"].cpu().numpy()
