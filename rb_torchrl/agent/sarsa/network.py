"""One action-value network for each run, stacked along a leading axis."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rb_torchrl.agent.sarsa import one_hot
from rb_torchrl.streams import Streams

# (channels, kernel, stride): MinAtar's encoder for small images, the first DQN's for large ones.
SMALL_ENCODER = ((16, 3, 1),)
LARGE_ENCODER = ((16, 8, 4), (32, 4, 2))
LARGE_IMAGE_SIDE = 36
IMAGE_HIDDEN = (128,)


class QNetwork:
    """The architecture alone. Weights are passed in, so that any subset of runs can be computed.

    Args:
        shape: Of one observation. Three axes are an image whose shorter end is the channels.
        actions: The number of actions.
        hidden: The hidden sizes. By default d and d/2 for d inputs, or 128 after an image encoder.
        indexed: Observations are the indices of one-hot vectors of `shape`, which makes the first
            layer a row look-up.
        bias: Without it, every bias is 0 and is not trained.
    """

    def __init__(
        self,
        shape: Sequence[int],
        actions: int,
        hidden: Sequence[int] | None,
        indexed: bool,
        bias: bool = True,
    ) -> None:
        self.indexed, self.bias = indexed, bias
        #: Which of the weights learn. Each layer's weight is followed by its bias.
        self.trained = slice(None, None, 1 if bias else 2)
        self.channels_last = len(shape) == 3 and shape[2] < shape[0]
        self.strides: list[int] = []
        #: For each layer, the weight's shape, the bias's shape and the inputs of one unit.
        self.layers: list[tuple[tuple[int, ...], tuple[int, ...], int]] = []
        features = self._add_encoder(shape) if len(shape) == 3 else prod(shape)
        if hidden is None:
            hidden = IMAGE_HIDDEN if self.strides else (features, max(features // 2, 1))
        for inputs, outputs in pairwise([features, *hidden, actions]):
            self.layers.append(((inputs, outputs), (1, outputs), inputs))

    def initial_weights(self, seeds: Sequence[int]) -> list[Tensor]:
        """Each layer's weight and bias, [runs, ...], distributed as `torch.nn` initialises them."""
        streams, runs = Streams(seeds, "weights"), np.arange(len(seeds))
        weights = [
            torch.from_numpy((2 * streams.uniform(runs, prod(shape)) - 1) / fan_in**0.5)
            .float()
            .view(-1, *shape)
            for *shapes, fan_in in self.layers
            for shape in shapes
        ]
        if not self.bias:
            weights[1::2] = map(torch.zeros_like, weights[1::2])
        return weights

    def __call__(self, weights: Sequence[Tensor], observations: Tensor) -> Tensor:
        """Action values [runs, rows, actions] of observations [runs, rows, ...]."""
        if self.indexed and observations.is_cpu:
            return one_hot.differentiable_values(observations, weights)
        return self.in_torch(weights, observations)

    def in_torch(self, weights: Sequence[Tensor], observations: Tensor) -> Tensor:
        """The same from torch's operations alone, which can be traced."""
        layers = list(zip(weights[::2], weights[1::2], strict=True))
        convolutions, (first, *rest) = layers[: len(self.strides)], layers[len(self.strides) :]
        if self.indexed:
            index = observations.unsqueeze(2).expand(-1, -1, first[0].shape[2])
            values = first[0].gather(1, index) + first[1]
        else:
            inputs = self._encode(observations, convolutions) if convolutions else observations
            values = torch.baddbmm(first[1], inputs.flatten(2).float(), first[0])
        for weight, bias in rest:
            values = torch.baddbmm(bias, values.relu_(), weight)
        return values

    def evaluator(self, weights: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        """The fastest way to action values with no gradient. It sees later changes of `weights`."""
        if not (self.indexed and weights[0].is_cpu):
            return partial(self, weights)
        arrays = tuple(weight.numpy() for weight in weights)
        return lambda states: torch.from_numpy(one_hot.values(states.numpy(), arrays))

    def _add_encoder(self, shape: Sequence[int]) -> int:
        channels, *sides = (shape[2], *shape[:2]) if self.channels_last else shape
        encoder = LARGE_ENCODER if min(sides) >= LARGE_IMAGE_SIDE else SMALL_ENCODER
        for outputs, kernel, stride in encoder:
            kernel = min(kernel, *sides)
            self.layers.append(
                ((outputs, channels, kernel, kernel), (outputs,), channels * kernel**2)
            )
            self.strides.append(stride)
            channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
        return channels * prod(sides)

    def _encode(self, images: Tensor, convolutions: list[tuple[Tensor, Tensor]]) -> Tensor:
        runs, rows = images.shape[:2]
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        if self.channels_last:
            images = images.movedim(-1, 2)
        # Each run is one group of channels.
        maps = images.transpose(0, 1).flatten(1, 2)
        for (weight, bias), stride in zip(convolutions, self.strides, strict=True):
            maps = F.conv2d(maps, weight.flatten(0, 1), bias.flatten(), stride, groups=runs).relu_()
        return maps.reshape(rows, runs, -1).transpose(0, 1)
