"""One run's network, as ordinary torch layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rb_torchrl.agent.sarsa.network import QNetwork


class ImageEncoder(nn.Module):
    """Convolutions over flattened images of `shape`, with any batch dimensions."""

    def __init__(self, shape: Sequence[int], channels_last: bool, layers: list[nn.Module]) -> None:
        super().__init__()
        self.shape, self.channels_last = tuple(shape), channels_last
        self.layers = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        images = features.reshape(-1, *self.shape)
        maps = self.layers(images.movedim(-1, 1) if self.channels_last else images)
        return maps.reshape(*features.shape[:-1], -1)


def plain_layers(
    network: QNetwork, shape: Sequence[int], weights: Sequence[Tensor]
) -> list[nn.Module]:
    """From flat features to action values. `weights` are those of one run."""
    layers: list[nn.Module] = []
    for depth, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        layer: nn.Conv2d | nn.Linear
        # On the meta device, so that no random numbers are spent on initial weights.
        if depth < len(network.strides):
            outputs, inputs, kernel, _ = weight.shape
            layer = nn.Conv2d(inputs, outputs, kernel, network.strides[depth], device="meta")
        else:
            layer, weight = nn.Linear(len(weight), weight.shape[1], device="meta"), weight.T
        layer.weight, layer.bias = (
            nn.Parameter(part.detach().clone(memory_format=torch.contiguous_format))
            for part in (weight, bias.flatten())
        )
        layers += [layer, nn.ReLU()]
    encoding = 2 * len(network.strides)
    encoder = [ImageEncoder(shape, network.channels_last, layers[:encoding])] if encoding else []
    return [*encoder, *layers[encoding:-1]]
