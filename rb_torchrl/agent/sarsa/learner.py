"""Every run's weights and optimiser state, and the packed copy on which the active runs learn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rb_torchrl.agent.sarsa.adam import Adam
from rb_torchrl.agent.sarsa.network import QNetwork
from rb_torchrl.replay.devices import upload


class Cohort:
    """The runs that step together. Every tensor has one row for each of `runs`."""

    def __init__(
        self, learner: "Learner", runs: np.ndarray, tensors: dict[str, list[Tensor]], counts: Tensor
    ) -> None:
        self.runs = runs
        self.network, self.target_period = learner.network, learner.target_period
        self.weights = tensors["weights"]
        self.device = self.weights[0].device
        self.target = tensors.get("target", self.weights)
        self.values = self.network.evaluator(self.weights)
        self.target_values = self.network.evaluator(self.target)
        # The same memory as `weights`, for the one pass that needs a graph.
        self.leaves = [weight.detach() for weight in self.weights]
        self.trained = [leaf.requires_grad_() for leaf in self.leaves[self.network.trained]]
        state = (tensors[name][self.network.trained] for name in ("weights", "means", "squares"))
        self.adam = Adam(learner.lr[runs], counts.numpy(), *state)

    def predict(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Q(S, A) with its graph, [runs, rows, 1]."""
        return self.network(self.leaves, observations).gather(2, actions)

    def descend(self, predictions: Tensor, slopes: Tensor) -> None:
        """One Adam step on a loss whose derivative by `predictions` is `slopes`."""
        self.adam.step(torch.autograd.grad(predictions, self.trained, slopes))
        if self.target_period is None:
            return
        due = np.flatnonzero(self.adam.counts % self.target_period == 0)
        if len(due):
            rows = upload(due, self.device)
            for target, weight in zip(self.target, self.weights, strict=True):
                target[rows] = weight[rows]


class Learner(nn.Module):
    """What is saved and moved between devices: one row for every run, finished or not."""

    updates: Tensor

    def __init__(
        self, network: QNetwork, seeds: Sequence[int], lr: np.ndarray, target_period: int | None
    ) -> None:
        super().__init__()
        self.network, self.lr, self.target_period = network, lr, target_period
        weights = network.initial_weights(seeds)
        self.weights = nn.ParameterList(weights)
        self.means = _buffers([torch.zeros_like(weight) for weight in weights])
        self.squares = _buffers([torch.zeros_like(weight) for weight in weights])
        if target_period is not None:
            self.target = _buffers([weight.clone() for weight in weights])
        self.register_buffer("updates", torch.zeros(len(seeds), dtype=torch.int64))

    def forward(self, observations: Tensor) -> Tensor:
        return self.network.in_torch(list(self.weights), observations)

    @contextmanager
    def cohort(self, runs: np.ndarray) -> Iterator[Cohort]:
        """Pack `runs` together, so that the others cost nothing, and write them back afterwards."""
        rows = upload(runs, self.updates.device)
        stored = {
            name: [tensor.detach() for tensor in (*child.parameters(), *child.buffers())]
            for name, child in self.named_children()
        }
        packed = {name: [t.index_select(0, rows) for t in stored[name]] for name in stored}
        counts = self.updates[rows].cpu()
        yield Cohort(self, runs, packed, counts)
        self.updates[rows] = upload(counts, rows.device)
        for name in stored:
            for whole, part in zip(stored[name], packed[name], strict=True):
                whole.index_copy_(0, rows, part)


def _buffers(tensors: Sequence[Tensor]) -> nn.Module:
    holder = nn.Module()
    for position, tensor in enumerate(tensors):
        holder.register_buffer(str(position), tensor)
    return holder
