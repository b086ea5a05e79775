"""The largest priority in each partition, kept up to date in O(log N)."""

import numpy as np

from rb_torchrl.jit import kernel
from rb_torchrl.replay.concurrency.shared_arrays import Shareable
from rb_torchrl.replay.partitions import split_slot

EMPTY = -1.0


@kernel
def _assign(heap: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    partitions, first_leaf = len(heap), heap.shape[1] // 2
    for i, slot in enumerate(slots):
        if slot >= 0:
            row, partition = split_slot(slot, partitions)
            own, node = heap[partition], first_leaf + row
            own[node] = values[i]
            while node > 1 and own[node >> 1] != max(own[node], own[node ^ 1]):
                own[node >> 1] = max(own[node], own[node ^ 1])
                node >>= 1


class Maxima(Shareable):
    """A binary heap for each partition, in which a node is the larger of its children."""

    def __init__(self, partitions: int, capacity: int) -> None:
        self.heap = np.full((partitions, 2 * capacity), EMPTY)

    def assign(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Set the slots' values, and return each partition's maximum: 1 where it is empty."""
        _assign(self.heap, slots, values)
        return np.where(self.heap[:, 1] == EMPTY, 1.0, self.heap[:, 1])
