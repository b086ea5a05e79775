"""Adam with a step size and a step count for each run, which `torch.optim.Adam` cannot have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rb_torchrl.jit import kernel, routine
from rb_torchrl.replay.devices import upload

BETA1, BETA2 = 0.9, 0.999
# As float32, or the compiled loop would compute in float64 at half the speed.
MEAN_RATE, SQUARE_RATE, EPS, HALF = map(np.float32, (1 - BETA1, 1 - BETA2, 1e-8, 0.5))


def _adam(weight: Any, mean: Any, square: Any, grad: Any, size: Any, unbias: Any) -> Any:
    """The new weight and moments, of single numbers or of whole tensors."""
    mean = mean + (grad - mean) * MEAN_RATE
    square = square + (grad * grad - square) * SQUARE_RATE
    return weight - size * mean / (square**HALF * unbias + EPS), mean, square


_adam_of_numbers = routine(_adam, inline="always")


@kernel
def _adam_in_place(
    weights: np.ndarray, means: np.ndarray, squares: np.ndarray, grads: np.ndarray, rates: Any
) -> None:
    """One pass over memory, where the same formula on tensors makes a dozen."""
    for run in range(len(weights)):
        weight, mean, square = weights[run].ravel(), means[run].ravel(), squares[run].ravel()
        grad, size, unbias = grads[run].ravel(), rates[0, run], rates[1, run]
        for i in range(len(weight)):
            weight[i], mean[i], square[i] = _adam_of_numbers(
                weight[i], mean[i], square[i], grad[i], size, unbias
            )


@kernel
def _rates(lr: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each run's bias-corrected step size, and the correction of its root mean square."""
    rates = np.empty((2, len(lr)), np.float32)
    for run, count in enumerate(counts):
        rates[0, run] = lr[run] / (1 - BETA1**count)
        rates[1, run] = (1 - BETA2**count) ** -0.5
    return rates


class Adam:
    """Updates contiguous [runs, ...] weights, their moments and the step `counts` in place."""

    def __init__(
        self,
        lr: np.ndarray,
        counts: np.ndarray,
        weights: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
    ) -> None:
        self.lr, self.counts = lr, counts
        self.tensors = [
            (weight.detach(), mean, square)
            for weight, mean, square in zip(weights, means, squares, strict=True)
        ]
        on_cpu = weights[0].device.type == "cpu"
        self.arrays = [[t.numpy() for t in layer] for layer in self.tensors] if on_cpu else None

    def step(self, grads: Sequence[Tensor]) -> None:
        self.counts += 1
        rates = _rates(self.lr, self.counts)
        if self.arrays is not None:
            for (weights, means, squares), grad in zip(self.arrays, grads, strict=True):
                _adam_in_place(weights, means, squares, grad.contiguous().numpy(), rates)
            return
        device_rates = upload(rates, grads[0].device)
        for layer, grad in zip(self.tensors, grads, strict=True):
            size, unbias = device_rates.view(2, -1, *[1] * (grad.ndim - 1))
            for old, new in zip(layer, _adam(*layer, grad, size, unbias), strict=True):
                old.copy_(new)
