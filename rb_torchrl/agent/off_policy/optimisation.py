"""Optimisers and their schedulers, which keep the present config's settings on resuming."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rb_torchrl.agent.episodes import Episode

MakeOptimizer = Callable[[Iterable], Optimizer]
MakeScheduler = Callable[[Optimizer], LRScheduler]


class Optimisation:
    """Each optimiser has a scheduler if `make_scheduler` is given. It steps once an episode."""

    def __init__(
        self,
        loss: nn.Module,
        optimizer: MakeOptimizer | Optimizer | Sequence[Optimizer],
        make_scheduler: MakeScheduler | None,
    ) -> None:
        if callable(optimizer):
            optimizer = optimizer([weight for weight in loss.parameters() if weight.requires_grad])
        self.optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
        groups = [group for each in self.optimizers for group in each.param_groups]
        self.weights = [weight for group in groups for weight in group["params"]]
        if not set(self.weights) <= set(loss.parameters()):
            raise ValueError(
                "optimizer must be built on the loss's parameters, such as "
                "loss.qvalue_network_params.parameters(): a loss copies some of its networks"
            )
        self.schedulers = list(map(make_scheduler, self.optimizers)) if make_scheduler else []
        self._scheduled = 0

    def schedule(self, episodes: Sequence[Episode]) -> None:
        """Step the schedulers for those of a run's `episodes` that they have not seen."""
        with warnings.catch_warnings():
            # There are no updates in the warm-up, or while a resumed fit catches up.
            warnings.filterwarnings("ignore", r".*`lr_scheduler.step\(\)` before")
            for episode in episodes[self._scheduled :]:
                for scheduler in self.schedulers:
                    if isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step(episode.return_ * (1 if scheduler.mode == "max" else -1))
                    else:
                        scheduler.step()
        self._scheduled = len(episodes)

    def load(self, states: Sequence[dict[str, Any]] | None = None) -> None:
        """Take the moments of saved optimisers, or move the present ones to their weights."""
        present = [optimizer.state_dict() for optimizer in self.optimizers]
        for optimizer, own, saved in zip(self.optimizers, present, states or present, strict=True):
            optimizer.load_state_dict(own | {"state": saved["state"]})
