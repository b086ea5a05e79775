"""What a weight store does, and the sampling rule's formula.

A store knows slots, group keys and priorities, and nothing of TorchRL. With R partitions, slot
`s` is row `s // R` of partition `s % R`. The filled rows of a partition are its first ones.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.sharing import Shareable

# One record for each partition. With tau="auto", `tau` is 0 and writes bring all the decay.
RULE = np.dtype(
    [(name, "f8") for name in ("alpha", "beta", "eps", "tau", "min_weight")]
    + [("full_importance", "i8"), ("auto", "i8")]
)
# exp(-LARGEST_TAU) is 0 beside any ratio of priorities, so a larger tau draws the same rows.
LARGEST_TAU = 2.0**20
# With eps = 0, rows whose priorities are all 0 are still drawn, as in the limit.
SMALLEST_PRIORITY = float(np.finfo(np.float64).tiny)
# A number below this, times a total, stays below the total after rounding.
ALMOST_ONE = 1 - 2.0**-52

CPU = torch.device("cpu")
Snapshot = dict[str, Tensor]


def log_weights(priority: Tensor, decay: Tensor, rule: np.void) -> Tensor:
    """log max(exp(-decay) * (priority + eps) ** alpha, min_weight), but for a common term."""
    logs = (priority + max(rule["eps"], SMALLEST_PRIORITY)).log_().mul_(rule["alpha"])
    if rule["min_weight"]:
        return logs.sub_(decay).clamp_min_(math.log(rule["min_weight"]))
    # A huge common decay would round the priorities away.
    return logs.sub_(decay - decay.min())


def importance_weights(logs: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    """(N * Q) ** -beta over its largest value in the batch, from log Q. Never 0."""
    return ((logs.min() - logs) * beta).exp_().to(dtype).clamp_min_(torch.finfo(dtype).tiny)


def bad_update(slots: np.ndarray, priorities: np.ndarray, position: int) -> Exception:
    """The error for the first entry of an update that cannot be applied."""
    slot, priority = slots[position], priorities[position]
    if 0 <= priority < math.inf:
        return IndexError(f"index {slot} is outside the filled storage; no priority was changed")
    return ValueError(
        f"the priority for index {slot} is {priority}, but priorities must be finite and not "
        "negative; no priority was changed"
    )


class WeightStore(Shareable, ABC):
    """Each row's priority, group, draw count and decay, and draws by the rule."""

    device = CPU

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        self.capacity = capacity
        self.partitions = len(rule)
        self.max_within_buffer = max_within_buffer
        self.rule = rule.copy()
        self.filled = np.zeros(len(rule), np.int64)
        self.writes = np.zeros(len(rule), np.int64)

    def slots(self, partition: int) -> np.ndarray:
        """The filled slots of a partition."""
        return np.arange(self.filled[partition]) * self.partitions + partition

    def probabilities(self, partition: int) -> Tensor:
        """P of each filled row of a partition."""
        priority, decay = self.column("priority", partition), self.column("decay", partition)
        if not len(priority):
            return priority
        return log_weights(priority, decay, self.rule[partition]).softmax(0)

    def ages(self, partition: int) -> Tensor:
        """How many rows the partition has been given since each of its filled rows."""
        return (int(self.writes[partition]) - self.column("written", partition).long()) % 2**32

    @abstractmethod
    def column(self, name: str, partition: int) -> Tensor:
        """A copy of the filled rows' "priority", "key", "count", "decay" or "written"."""

    @abstractmethod
    def write_stamps(self, slots: Tensor) -> Tensor:
        """For each slot, a number that changes whenever the slot is written."""

    @abstractmethod
    def max_priority(self, partition: int) -> float | Tensor:
        """The priority that a new row gets."""

    @abstractmethod
    def write(self, slots: np.ndarray, keys: np.ndarray, fades: np.ndarray) -> None:
        """Put new rows in slots, in order. Each first adds its `fade` to its group's decay."""

    @abstractmethod
    def fade_all(self, partition: int, decay: float) -> None:
        """Add the same decay to every row of a partition."""

    @abstractmethod
    def draw(
        self, partitions: np.ndarray, uniforms: Tensor, fade: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Slots and importance weights: an equal share of `uniforms` for each partition.

        `uniforms` is float64 and contiguous.
        """

    @abstractmethod
    def update(self, slots: Tensor, priorities: Tensor, stamps: Tensor | None) -> None:
        """Set all priorities or none. Skip slot -1, and slots written since their `stamps`.

        Slots are int64 and priorities float32 or float64, both of shape [n].
        """

    @abstractmethod
    def assign(self, name: str, values: np.ndarray) -> None:
        """Change one field of the rule. Decay that has been gathered stays."""

    @abstractmethod
    def snapshot(self, partition: int) -> Snapshot:
        """Every column, "max_priority", and what this store needs to continue bit for bit."""

    @abstractmethod
    def restore(self, partition: int, snapshot: Snapshot) -> None:
        """Replace a partition with a snapshot, made by either store."""


COLUMNS = {
    "priority": torch.float64,
    "key": torch.int64,
    "count": torch.float64,
    "decay": torch.float64,
    "written": torch.int32,
}


def empty_snapshot() -> Snapshot:
    columns = {name: torch.zeros(0, dtype=dtype) for name, dtype in COLUMNS.items()}
    return columns | {"max_priority": torch.ones((), dtype=torch.float64)}
