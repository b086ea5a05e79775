"""Sarsa with recency-weighted replay, for a population of independent runs."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.data import Writer
from torchrl.envs import EnvBase

from rb_torchrl.agent import checks, pictures
from rb_torchrl.agent.arithmetic import fast_arithmetic, to_numpy
from rb_torchrl.agent.base import RECENT_UPDATES, AgentModule
from rb_torchrl.agent.buffers import BufferFactory
from rb_torchrl.agent.checks import require
from rb_torchrl.agent.episodes import Episode
from rb_torchrl.agent.evaluation import Act
from rb_torchrl.agent.layers import BestAction, Features, frozen_policy
from rb_torchrl.agent.sarsa.exploration import epsilon_greedy, epsilon_schedule
from rb_torchrl.agent.sarsa.learner import Cohort, Learner
from rb_torchrl.agent.sarsa.memory import Memory
from rb_torchrl.agent.sarsa.network import QNetwork
from rb_torchrl.agent.sarsa.policy import plain_layers
from rb_torchrl.agent.sarsa.targets import RULES, Successor, td_target
from rb_torchrl.agent.sarsa.task import ArrayTask
from rb_torchrl.envs import BlockingMaze, GridWorld
from rb_torchrl.limits import require_room
from rb_torchrl.replay import RecencyPrioritizedSampler, RecencyWriter
from rb_torchrl.replay.devices import upload
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.streams import Streams


class SarsaModule(AgentModule):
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

    KIND = "sarsa"
    task: ArrayTask
    memory: Memory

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
        seeds = checks.run_seeds(runs, seeds)
        super().__init__(len(seeds), dict(locals()), SarsaModule)
        checks.require_counts(capacity=capacity, batch_size=batch_size, replay_period=replay_period)
        checks.require_counts(target_period=target_period)
        require(0 <= gamma <= 1, "gamma", gamma, "from 0 to 1")
        require(target in RULES, "target", target, f"one of {', '.join(RULES)}")
        require(min(hidden or [1]) >= 1, "hidden", hidden, "sizes of at least 1")
        self.seeds = seeds
        self.gamma, self.rule, self.replay_period = gamma, RULES[target], replay_period
        self.schedules = checks.schedules(epsilon, epsilon_decay, min_epsilon, self.runs)

        require_room(self.runs, capacity, batch_size)  # Before the copies of the task are made.
        self.task = task = ArrayTask(env(self.runs), seeds)
        network = QNetwork(task.shape, task.action_count, hidden, task.indexed, bias)
        # Each weight has two moments and a gradient, and the cohort a copy of the first three.
        network_bytes = 7 * 4 * sum(math.prod(weight) for weight, *_ in network.layers)
        require_room(self.runs, capacity, batch_size, task.observations[0].nbytes, network_bytes)
        self.learner = Learner(network, seeds, checks.step_sizes(lr, self.runs), target_period)
        draws = batch_size - include_newest
        self.memory = Memory(sampler, writer, buffer, seeds, capacity, draws, include_newest)
        self.streams = Streams(seeds, "policy")
        self._recent: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=RECENT_UPDATES)
        with fast_arithmetic(), self.learner.cohort(np.arange(self.runs)) as cohort:
            epsilons = self.schedules[:, :1].copy()
            self.actions = self._choose(cohort, task.observations[:, None], epsilons)[:, 0]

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
        if cohort.runs[0] == 0:
            self._recent.append((errors, batch.weight))

    def _choose(self, cohort: Cohort, states: np.ndarray, epsilon: np.ndarray) -> np.ndarray:
        values = to_numpy(cohort.values(upload(states, cohort.device)))
        return epsilon_greedy(values, epsilon, self.streams.uniform(cohort.runs, states.shape[1]))

    def _stop_diverged(self, cohort: Cohort, errors: torch.Tensor) -> np.ndarray | None:
        """Which runs of the cohort are still healthy, or None if all are."""
        finite = np.isfinite(to_numpy(errors))
        if finite.all():
            return None
        healthy = finite.all((1, 2))
        self.tally.stop(cohort.runs[~healthy])
        return healthy

    def advance(self, epoch: int) -> None:
        """Step until the slowest run ends this epoch's episode. The others go on meanwhile."""
        budget = checks.budget(self.trainer.max_epochs)
        with fast_arithmetic():
            while len(self.tally.short_of(epoch)):
                runs = self.tally.short_of(budget)
                # Resumed runs can differ in their steps since an update. The last catch up alone.
                phases = self.tally.steps[runs] % self.replay_period
                in_phase = phases == phases.min()
                self.memory.select(runs[in_phase])
                with self.learner.cohort(runs[in_phase]) as cohort:
                    self._cohort = cohort  # The learner's own weights are stale meanwhile.
                    self._advance(cohort, epoch, budget, once=not in_phase.all())
                del self._cohort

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
                for hook in self.episode_hooks:
                    hook(episode)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        """Action values [runs, (rows,) actions] of observations [runs, (rows,) ...].

        They may be the task's own or, where those are one-hot, their indices [runs, rows].
        """
        stored = self.task.as_stored(observations)
        if stored.ndim == 1 + (0 if self.task.indexed else len(self.task.shape)):
            return self.learner(stored.unsqueeze(1)).squeeze(1)
        return self.learner(stored)

    def policy(self, run: int = 0) -> TensorDictModule:
        require(0 <= run < self.runs, "run", run, f"from 0 to {self.runs - 1}")
        task, weights = self.task, [weight[run] for weight in self.learner.weights]
        network = torch.nn.Sequential(
            Features(task.spec),
            *plain_layers(self.learner.network, task.shape, weights),
            BestAction(task.env.action_spec_unbatched),
        )
        return frozen_policy(network, [task.key])

    def greedy(self) -> Act:
        task, device = self.task, self.device
        values = self.learner.network.evaluator([part.detach() for part in self.learner.weights])

        def act(current: TensorDictBase) -> TensorDictBase:
            stored = task.as_stored(current.get(task.key).unsqueeze(1).to(device))
            best = to_numpy(values(stored))[:, 0].argmax(1)
            return current.set("action", torch.from_numpy(task.action_codes[best]))

        return act

    def diagnostics(self, episode: int) -> dict[str, float]:
        epsilon = epsilon_schedule(np.array([episode - 1]), self.schedules)[0, 0]
        scalars = {"learning/epsilon": epsilon}
        if self._recent:
            errors, weights = (
                to_numpy(torch.stack([batch[0] for batch in batches])).astype(np.float64)
                for batches in zip(*self._recent, strict=True)
            )
            scalars["learning/loss"] = (weights * errors**2).mean()
            scalars["learning/td_error"] = np.abs(errors).mean()
            scalars["replay/importance_weight"] = weights.mean()
            scalars["replay/importance_weight_min"] = weights.min()
        return scalars

    def pictures(self, episode: int) -> dict[str, Image]:
        if not isinstance(env := self.task.env, GridWorld):
            return {}
        grid, weights = env.grid(0), [weight[:1] for weight in self._cohort.weights]
        states = torch.arange(grid.size, device=self.device).unsqueeze(0)
        values = self.learner.network(weights, states)[0].numpy(force=True)
        images = {"grid/greedy_policy": pictures.greedy_policy(grid, env.moves, values, episode)}
        if self.memory.draws:
            cells, probabilities = self.memory.replay_mass(run=0)
            mass = np.bincount(cells, probabilities, grid.size)
            images["grid/replay_mass"] = pictures.replay_mass(grid, mass, episode)
        return images

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.memory.open(self.trainer.strategy.root_device)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def structure(self) -> dict[str, Any]:
        network = self.learner.network
        shapes = [weight for weight, *_ in network.layers]
        return {
            "model.runs": self.runs,
            "model.seeds (or seed_everything)": self.seeds,
            "model.env": type(self.task.env).__name__,
            "model.hidden": shapes if network.bias else [*shapes, "model.bias: false"],
            "model.capacity": self.memory.capacity,
            "whether model.batch_size leaves room for replay": self.memory.draws > 0,
            "whether model.target_period is set": self.learner.target_period is not None,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["rb_torchrl"]["actions"] = torch.tensor(self.actions)
        checkpoint["rb_torchrl"]["streams"] = torch.tensor(self.streams.state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.actions[:] = checkpoint["rb_torchrl"]["actions"].cpu().numpy()
        self.streams.state[:] = checkpoint["rb_torchrl"]["streams"].cpu().numpy()
