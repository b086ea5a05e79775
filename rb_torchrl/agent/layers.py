"""Plain torch layers between a task's own observations and its own actions."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from math import prod

import torch
from tensordict import NestedKey
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec

from rb_torchrl.agent.checks import require


class MLP(nn.Module):
    """A dense network.

    Args:
        inputs: The size of its input.
        outputs: The size of its output.
        hidden: The hidden sizes.
        activation: What follows each hidden layer.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (256, 256),
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        require(min(hidden, default=1) >= 1, "hidden", hidden, "sizes of at least 1")
        self.layers = nn.Sequential()
        for sizes in pairwise([inputs, *hidden]):
            self.layers.extend([nn.Linear(*sizes), activation()])
        self.layers.append(nn.Linear([inputs, *hidden][-1], outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)


def batch_shape(observations: Tensor, shape: tuple[int, ...]) -> torch.Size:
    """The leading dimensions of observations that must each have `shape`."""
    leading = observations.ndim - len(shape)
    if leading < 0 or tuple(observations.shape[leading:]) != shape:
        raise ValueError(
            f"observations must have the task's shape {list(shape)} after any batch dimensions, "
            f"got {list(observations.shape)}"
        )
    return observations.shape[:leading]


class Features(nn.Module):
    """Makes each observation a vector of `size` floats, and refuses any other shape.

    A category becomes one-hot, and a uint8 image is scaled to [0, 1].
    """

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape = tuple(spec.shape)
        self.categorical = type(spec) is Categorical and prod(self.shape) == 1
        self.size = int(spec.space.n) if self.categorical else prod(self.shape)
        self.scaled = len(self.shape) == 3 and spec.dtype == torch.uint8

    def forward(self, observations: Tensor) -> Tensor:
        batch = batch_shape(observations, self.shape)
        if not self.categorical:
            features = observations.reshape(*batch, self.size).float()
            return features / 255 if self.scaled else features
        if observations.is_floating_point():
            raise ValueError(
                f"observations must be the task's categories, as integers, got {observations.dtype}"
            )
        codes = torch.eye(self.size, device=observations.device)
        return nn.functional.embedding(observations.reshape(batch).long(), codes)


def action_codes(spec: Categorical | OneHot) -> Tensor:
    """Each discrete action as the task takes it. `spec` is that of one copy."""
    count = spec.space.n
    codes = torch.eye(count) if isinstance(spec, OneHot) else torch.arange(count)
    return codes.to(spec.dtype).view(count, *spec.shape)


class BestAction(nn.Module):
    """From action values to the first of the best actions."""

    codes: Tensor

    def __init__(self, spec: Categorical | OneHot) -> None:
        super().__init__()
        self.register_buffer("codes", action_codes(spec))

    def forward(self, values: Tensor) -> Tensor:
        chosen = self.codes.index_select(0, values.argmax(-1).reshape(-1))
        return chosen.reshape((*values.shape[:-1], *self.codes.shape[1:]))


class Squash(nn.Module):
    """From a network's first outputs, through tanh, to an action within the task's bounds."""

    middle: Tensor
    radius: Tensor

    def __init__(self, spec: Bounded) -> None:
        super().__init__()
        low, high = spec.space.low.float(), spec.space.high.float()
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def forward(self, outputs: Tensor) -> Tensor:
        return self.middle + self.radius * outputs[..., : self.middle.shape[0]].tanh()


def frozen_policy(
    network: nn.Module, in_keys: Sequence[NestedKey], out_keys: Sequence[NestedKey] = ("action",)
) -> TensorDictModule:
    """A copy of `network` on the CPU, which later training leaves as it is."""
    copy = deepcopy(network).cpu().requires_grad_(False)
    return TensorDictModule(copy, list(in_keys), list(out_keys)).eval()
