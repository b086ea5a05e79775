"""`RecencyPrioritizedSampler`: prioritized replay in which rows fade."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Storage

from rb_torchrl.replay import inputs
from rb_torchrl.replay.change.runs import Change, Run
from rb_torchrl.replay.change.stored import Decays, StoredRun
from rb_torchrl.replay.change.watcher import PROGRESS, Watcher
from rb_torchrl.replay.concurrency.interrupts import uninterrupted, whole
from rb_torchrl.replay.devices import gpu_of
from rb_torchrl.replay.eviction import Redundancy
from rb_torchrl.replay.inputs import PerRun
from rb_torchrl.replay.rows import cosine, reading
from rb_torchrl.replay.rows.cosine_cpu import Cosine
from rb_torchrl.replay.rows.groups import Checked, Groups, Similarity
from rb_torchrl.replay.rows.roles import Roles
from rb_torchrl.replay.rows.transitions import TransitionReader, roles_in
from rb_torchrl.replay.samplers.base import BaseSampler, Setting
from rb_torchrl.replay.saving import sampler_state
from rb_torchrl.replay.stores.base import RULE, WeightStore
from rb_torchrl.replay.stores.device import DeviceStore
from rb_torchrl.replay.stores.grouped import GroupedStore
from rb_torchrl.replay.stores.overlapping import OverlappingStore

# Reading rows from a GPU waits for it. So there they are judged once in this many writes, or once
# this many rows have come.
WRITES_A_WAIT, MOST_DELAYED = 8, 1024


class RecencyPrioritizedSampler(BaseSampler):
    """Prioritized replay that fades the rows that newer ones have contradicted or replaced.

    Row j is drawn in proportion to `max(exp(-decay) * (priority + eps) ** alpha, min_weight)`.

    Args:
        max_capacity: The most rows that the storage holds.
        alpha: How much priorities count; 0 ignores them.
        beta: How much importance weights correct for them; 1 corrects in full.
        eps: Added to each priority, so that a row of priority 0 can be drawn.
        dtype: The type of the importance weights: float32 or float64. Sums are always float64.
        reduction: How a row's several priorities become one: max, min, mean, median or sum.
        max_priority_within_buffer: Give new rows the largest priority that is stored now, rather
            than the largest ever given.
        device: Where weights are kept. By default, with the storage.
        tau: "auto" fades rows while newer ones show that they are out of date. A number is the
            decay for each draw of a similar row; 0 is plain prioritized replay.
        similarity: "auto", "exact", "hashed", "cosine", "none", or a function from a batch of
            rows to one integer each, equal where rows are alike.
        in_keys: The causes: the state and the action. By default they are found by their names.
        out_keys: The outcomes that "auto" watches. By default, the rewards and the next state.
        min_weight: A floor under every row's weight.
        importance: What importance weights undo: the "priority" alone, or the "full" bias.
    """

    SETTINGS = ("alpha", "beta", "eps", "tau", "min_weight")
    alpha, beta, eps, tau, min_weight = (Setting() for _ in range(5))
    roles: Roles | None  # Which keys "auto" reads, once it has seen a row.

    def __init__(
        self,
        max_capacity: int,
        alpha: PerRun,
        beta: PerRun,
        eps: float | None = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str | None = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
        *,
        tau: PerRun | str = "auto",
        similarity: Similarity = "auto",
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        min_weight: PerRun = 0.0,
        importance: str = "priority",
    ) -> None:
        inputs.choice("importance", importance, ("priority", "full"))
        eps = 1e-8 if eps is None else eps  # As TorchRL's Hydra configs give it.
        self.similarity, self.importance = similarity, importance
        self.in_keys = inputs.keys("in_keys", in_keys)
        self.out_keys = inputs.keys("out_keys", out_keys)
        super().__init__(
            max_capacity,
            {"alpha": alpha, "beta": beta, "eps": eps, "tau": tau, "min_weight": min_weight},
            dtype=dtype,
            reduction=reduction,
            max_priority_within_buffer=max_priority_within_buffer,
            device=device,
        )

    def __repr__(self) -> str:
        reads = f", {self.roles.summary()}" if self.roles else ""
        return f"{super().__repr__()[:-1]}, similarity={self.similarity!r}{reads})"

    def rule(self, partitions: int, settings: dict[str, Any]) -> np.ndarray:
        rule = np.zeros(partitions, RULE)
        for name, value in settings.items():
            rule[name] = self.checked(name, value)
        rule["full_importance"] = self.importance == "full"
        rule["auto"] = inputs.is_auto(settings["tau"])
        return rule

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        super().start(partitions, settings)
        self.groups = Groups(self.similarity, self.in_keys, partitions)
        self.watcher = Watcher(partitions)
        self.eviction: Redundancy | None = None

    def new_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> WeightStore:
        if rule["auto"][0] or device.type != "cpu":
            return super().new_store(capacity, rule, device)
        if self.similarity == "cosine":
            return OverlappingStore(capacity, rule, self.max_within_buffer)
        return GroupedStore(capacity, rule, self.max_within_buffer)

    @property
    def keeps_groups(self) -> bool:
        """Under "auto" a write works out no groups, unless eviction or the user's own need them."""
        return self.store.grouped or self.eviction is not None or callable(self.similarity)

    @property
    def watches(self) -> bool:
        return bool(self.store.auto.item(0)) and self.similarity != "none"

    # The write path

    def prepare(self, new: reading.NewRows) -> Checked | None:
        for argument in ("in_keys", "out_keys") if self.in_keys or self.out_keys else ():
            if keys := getattr(self, argument):
                list(new(partial(reading.required, keys=keys, argument=argument)))
        return self.groups.check(new) if self.keeps_groups else None

    def commit(self, storage: Storage, slots: np.ndarray, prepared: Checked | None) -> None:
        self.write(storage, slots, prepared)
        self.watch(storage, len(slots))

    def write(self, storage: Storage, slots: np.ndarray, prepared: Checked | None) -> None:
        store = self.store
        if prepared is None:
            store.write(slots, None)
        else:
            with uninterrupted():
                store.write(slots, keys := self.groups.keys(prepared, slots, store))
                if self.eviction:
                    self.eviction.write(slots, keys)
                self.groups.maintain(storage, store, self.eviction, len(slots))

    def watch(self, storage: Storage, written: int) -> None:
        """Have the new rows judged, in each partition where enough of them are waiting."""
        store = self.store
        if self.watches and (due := store.partitions.reached(store.writes, self.watcher.due)):
            with uninterrupted():
                if stored := self._stored(storage, due):
                    period = min(WRITES_A_WAIT * written // len(self._active), MOST_DELAYED)
                    on_gpu = gpu_of(getattr(storage, "device", None))
                    self.watcher.judge(stored, period if on_gpu else 1)

    def _stored(self, storage: Storage | None, partitions: Sequence[int]) -> list[StoredRun]:
        """Those partitions that hold anything to judge by, as detectors see them."""
        partitions = [partition for partition in partitions if self.store.filled.item(partition)]
        if storage is None or not partitions:
            return []
        self.roles = self.roles or roles_in(storage, self.in_keys, self.out_keys)
        if not self.roles.can_be_judged:
            self.watcher.due[:] = np.iinfo(np.int64).max
            return []
        reader = TransitionReader(storage, self.roles, self.store, self.watcher.progress["stride"])
        decays, keyed = self._decays(), callable(self.similarity)
        return [StoredRun(reader, decays, partition, keyed) for partition in partitions]

    def _decays(self) -> Decays:
        return Decays(self.store)

    def _overlap(self, storage: Storage) -> tuple[Any, ...]:
        """The extra argument by which a store counts draws under "cosine"."""
        if isinstance(self.store, OverlappingStore):
            return (Cosine(storage, self.groups.select),)
        if self.similarity != "cosine" or not isinstance(self.store, DeviceStore):
            return ()
        return (partial(cosine.overlap, storage, self.groups.select, self.store.partitions.count),)

    def draw(self, storage: Storage, uniforms: Tensor, count: bool) -> tuple[Tensor, Tensor]:
        return self.store.draw(self._active, uniforms, count, self.dtype, *self._overlap(storage))

    def count_draws(self, storage: Storage, slots: Tensor) -> None:
        self.store.count_draws(slots, *self._overlap(storage))

    # Changes

    def mark_change(self, partition: int | None = None) -> None:
        """The world has just changed: fade every stored row, or those of one partition."""
        with self.lock, uninterrupted():
            if (storage := self.storage()) is not None:
                self.follow(storage)
            for own in self.store.partitions if partition is None else [partition]:
                stored = self._stored(storage, [own]) if self.watches else []
                self.watcher.mark_change(self._decays(), own, stored[0] if stored else None)

    def changes(self, partition: int = 0) -> list[Change]:
        """The latest 1,000 changes that were found, undone or marked, oldest first."""
        with self.lock:
            return list(self.watcher.runs[partition].changes)

    def change_count(self, partition: int = 0) -> int:
        """How many there have been in all, in O(1)."""
        return int(self.watcher.progress["changes"][partition])

    def stats(self, partition: int = 0) -> dict[str, float]:
        with self.lock:
            stats, groups = super().stats(partition), self.store.filled[partition]
            if self.keeps_groups:
                keys = np.sort(self.store.column("key", partition).numpy(force=True))
                groups = np.count_nonzero(np.diff(keys)) + (len(keys) > 0)
            tau, changes = self.store.rule["tau"][partition], self.change_count(partition)
        return stats | {"groups": float(groups), "tau": float(tau), "changes": float(changes)}

    # Settings that decide the store, and whether groups are kept

    def setting(self, name: str) -> list[float] | str:
        return "auto" if name == "tau" and self.store.auto[0] else super().setting(name)

    @whole
    def assign(self, name: str, value: Any) -> None:
        if name == "tau" and inputs.is_auto(value) != self.store.auto[0]:
            self.checked(name, value, self.store.partitions.count)
            self._check_tau(value)
            self._switch(inputs.is_auto(value))
        super().assign(name, value)

    def _check_tau(self, tau: Any) -> None:
        if self.store.captured and inputs.is_auto(tau) != self.store.auto[0]:
            raise ValueError(
                f'tau cannot change between "auto" and a number, here to {tau!r}, once a CUDA '
                "graph holds this sampler's draws. Build a new sampler, and capture it"
            )
        if self.shared and not (inputs.is_auto(tau) or self.store.grouped):
            raise ValueError(
                f'tau cannot change from "auto" to {tau!r} once the sampler is shared between '
                'processes. Build it with tau=0, share it, and then assign "auto" or any number'
            )

    def _switch(self, auto: bool) -> None:
        had_groups, rule = self.keeps_groups, self.store.rule.copy()
        rule["auto"], rule["tau"] = auto, 0
        if not self.shared:  # The grouped store can serve "auto" too.
            self.replace_store(self.store.capacity, rule, self.device)
        self.store.auto[:] = auto
        self.watcher.restart(self.store)
        self._read_groups(missing=not had_groups)

    def _read_groups(self, missing: bool) -> None:
        """Work out the stored rows' groups if they are `missing`, now or once the rows are seen."""
        self.groups.missing |= missing and self.store.filled.any()
        storage = self.storage()
        if self.groups.missing[0] and self.keeps_groups and storage is not None:
            self.groups.regroup_all(storage, self.store, self.eviction)

    @whole
    def track_redundancy(self) -> Redundancy:
        """The order in which `RecencyWriter(evict="redundant")` gives rows up."""
        if self.eviction is None:
            if self.shared:
                raise RuntimeError('set the evict="redundant" writer before sharing the buffer')
            had_groups, self.eviction = self.keeps_groups, Redundancy(self.store)
            self._read_groups(missing=not had_groups)
        return self.eviction

    # Keeping the parts in step

    def detach(self) -> None:
        super().detach()
        self.roles = None

    def attach(self, storage: Storage) -> None:
        super().attach(storage)
        if len(storage) >= self.store.filled.sum():
            self._read_groups(missing=False)

    def replace_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> None:
        super().replace_store(capacity, rule, device)
        self.eviction = self.eviction and Redundancy(self.store)

    @whole
    def clear(self) -> None:
        with self.lock:
            super().clear()
            self.groups.clear()
            self.watcher.clear(self.store)
            self.roles = None
            if self.eviction:
                self.eviction.reread(self.store)

    def repair(self) -> None:
        super().repair()
        if self.eviction:
            self.eviction.reread(self.store)

    def share_memory_(self) -> Self:
        super().share_memory_()
        assert self.folder
        self.watcher.file = self.folder / "detector.pickle"
        return self

    def copy_parts(self) -> dict[str, Any]:
        self.watcher.runs  # noqa: B018 Reading them fetches another process's work.
        parts = copy.deepcopy(self.parts(), {id(self.similarity): self.similarity})
        parts["watcher"].file = None  # type: ignore[attr-defined]
        return parts

    # Saving

    def build_arguments(self) -> dict[str, Any]:
        return super().build_arguments() | {
            "sampler": "RecencyPrioritizedSampler",  # Also for a user's subclass.
            "similarity": "a callable" if callable(self.similarity) else self.similarity,
            "in_keys": repr(self.in_keys),
            "out_keys": repr(self.out_keys),
            "importance": self.importance,
        }

    def saved_arrays(self) -> dict[str, np.ndarray]:
        progress = {f"watcher_{name}": self.watcher.progress[name] for name in PROGRESS.names or ()}
        return super().saved_arrays() | self.groups.arrays() | progress

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            detectors = [run.state_dict() for run in self.watcher.runs]
            has_groups = self.keeps_groups and not self.groups.missing[0]
            return super().state_dict() | {"detectors": detectors, "has_groups": has_groups}

    def check_state(self, state_dict: Any) -> dict[str, Any]:
        state = super().check_state(state_dict)
        self._check_tau(state["settings"]["tau"])
        with sampler_state.refusing_damage():
            runs = [
                Run(saved) for saved, _ in zip(state["detectors"], self.watcher.due, strict=True)
            ]
            return state | {"runs": runs, "has_groups": state["has_groups"] is True}

    @whole
    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.watcher.replace_runs(state["runs"])
        if self.eviction:
            self.eviction.reread(self.store)
        self._read_groups(missing=not state["has_groups"])
