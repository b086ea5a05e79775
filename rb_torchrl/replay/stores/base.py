"""What every weight store does, and the sampling rule's formula.

The filled rows of a partition are its first ones. Each has a *serial*: the count of the
partition's writes, from 1, at which it was written.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.concurrency.shared_arrays import Shareable, zeros
from rb_torchrl.replay.devices import CPU, upload
from rb_torchrl.replay.partitions import Partitions

# One record for each partition. With tau="auto", `tau` is 0.
RULE = np.dtype(
    [(name, "f8") for name in ("alpha", "beta", "eps", "tau", "min_weight")]
    + [("full_importance", "i8"), ("auto", "i8")]
)
# Each partition's filled rows, rows written and rows drawn so far, and its newest row.
TALLY = np.dtype([(name, "i8") for name in ("filled", "writes", "draws", "newest")])
COLUMNS = {
    "priority": torch.float64,
    "key": torch.int64,
    "count": torch.float64,
    "decay": torch.float64,
    "serial": torch.int64,
}
# exp(-LARGEST_TAU) is 0 beside any ratio of priorities, so a larger tau draws the same rows.
LARGEST_TAU = 2.0**20
# The decay of a row that must not be drawn until it is written again.
NEVER = 2.0**50
# With eps = 0, rows whose priorities are all 0 are still drawn, as in the limit.
SMALLEST_PRIORITY = float(np.finfo(np.float64).tiny)
# A number below this, times a total, stays below the total after rounding.
ALMOST_ONE = 1 - 2.0**-52
# Sums of weights are kept between 1 / RANGE and RANGE, by taking out a common factor.
RANGE = 1e100

ALL = slice(None)
Snapshot = dict[str, Tensor]


def log_weights(priority: Tensor, decay: Tensor, rule: np.void) -> Tensor:
    """log max(exp(-decay) * (priority + eps) ** alpha, min_weight), but for a common term."""
    logs = (priority + max(rule["eps"], SMALLEST_PRIORITY)).log_().mul_(rule["alpha"])
    if rule["min_weight"]:
        return logs.sub_(decay).clamp_min_(math.log(rule["min_weight"]))
    # A huge common decay would round the priorities away.
    return logs.sub_(decay - decay.min())


def bad_update(slots: np.ndarray, priorities: np.ndarray, position: int) -> Exception:
    """The error for the first entry of an update that cannot be applied."""
    slot, priority = slots.flat[position], priorities.flat[position]
    if 0 <= priority < math.inf:
        return IndexError(f"index {slot} is outside the filled storage; no priority was changed")
    return ValueError(
        f"the priority for index {slot} is {priority}, but priorities must be finite and not "
        "negative; no priority was changed"
    )


def empty_snapshot() -> Snapshot:
    columns = {name: torch.zeros(0, dtype=dtype) for name, dtype in COLUMNS.items()}
    return columns | {"max_priority": torch.ones((), dtype=torch.float64)}


class WeightStore(Shareable, ABC):
    """Sets priorities and decays by slot, and draws by the rule. `capacity` is a partition's."""

    device = CPU
    # Whether a draw counts against the row's whole group, as a numeric tau needs.
    grouped = False
    # The random numbers that one draw takes, and whether a CUDA graph holds draws or updates.
    numbers_a_draw, captured = 1, False
    derived: tuple[str, ...] = ("filled", "writes", "auto")

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        self.capacity, self.partitions = capacity, Partitions(len(rule))
        self.max_within_buffer = max_within_buffer
        self.rule = rule.copy()
        self.tally = zeros((len(rule),), TALLY)
        self.serial = zeros((len(rule) * capacity,), "i8")
        # Rows that cannot be drawn, whatever their weight. Writes and restores leave this as it is.
        self.barred = zeros((len(rule), capacity), "?")

    def bind(self) -> None:
        self.filled, self.writes = self.tally["filled"], self.tally["writes"]
        self.auto = self.rule["auto"]

    @abstractmethod
    def write(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        """Put new rows in slots, in order: the default priority, no decay, and these group keys."""

    @abstractmethod
    def draw(
        self, partitions: np.ndarray, uniforms: Tensor, count: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Slots and importance weights: an equal share of float64 `uniforms` for each partition."""

    @abstractmethod
    def count_draws(self, slots: Tensor) -> None:
        """Count filled slots as drawn, as `draw` counts its own."""

    @abstractmethod
    def bar(self, rows: np.ndarray, barred: np.ndarray) -> None:
        """Keep filled rows of the only partition from being drawn, or allow them again."""

    @abstractmethod
    def update(self, slots: Tensor, priorities: Tensor, serials: Tensor | None) -> None:
        """Set all priorities or none. Skip slot -1, and slots that no longer have these `serials`.

        Slots are int64 and priorities float32 or float64, both of shape [n] or both of shape [].
        """

    @abstractmethod
    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        """Raise or lower the decay of filled slots, all different."""

    @abstractmethod
    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        """Move rows to other groups. Each keeps its priority, count and decay."""

    @abstractmethod
    def assign(self, name: str, values: np.ndarray) -> None:
        """Change one field of the rule. Decay that has been gathered stays."""

    @abstractmethod
    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        """A copy of one of COLUMNS, for a partition's filled rows or some of them."""

    @abstractmethod
    def serials_at(self, slots: Tensor) -> Tensor:
        """The serials of slots that it has drawn, on their device."""

    @abstractmethod
    def max_priority(self, partition: int) -> float | Tensor:
        """The priority that a new row gets."""

    @abstractmethod
    def restore(self, partition: int, snapshot: Snapshot) -> None:
        """Replace a partition's rows with a snapshot, made by any store."""

    def snapshot(self, partition: int) -> Snapshot:
        """COLUMNS and "max_priority". A store adds what it needs to continue bit for bit."""
        columns = {name: self.column(name, partition) for name in COLUMNS}
        columns["max_priority"] = torch.as_tensor(self.max_priority(partition), dtype=torch.float64)
        return {name: column.cpu() for name, column in columns.items()}

    def span(self, partition: int) -> slice:
        """Where a partition's filled rows lie among the slots."""
        return self.partitions.span(partition, self.filled[partition])

    def slots(self, partition: int) -> np.ndarray:
        return self.partitions.slots(partition, np.arange(self.filled[partition]))

    def serials(self, partition: int) -> np.ndarray:
        """A view of the filled rows' serials."""
        return self.serial[self.span(partition)]

    def rows_with(self, partition: int, wanted: np.ndarray) -> np.ndarray:
        """The rows that have these rising serials, of those that are still stored."""
        serials, (filled, writes, _, newest) = self.serials(partition), self.tally[partition].item()
        if not len(wanted) or not filled:
            return wanted[:0]
        rows = (wanted + (newest - writes)) % filled  # Where a round-robin writer puts them.
        if (serials[rows] == wanted).all():
            return rows
        rows = np.flatnonzero((serials >= wanted[0]) & (serials <= wanted[-1]))
        rows = rows[np.isin(serials[rows], wanted)]
        return rows[np.argsort(serials[rows], kind="stable")]

    def probabilities(self, partition: int) -> Tensor:
        """P of each filled row of a partition. All are 0 if all are barred."""
        priority, decay = self.column("priority", partition), self.column("decay", partition)
        if not len(priority):
            return priority
        barred = upload(self.barred[partition, : len(priority)], self.device)
        logs = log_weights(priority, decay, self.rule[partition]).masked_fill_(barred, -math.inf)
        return logs.softmax(0).nan_to_num_()

    def restore_serials(self, partition: int, serials: np.ndarray) -> None:
        """The first step of every store's `restore`."""
        self.serials(partition)[:] = 0
        self.filled[partition] = len(serials)
        self.serials(partition)[:] = serials
        self.tally["newest"][partition] = serials.argmax() if len(serials) else 0
