"""`RecencyPrioritizedSliceSampler`: the recency sampler, drawing slices of episodes."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Storage, TensorDictMaxValueWriter, TensorStorage

from rb_torchrl.replay import inputs, private
from rb_torchrl.replay.change.stored import Decays, SliceDecays
from rb_torchrl.replay.concurrency.interrupts import uninterrupted, whole
from rb_torchrl.replay.devices import CPU, download, gpu_of, upload
from rb_torchrl.replay.inputs import PerRun
from rb_torchrl.replay.private import eagerly, under_compile
from rb_torchrl.replay.rows import reading
from rb_torchrl.replay.rows.episodes import EpisodeKeys, Episodes, Marks, ids_of
from rb_torchrl.replay.rows.groups import Similarity
from rb_torchrl.replay.rows.slice_flags import SliceFlags
from rb_torchrl.replay.samplers.base import unravel
from rb_torchrl.replay.samplers.recency import RecencyPrioritizedSampler
from rb_torchrl.replay.samplers.writes import width_of
from rb_torchrl.replay.saving.sampler_state import refusing_damage
from rb_torchrl.replay.stores.base import NEVER

# TensorDict's NestedKey, in a form that a config file can hold.
Key = str | tuple[str, ...]
# The slots of a batch, and its flags and weights by key.
Slices = tuple[Tensor, dict[Any, Tensor]]
IN_TURN = "slices need rows that are stored in the order of time, which {} does not keep"


class RecencyPrioritizedSliceSampler(RecencyPrioritizedSampler, private.SliceSamplerBase):
    """The twin of TorchRL's `PrioritizedSliceSampler`, in which rows fade.

    A slice starts at a row with that row's weight, among the rows where one fits. It never crosses
    an episode's end or the write cursor, and every row of it counts as drawn. Arguments that are
    not listed are those of `RecencyPrioritizedSampler`.

    Args:
        num_slices: The slices in a batch. Give this or `slice_len`.
        slice_len: The rows in a slice.
        end_key: The flag that ends an episode.
        end_keys: Several such flags, of which any ends one.
        traj_key: The episode's id. With no key named: `("collector", "traj_ids")`, `"episode"` or
            else the flag `("next", "done")`.
        ends: Each slot's flag, for a data set that does not change.
        trajectories: Each slot's id, likewise.
        cache_values: Has no effect, and nor have `compile` and `use_gpu`.
        truncated_key: Where to mark each slice's last row, or None.
        init_key: Where to mark each slice's first row, if the rows have that key; or None.
        strict_length: If False, an episode that is too short is drawn whole.
        span: Lets a slice run into its episode's end: down to two rows if True, or by up to this
            many rows. Of a pair, the first is for the episode's start, which is not supported.
    """

    _last_written: int | None

    def __init__(
        self,
        max_capacity: int,
        alpha: PerRun,
        beta: PerRun,
        eps: float | None = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str | None = "max",
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        end_keys: Sequence[Key] | None = None,
        traj_key: Key | None = None,
        ends: Tensor | None = None,
        trajectories: Tensor | None = None,
        cache_values: bool = False,
        truncated_key: Key | None = ("next", "truncated"),
        init_key: Key | None = "is_init",
        strict_length: bool = True,
        compile: bool | dict = False,
        span: bool | int | tuple[bool | int, bool | int] = False,
        max_priority_within_buffer: bool = False,
        use_gpu: Any = False,
        device: torch.device | str | None = None,
        tau: PerRun | str = "auto",
        similarity: Similarity = "auto",
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
        min_weight: PerRun = 0.0,
        importance: str = "priority",
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise TypeError(f"give num_slices or slice_len, got {num_slices} and {slice_len}")
        self.num_slices = num_slices and inputs.count("num_slices", num_slices)
        self.slice_len = slice_len and inputs.count("slice_len", slice_len)
        inputs.count("num_slices or slice_len", self.num_slices or self.slice_len)
        sources = {"end_key": end_key, "end_keys": end_keys, "ends": ends}
        sources |= {"trajectories": trajectories} | (
            {} if end_key or end_keys else {"traj_key": traj_key}
        )
        if len(given := [name for name, value in sources.items() if value is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} each say where episodes end; give one")
        self.traj_key, self.end_key, self.truncated_key, self.init_key = (
            key and inputs.keys("a key", [key])[0]  # type: ignore[index]
            for key in (traj_key, end_key, truncated_key, init_key)
        )
        self.end_keys = inputs.keys("end_keys", [end_key] if end_key else end_keys)
        self._keys = EpisodeKeys(self.traj_key, self.end_keys)
        static = ends if trajectories is None else trajectories
        self._static = None
        if static is not None:
            self._static = Marks(
                ends is None, ids_of(torch.as_tensor(static).numpy(force=True).ravel())
            )
        left, right = (span, span) if isinstance(span, int) else span
        if left and not isinstance(span, int):
            warnings.warn(
                "A slice cannot span an episode's start, so span[0] is ignored.", stacklevel=2
            )
        self.span, self.strict_length = (False, right), strict_length
        super().__init__(
            *(max_capacity, alpha, beta, eps, dtype, reduction, max_priority_within_buffer, device),
            tau=tau,
            similarity=similarity,
            in_keys=in_keys,
            out_keys=out_keys,
            min_weight=min_weight,
            importance=importance,
        )
        if self.slice_len:
            self._need(self.slice_len)

    def __repr__(self) -> str:
        size = f"slice_len={self.slice_len}" if self.slice_len else f"num_slices={self.num_slices}"
        return f"{super().__repr__()[:-1]}, {size})"

    def start(self, partitions: int, settings: dict[str, Any]) -> None:
        if partitions > 1:
            raise ValueError(f"a slice sampler serves one run, got settings for {partitions}")
        super().start(partitions, settings)
        self.episodes = Episodes(self.max_size)

    # The write path

    def prepare(self, new: reading.NewRows) -> Any:
        return super().prepare(new), None if self._static else self._keys.read(new)

    @whole
    def commit(self, storage: Storage, slots: np.ndarray, prepared: Any) -> None:
        if not len(slots):
            return
        before, grid = self.store.filled.item(0), self.episodes.grid
        self.write(storage, slots, prepared[0])
        self.episodes.own_decay[slots] = 0
        filled, width = self.store.filled.item(0), width_of(storage)
        if filled > before:
            grid["width"], grid["times"] = width, -(-filled // width)
            grid["wraps"] = filled >= storage.max_size
            grid["starts"] += filled - before  # A new slot is not barred.
        # Rows that are assigned in place, or only marked, leave the cursor where it is.
        old, cursor, last = grid["cursor"], private.last_written(storage), slots.item(-1) // width
        if cursor == last or cursor != self._last_written or filled > before:
            grid["cursor"], self._last_written = last if cursor is None else cursor, cursor
        self._mark(slots, prepared[1])
        if grid["cursor"] != old and (slots.item(0) // width - old) % grid["times"] != 1:
            self._review_starts(np.array([old, grid["cursor"]]) * width)
        self.watch(storage, len(slots))

    def _decays(self) -> Decays:
        return SliceDecays(self.store, self.episodes) if self.watches else super()._decays()

    def _switch(self, auto: bool) -> None:
        super()._switch(auto)
        self.episodes.own_decay[: self.store.filled[0]] = self.store.column("decay", 0).cpu()

    def _mark(self, slots: np.ndarray, marks: Marks | None) -> None:
        if self._static:
            marks = Marks(self._static.by_id, self._static.values[slots])
        assert marks
        self.episodes.marks[slots], self.episodes.grid["by_id"] = marks.values, marks.by_id
        self._review_starts(slots)

    def _review_starts(self, slots: np.ndarray) -> None:
        """Bar and allow the starts that these rows bear on."""
        if self.episodes.grid["needed"]:
            barred = self.store.barred[0, : self.store.filled.item(0)]
            changed = self.episodes.review_starts(slots, not self.strict_length, barred)
            self.store.bar(changed, barred[changed])

    def _review_all_starts(self) -> None:
        slots = self.store.slots(0)
        self.episodes.grid["starts"] = np.count_nonzero(~self.store.barred[0, slots])
        self._review_starts(slots)

    @whole
    def reread_episodes(self, index: Any, storage: Storage) -> None:
        """Note that the ids or flags of stored rows have changed. Their weights stay."""
        with self.lock:
            self.follow(storage)
            if len(slots := inputs.slots(index, storage).numpy(force=True)):
                stored = partial(reading.stored, storage, slots)
                self._mark(slots, None if self._static else self._keys.read(stored))

    def retire(self, slots: np.ndarray) -> None:
        """No slice may reach into these rows either, so each becomes an episode of its own."""
        super().retire(slots)
        self.episodes.own_decay[slots] = NEVER
        width, by_id = self.episodes.grid["width"], self.episodes.grid["by_id"]
        if len(slots) and by_id:
            self._mark(slots, Marks(True, np.iinfo(np.int64).min + slots))
        elif len(slots):
            cut = np.union1d(slots, (slots - width) % self.store.filled.item(0))
            self._mark(cut, Marks(False, np.ones(len(cut), bool)))

    # Drawing

    def _need(self, length: int) -> None:
        """Allow the starts that suit slices of this length. A new length costs O(N)."""
        span = self.span[1]
        if span is not True and not 0 <= span < length:
            raise ValueError(
                f"span must be from 0 to below the slices' length {length}, got {span}"
            )
        needed = min(2, length) if span is True else length - span
        grid = self.episodes.grid
        if (needed, length) != (grid["needed"], grid["length"]):
            with uninterrupted():
                grid["needed"], grid["length"] = needed, length
                self._review_all_starts()
                if self.watches and self.store.filled.item(0):
                    SliceDecays(self.store, self.episodes).spread()

    def _shape(self, batch_size: int) -> tuple[int, int]:
        """The count and the length of a batch's slices."""
        name, given = (
            ("slice_len", self.slice_len) if self.slice_len else ("num_slices", self.num_slices)
        )
        assert given
        if batch_size < 1 or batch_size % given:
            raise ValueError(
                f"batch_size must be a positive multiple of {name}={given}, got {batch_size}"
            )
        return (batch_size // given, given) if self.slice_len else (given, batch_size // given)

    def count_starts(self, storage: Storage, batch_size: int) -> int:
        """At how many rows a slice of such a batch may start."""
        with self.lock:
            self.follow(storage)
            self._need(self._shape(batch_size)[1])
            return int(self.episodes.grid["starts"])

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return self.count_starts(storage, batch_size) > 0

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[Any, Tensor]]:
        if under_compile():
            return eagerly(self.sample, storage, batch_size)
        count, length = self._shape(batch_size)
        with self.lock:
            if not self.count_starts(storage, batch_size):
                self._check_draw(batch_size)
                raise RuntimeError(
                    f"no stored episode is long enough for a slice of {length} rows. Write more "
                    "rows first, or give strict_length=False"
                )
            starts, weights = self.draw(storage, self.uniforms(count), False)
            unroll = self._unroll_on_device if self._stays_on_device(storage) else self._unroll
            slots, info = unroll(storage, starts, weights, length)
            if not self._frozen:
                self.count_draws(storage, slots)
            index = (slots,) if storage.ndim == 1 else unravel(slots, storage.shape)
            if self.stamps_draws:
                index[0].write_stamp = self.store.serials_at(slots)  # type: ignore[attr-defined]
        return index, info

    def _stays_on_device(self, storage: Storage) -> bool:
        """Only whole slices make a batch whose size the host knows without a wait."""
        if self.device is CPU or not self.strict_length or self.span[1]:
            return False
        return isinstance(storage, TensorStorage) and gpu_of(storage.device) == self.device

    def _unroll(self, storage: Storage, starts: Tensor, weights: Tensor, length: int) -> Slices:
        if on_device := not starts.is_cpu:
            starts, weights = download([starts, weights])
        rows, numbers = self.episodes.unroll(starts.numpy(), length)
        info = SliceFlags(self.truncated_key, self.init_key).on_host(storage, rows, numbers)
        info["priority_weight"] = weights.numpy()[numbers]
        move: Any = partial(upload, device=self.device) if on_device else torch.from_numpy
        return move(rows), {key: move(values) for key, values in info.items()}

    def _unroll_on_device(
        self, storage: Storage, starts: Tensor, weights: Tensor, length: int
    ) -> Slices:
        width = width_of(storage)
        steps = torch.arange(0, length * width, width, device=self.device)
        slots = (starts[:, None] + steps).remainder_(storage.max_size).view(-1)
        info = SliceFlags(self.truncated_key, self.init_key).on_device(storage, slots, length)
        return slots, info | {"priority_weight": weights[:, None].expand(-1, length).flatten()}

    # Keeping the parts in step

    def attach(self, storage: Storage) -> None:
        for buffer in self._buffers(storage):
            if isinstance(private.writer_of(buffer), TensorDictMaxValueWriter):
                raise ValueError(IN_TURN.format("TensorDictMaxValueWriter"))
        if self._static and len(self._static.values) < len(storage):
            raise ValueError(
                f"ends or trajectories has {len(self._static.values)} entries, but the storage "
                f"has {len(storage)} rows"
            )
        super().attach(storage)
        self._last_written = private.last_written(storage)

    def track_redundancy(self) -> Any:
        raise ValueError(IN_TURN.format('evict="redundant"'))

    def replace_store(self, capacity: int, rule: np.ndarray, device: torch.device) -> None:
        super().replace_store(capacity, rule, device)
        self.episodes.grow(capacity)

    @whole
    def clear(self) -> None:
        with self.lock:
            if filled := self.store.filled.item(0):
                self.store.bar(np.arange(filled), np.zeros(filled, bool))
            super().clear()
            self.episodes.grid["starts"] = 0

    def repair(self) -> None:
        super().repair()
        self._review_all_starts()

    def build_arguments(self) -> dict[str, Any]:
        keys = {"traj_key": repr(self.traj_key), "end_keys": repr(self.end_keys)}
        return super().build_arguments() | keys | {"sampler": "RecencyPrioritizedSliceSampler"}

    def saved_arrays(self) -> dict[str, np.ndarray]:
        return super().saved_arrays() | self.episodes.arrays()

    def check_state(self, state_dict: Any) -> dict[str, Any]:
        state = super().check_state(state_dict)
        if state.get("migrated"):
            raise ValueError(
                "this state is of a sampler of single rows. Load it with that sampler, "
                "then call buffer.set_sampler with this one"
            )
        with refusing_damage():  # The kernels trust the grid.
            width, times = (int(state["arrays"][f"grid_{name}"]) for name in ("width", "times"))
            filled = len(state["partitions"][0]["key"])
            if filled and not (width > 0 and filled <= width * times <= state["slots"]):
                raise IndexError("the episodes do not cover the rows")
        return state

    @whole
    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._review_all_starts()
        if self.slice_len:
            self._need(self.slice_len)
