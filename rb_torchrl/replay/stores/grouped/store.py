"""The weight store interface over the two levels of trees."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.replay.native.hash_table import Table, tables
from rb_torchrl.replay.native.spans import places
from rb_torchrl.replay.stores.base import ALL, COLUMNS, Snapshot
from rb_torchrl.replay.stores.compiled import CompiledStore
from rb_torchrl.replay.stores.grouped import kernels
from rb_torchrl.replay.stores.grouped.sums import Tree, adopt_rule, trees


class GroupedStore(CompiledStore):
    grouped = True
    derived = (*CompiledStore.derived, "tree", "table")
    draw_kernel, update_kernel = staticmethod(kernels.draw), staticmethod(kernels.update)

    def __init__(self, capacity: int, rule: np.ndarray, max_within_buffer: bool) -> None:
        super().__init__(capacity, rule, max_within_buffer)
        # As attributes of their own, so that they can be shared and copied.
        vars(self).update(trees(self.barred)._asdict())
        vars(self).update(tables(len(rule), capacity)._asdict())
        self.bind()
        adopt_rule(self.tree, self.rule)
        self.largest[:] = 1.0

    def bind(self) -> None:
        super().bind()
        self.tree = Tree(*(getattr(self, name) for name in Tree._fields))
        self.table = Table(*(getattr(self, name) for name in Table._fields))
        self.places = places(*self.tree, *self.table, self.rule[:, None], self.tally[:, None])
        self.largest = self.tree.head["max_priority"][:, 0]
        self.records = self.tree.rows
        self.has_barred = self.tree.head["has_barred"][:, 0]

    def _rows(self, partition: int) -> np.ndarray:
        return self.tree.rows[partition, : self.filled[partition]]

    def _groups(self, partition: int) -> np.ndarray:
        return self.tree.groups[partition, : self.table.ids["issued"][partition, 0]]

    def _group_decays(self, partition: int, rows: Any) -> np.ndarray:
        """The running decay of each row's group."""
        groups, own = self._groups(partition), self._rows(partition)["group"][rows]
        return groups["offset"][own] + self.tree.head["tau"][partition] * groups["count"][own]

    def column(self, name: str, partition: int, rows: Any = ALL) -> Tensor:
        records = self._rows(partition)
        if name == "priority":
            values = records["priority"][rows].copy()
        elif name == "serial":
            values = self.serials(partition)[rows].copy()
        elif name == "key":
            values = self.table.entries["key"][partition][records["group"][rows]]
        elif name == "count":
            counts = self._groups(partition)["count"][records["group"][rows]]
            values = (counts - records["count_stamp"][rows]).astype(np.float64)
        else:
            values = self._group_decays(partition, rows) - records["stamp"][rows]
        return torch.from_numpy(values) if len(values) else torch.zeros(0, dtype=COLUMNS[name])

    def write_rows(self, slots: np.ndarray, keys: np.ndarray | None) -> None:
        kernels.write(self.places, self.serial, slots, slots if keys is None else keys, True)

    def count_draws(self, slots: Tensor) -> None:
        for partition, own in self.partitions.split(index := slots.numpy()):
            kernels.count_draws(self.places[partition], self.partitions.rows(index[own]))

    def _join_groups(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        """Move rows as a write would, without counting one. Their other columns are lost."""
        slots = np.ascontiguousarray(self.partitions.slots(partition, rows))
        kernels.write(self.places, self.serial, slots, keys, False)

    def _set_columns(self, partition: int, rows: Any, saved: dict[str, np.ndarray]) -> None:
        """Give rows that are in their groups a "count", a "priority" and a "decay" or stamp."""
        records = self._rows(partition)
        counts = self._groups(partition)["count"][records["group"][rows]]
        records["count_stamp"][rows] = counts - saved["count"].astype(np.int64)
        stamps = self._group_decays(partition, rows) - saved["decay"]
        records["stamp"][rows] = saved.get("tree_stamp", stamps)
        self.refresh(self.partitions.slots(partition, rows), saved["priority"])

    def set_decay(self, slots: np.ndarray, decays: np.ndarray) -> None:
        for partition, own in self.partitions.split(slots):
            rows, records = self.partitions.rows(slots[own]), self._rows(partition)
            records["stamp"][rows] = self._group_decays(partition, rows) - decays[own]
            self.refresh(slots[own], records["priority"][rows])

    def set_keys(self, partition: int, rows: np.ndarray, keys: np.ndarray) -> None:
        kept = {n: self.column(n, partition, rows).numpy() for n in ("priority", "count", "decay")}
        self._join_groups(partition, rows, keys)
        self._set_columns(partition, rows, kept)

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
                self.refresh(self.slots(partition), self._rows(partition)["priority"])

    def snapshot(self, partition: int) -> Snapshot:
        rows, groups = self._rows(partition), self._groups(partition)
        kernels.ranks(self.places[partition], ranks := np.empty(len(rows), np.int32))
        free = self.table.ids["free"][partition, 0]
        layout = {
            "tree_group": rows["group"],
            "tree_stamp": rows["stamp"],
            "tree_rank": ranks,
            "tree_group_count": groups["count"],
            "tree_group_offset": groups["offset"],
            "tree_free_groups": self.table.free_ids[partition, :free],
        }
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in layout.items()}
        return super().snapshot(partition) | tensors

    def _clear(self, partition: int) -> None:
        tree, head = self.tree, self.tree.head[partition]
        if not self.table.ids["issued"][partition, 0]:
            return
        tree.nodes[partition, : head["nodes"][0] + 1] = 0
        for name in ("nodes", "free_node", "queued", "top_queued"):
            head[name] = 0
        self._groups(partition)[:] = 0
        for array in (tree.rows, tree.top_mass, tree.top, self.table.buckets, self.table.ids):
            array[partition] = 0

    def restore(self, partition: int, snapshot: Snapshot) -> None:
        saved = {name: tensor.numpy(force=True) for name, tensor in snapshot.items()}
        self._clear(partition)
        self.restore_serials(partition, saved["serial"])
        rows, exact = np.arange(len(saved["key"])), "tree_group" in saved
        order = rows
        if exact:
            # Stack the ids so that each group is born with its own, and the rest stay free.
            order = np.argsort((saved["tree_group"].astype(np.int64) << 32) + saved["tree_rank"])
            live = np.flatnonzero(np.bincount(saved["tree_group"]))
            ids = np.concatenate([saved["tree_free_groups"], live[::-1]])
            self.table.free_ids[partition, : len(ids)] = ids
            self.table.ids[partition] = (len(ids), len(ids))
        self._join_groups(partition, order, saved["key"][order])
        if exact:
            for name in ("count", "offset"):
                self._groups(partition)[name] = saved[f"tree_group_{name}"]
        self._set_columns(partition, rows, saved)
        self.restore_largest(partition, saved)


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
