"""Moving data between the host and a GPU, with as few waits as can be.

A plain `tensor.to(device)`, or an index that is on the host, makes the host wait until the GPU has
finished all its work. Only a copy from or to pinned memory is certain not to.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
# torch keeps pinned memory for reuse, so larger transfers go without, and wait.
MOST_PINNED_BYTES = 2**24


def gpu_of(device: object) -> torch.device | None:
    """The CUDA device that this is, with its number. None for any other, and for "auto"."""
    if not (isinstance(device, torch.device) and device.type == "cuda"):
        return None
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. The host does not wait for a GPU, and may change them at once."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type != "cuda" or not tensor.is_cpu or tensor.nbytes > MOST_PINNED_BYTES:
        return tensor.to(device)
    if capturing(device):
        raise RuntimeError(
            "a CUDA graph would repeat these numbers from the host for ever. Capture only draws "
            "and priority updates, with the generator, the indices and the priorities on the GPU"
        )
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors on the host, after one wait for all those of a GPU."""
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda and tensor.numel()]
    last = on_gpu[-1] if on_gpu else None  # Copies arrive in order, so waiting for it is enough.

    def may_lag(tensor: Tensor) -> bool:
        small = tensor.nbytes <= MOST_PINNED_BYTES
        return last is not None and tensor is not last and tensor.device == last.device and small

    return [tensor.to(CPU, non_blocking=may_lag(tensor)) for tensor in tensors]
