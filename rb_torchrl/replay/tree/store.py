"""The weight store interface over the trees."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.sharing import zeros
from rb_torchrl.replay.spans import F4, F8, I8, places
from rb_torchrl.replay.store import COLUMNS, Snapshot, WeightStore, bad_update
from rb_torchrl.replay.table import Table, tables
from rb_torchrl.replay.tree import kernels
from rb_torchrl.replay.tree.maxima import EMPTY, Maxima
from rb_torchrl.replay.tree.sums import Tree, adopt_rule, trees


class TreeStore(WeightStore):
    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        vars(self).update(trees(self.partitions, capacity)._asdict())
        vars(self).update(tables(self.partitions, capacity)._asdict())
        self.written = zeros((self.partitions * capacity,), "i4")
        self.maxima = Maxima(self.partitions, capacity) if max_within_buffer else None
        self._bind()
        adopt_rule(self.tree, self.rule)
        self.tree.head["max_priority"] = 1.0

    def _bind(self) -> None:
        self.tree = Tree(*(getattr(self, name) for name in Tree._fields))
        self.table = Table(*(getattr(self, name) for name in Table._fields))
        counters = (array[:, None] for array in (self.rule, self.filled, self.writes))
        # In a tuple, so that it is not shared: each process has its own addresses.
        self._places = (places(*self.tree, *self.table, *counters),)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("tree", "table", "_places"))

    def _rows(self, partition: int) -> np.ndarray:
        return self.tree.rows[partition, : self.filled[partition]]

    def _written(self, partition: int) -> np.ndarray:
        return self.written[partition :: self.partitions][: self.filled[partition]]

    def _groups(self, partition: int) -> np.ndarray:
        return self.tree.groups[partition, : self.table.tally["issued"][partition, 0]]

    def column(self, name: str, partition: int) -> Tensor:
        rows, groups = self._rows(partition), self._groups(partition)
        if name == "priority":
            values = rows["priority"].copy()
        elif name == "written":
            values = self._written(partition).copy()
        elif name == "key":
            values = self.table.entries["key"][partition][rows["group"]]
        elif name == "count":
            values = (groups["count"][rows["group"]] - rows["count_stamp"]).astype(np.float64)
        else:
            decays = groups["offset"] + self.tree.head["tau"][partition] * groups["count"]
            values = decays[rows["group"]] - rows["stamp"]
        return torch.from_numpy(values) if len(values) else torch.zeros(0, dtype=COLUMNS[name])

    def write_stamps(self, slots: Tensor) -> Tensor:
        return torch.from_numpy(self.written.take(slots.numpy()))

    def max_priority(self, partition: int) -> float:
        return self.tree.head["max_priority"][partition, 0]

    def _track_maxima(self, slots: np.ndarray, values: np.ndarray) -> None:
        assert self.maxima is not None
        self.tree.head["max_priority"][:, 0] = self.maxima.assign(slots, values)

    def write(self, slots: np.ndarray, keys: np.ndarray, fades: np.ndarray) -> None:
        if self.maxima:
            self._track_maxima(slots, np.full(len(slots), EMPTY))
            self._track_maxima(slots, self.tree.head["max_priority"][slots % self.partitions, 0])
        self._write(slots, keys, fades)

    def _write(self, slots: np.ndarray, keys: np.ndarray, fades: np.ndarray) -> None:
        kernels.write(*self._places, self.written, np.ascontiguousarray(slots), keys, fades)

    def fade_all(self, partition: int, decay: float) -> None:
        self._groups(partition)["offset"] += decay
        self.tree.top["scale"][partition] -= decay  # So every mass stands.

    def draw(
        self, partitions: np.ndarray, uniforms: Tensor, fade: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        uniforms = uniforms if uniforms.is_cpu else uniforms.cpu()
        count, single = uniforms.numel(), dtype is torch.float32
        slots, weights = np.empty(count, I8), np.empty(count, F4 if single else F8)
        kernels.draw(self._places[0], partitions, uniforms.data_ptr(), fade, slots, weights)
        return torch.from_numpy(slots), torch.from_numpy(weights)

    def update(self, slots: Tensor, priorities: Tensor, stamps: Tensor | None) -> None:
        if not (slots.is_cpu and priorities.is_cpu):
            slots, priorities = slots.cpu(), priorities.cpu()
        if stamps is not None:
            index = slots.numpy()
            now, then = self.written.take(index, mode="clip"), stamps.cpu().numpy()
            if now.tobytes() != then.tobytes():
                late = (now != then) & (index >= 0) & (index < len(self.written))
                slots = torch.from_numpy(np.where(late, -1, index))
        self._update(slots.contiguous(), priorities.contiguous())
        if self.maxima:
            self._track_maxima(slots.numpy().copy(), priorities.numpy().astype(np.float64))

    def _update(self, slots: Tensor, priorities: Tensor) -> None:
        single = priorities.dtype is torch.float32
        position = kernels.update(
            self._places[0], slots.numel(), slots.data_ptr(), priorities.data_ptr(), single
        )
        if position >= 0:
            raise bad_update(slots.numpy(), priorities.numpy(), position)

    def _refresh(self, partition: int) -> None:
        """Recompute every mass of a partition from its rows."""
        self._update(torch.from_numpy(self.slots(partition)), self.column("priority", partition))

    def assign(self, name: str, values: np.ndarray) -> None:
        changed = np.flatnonzero(self.rule[name] != values)
        old_tau = self.tree.head["tau"].copy()
        self.rule[name] = values
        adopt_rule(self.tree, self.rule)
        for partition in changed.tolist():
            if name == "tau":
                groups = self._groups(partition)
                groups["offset"] += (old_tau - self.tree.head["tau"])[partition] * groups["count"]
            elif name in ("alpha", "eps"):
                self._refresh(partition)

    def snapshot(self, partition: int) -> Snapshot:
        rows, groups = self._rows(partition), self._groups(partition)
        free = self.table.tally["free"][partition, 0]
        layout = {
            "max_priority": self.max_priority(partition),
            "tree_group": rows["group"],
            "tree_stamp": rows["stamp"],
            "tree_rank": kernels.ranks(self._places[0][partition], len(rows)),
            "tree_group_count": groups["count"],
            "tree_group_offset": groups["offset"],
            "tree_free_groups": self.table.free_ids[partition, :free],
        }
        columns = {name: self.column(name, partition) for name in COLUMNS}
        return columns | {name: torch.from_numpy(np.array(v)) for name, v in layout.items()}

    def _clear(self, partition: int) -> None:
        if self.maxima:
            self.maxima.heap[partition] = EMPTY
        if not self.filled[partition]:
            return
        tree, head = self.tree, self.tree.head[partition]
        tree.nodes[partition, : head["nodes"][0] + 1] = 0
        for name in ("nodes", "free_node", "queued", "top_queued"):
            head[name] = 0
        for array in (self._rows(partition), self._groups(partition), self._written(partition)):
            array[:] = 0
        for array in (tree.top_mass, tree.top, self.table.buckets, self.table.tally, self.filled):
            array[partition] = 0

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        saved = {name: tensor.numpy(force=True) for name, tensor in snapshot.items()}
        self._clear(partition)
        order, exact = np.arange(len(saved["key"])), "tree_group" in saved
        if exact:
            # Stack the ids so that each group is born with its own, and the rest stay free.
            order = np.argsort((saved["tree_group"].astype(np.int64) << 32) + saved["tree_rank"])
            live = np.flatnonzero(np.bincount(saved["tree_group"]))
            ids = np.concatenate([saved["tree_free_groups"], live[::-1]])
            self.table.free_ids[partition, : len(ids)] = ids
            self.table.tally[partition] = (len(ids), len(ids))
        writes = self.writes[partition]
        self._write(order * self.partitions + partition, saved["key"][order], np.zeros(len(order)))
        self.writes[partition] = writes
        rows, groups = self._rows(partition), self._groups(partition)
        if exact:
            groups["count"], groups["offset"] = (
                saved["tree_group_count"],
                saved["tree_group_offset"],
            )
        rows["stamp"] = saved["tree_stamp"] if exact else -saved["decay"]
        rows["count_stamp"] = groups["count"][rows["group"]] - saved["count"].astype(np.int64)
        rows["priority"] = saved["priority"]
        self._written(partition)[:] = saved["written"]
        self._refresh(partition)
        self.tree.head["max_priority"][partition] = saved["max_priority"]
        if self.maxima:
            self._track_maxima(self.slots(partition), saved["priority"])


def layout_is_sound(snapshot: Snapshot, capacity: int) -> bool:
    """Whether a snapshot's group ids are ones that a tree could have had."""
    if "tree_group" not in snapshot:
        return True
    saved = {name: tensor.numpy(force=True) for name, tensor in snapshot.items()}
    group, key = saved["tree_group"], saved["key"]
    if not group.shape == saved["tree_rank"].shape == saved["tree_stamp"].shape == key.shape:
        return False
    if not ((group >= 0) & (group < capacity)).all():
        return False
    live, key_of = np.flatnonzero(np.bincount(group)), np.empty(capacity, np.int64)
    key_of[group] = key
    ids = np.sort(np.concatenate([live, saved["tree_free_groups"]]))
    return bool(
        len(ids) <= capacity
        and np.array_equal(ids, np.arange(len(ids)))
        and ids.shape == saved["tree_group_count"].shape == saved["tree_group_offset"].shape
        and np.array_equal(key_of[group], key)
        and np.diff(np.sort(key_of[live])).all()
        and np.isfinite(saved["tree_stamp"]).all()
        and np.isfinite(saved["tree_group_offset"]).all()
    )
