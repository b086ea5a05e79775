"""The replay buffer, seen as batches [runs, rows] for the runs that are active."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer, Writer

from rb_torchrl.agent.buffers import BufferFactory, build_buffer, keeping_settings
from rb_torchrl.agent.sarsa.task import Step
from rb_torchrl.replay import private
from rb_torchrl.replay.devices import upload
from rb_torchrl.replay.samplers.base import BaseSampler


class Batch(NamedTuple):
    """Transitions and their importance weights, [runs, rows, 1] but for the observations."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    next_observation: Tensor
    next_action: Tensor
    weight: Tensor


class Memory:
    """One buffer with a partition for each run.

    A batch is `draws` rows from the sampler, then the newest transition if `include_newest`.
    Without draws nothing is stored.
    """

    def __init__(
        self,
        make_sampler: Callable[[int], BaseSampler],
        make_writer: Callable[[], Writer],
        make_buffer: BufferFactory | None,
        seeds: Sequence[int],
        capacity: int,
        draws: int,
        include_newest: bool,
    ) -> None:
        self.partitions, self.capacity = len(seeds), capacity
        self.draws, self.include_newest = draws, include_newest
        self.sampler = make_sampler(len(seeds) * capacity)
        self.sampler.partition(seeds)
        self._writer, self._make_buffer = make_writer(), make_buffer
        self.buffer: ReplayBuffer = None
        self.device = torch.device("cpu")

    def open(self, device: torch.device) -> None:
        """Build the buffer once the device is known, or move it to another."""
        if self.buffer is not None and device == self.device:
            return
        saved = {} if self.buffer is None else self.state_dict()
        self.device, self.buffer = device, None
        self.sampler.detach()
        storage = LazyTensorStorage(self.partitions * self.capacity, device=device)
        self.buffer = build_buffer(self._make_buffer, storage, self.sampler, self._writer)
        self.load_state_dict(saved)

    def select(self, runs: np.ndarray) -> None:
        """Write to and draw from `runs` from now on."""
        self.sampler.active = runs.tolist()
        self._shape = torch.Size([len(runs)])
        self._ones = torch.ones(len(runs), device=self.device)

    def write(self, step: Step, action: np.ndarray, next_action: np.ndarray) -> None:
        arrays = step.observation, action, step.reward, step.terminated
        tensors = [torch.from_numpy(a) for a in (*arrays, step.next_observation, next_action)]
        new = self._newest = Batch._make([*tensors, self._ones])
        # The buffer is given rows on the host, where the sampler can read them with no wait.
        if self.include_newest and self.device.type != "cpu":
            self._newest = Batch._make(upload(tensor, self.device) for tensor in new)
        if not self.draws:
            return
        outcome = {
            "observation": new.next_observation,
            "action": new.next_action,
            "reward": new.reward,
            "terminated": new.terminated,
        }
        # The shapes are right by construction, and checking them costs more than the write.
        row = {
            "observation": new.observation,
            "action": new.action,
            "next": private.unchecked(outcome, self._shape),
        }
        self.buffer.extend(private.unchecked(row, self._shape))

    def sample(self) -> Batch:
        runs = self._shape[0]
        if not self.draws:
            return _by_run(self._newest, runs)
        rows = dict(self.buffer.sample(runs * self.draws).items())
        outcome = dict(rows["next"].items())
        self._index = rows["index"]
        drawn = Batch(
            rows["observation"],
            rows["action"],
            outcome["reward"],
            outcome["terminated"],
            outcome["observation"],
            outcome["action"],
            rows["priority_weight"],
        )
        if not self.include_newest:
            return _by_run(drawn, runs)
        pairs = zip(_by_run(drawn, runs), _by_run(self._newest, runs), strict=True)
        return Batch._make(torch.cat(pair, 1) for pair in pairs)

    def prioritise(self, errors: Tensor, healthy: np.ndarray | None = None) -> None:
        """Give the last batch the priorities |`errors`|, in the `healthy` runs only if given."""
        if not self.draws:
            return
        index, priorities = self._index, (errors[:, :-1] if self.include_newest else errors).abs()
        if healthy is not None:
            index, priorities = index.view(-1, self.draws)[healthy].view(-1), priorities[healthy]
        self.buffer.update_priority(index, priorities.reshape(-1))

    def replay_mass(self, run: int) -> tuple[np.ndarray, np.ndarray]:
        """The observation and the probability of each row of `run` that can be drawn."""
        probabilities = self.sampler.probabilities(partition=run).cpu()
        rows = probabilities.nonzero().squeeze(1)
        stored = self.buffer.storage.get(rows * self.partitions + run)
        return stored["observation"].numpy(force=True), probabilities[rows].numpy()

    def state_dict(self) -> dict[str, Any]:
        return self.buffer.state_dict() if self.draws else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            with keeping_settings(self.sampler):
                self.buffer.load_state_dict(state)


def _by_run(rows: Batch, runs: int) -> Batch:
    shape = (runs, -1, *rows.observation.shape[1:])
    return Batch(
        rows.observation.view(shape),
        rows.action.view(runs, -1, 1),
        rows.reward.view(runs, -1, 1),
        rows.terminated.view(runs, -1, 1),
        rows.next_observation.view(shape),
        rows.next_action.view(runs, -1, 1),
        rows.weight.view(runs, -1, 1),
    )
