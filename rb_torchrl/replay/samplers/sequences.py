"""What a sampler of single rows must do in a buffer that makes sequences of them."""

from typing import Any

from torch import Tensor
from torchrl.data import Storage, TensorStorage
from torchrl.data.replay_buffers import Sequence
from torchrl.envs.transforms import BurnInTransform, CatFrames, NextStateReconstructor

from rb_torchrl.replay import inputs, private


def unit_of(buffer: Any, storage: Storage) -> Sequence | None:
    """The buffer's `sample_unit`, if it extends each draw. Refuses transforms that need slices."""
    if buffer is None:
        return None
    if (unit := private.sample_unit_of(buffer)) is not None:
        return unit if isinstance(unit, Sequence) else None
    if (transforms := private.transforms_of(buffer)) is not None:
        for transform in transforms.modules():
            if _reads_along_time(transform) and not _rows_are_sequences(storage):
                raise TypeError(
                    f"this buffer's {type(transform).__name__} takes each batch for consecutive "
                    "steps, but its sampler draws single rows. Use "
                    "RecencyPrioritizedSliceSampler(max_capacity, alpha, beta, slice_len=...)"
                )
    return None


def _reads_along_time(transform: Any) -> bool:
    stacks_frames = isinstance(transform, CatFrames) and not transform.as_inverse
    return stacks_frames or isinstance(transform, BurnInTransform | NextStateReconstructor)


def _rows_are_sequences(storage: Storage) -> bool:
    if isinstance(storage, TensorStorage):
        return getattr(private.table(storage), "ndim", 0) > storage.ndim
    return getattr(storage.get(0), "ndim", 0) > 0


def rows_around(unit: Sequence, index: Any, storage: Storage) -> Tensor:
    """The slots that the buffer will read for these draws, without the padding."""
    index, info = unit.expand(index, {}, storage)
    return inputs.slots(index, storage)[info["validity_mask"]]
