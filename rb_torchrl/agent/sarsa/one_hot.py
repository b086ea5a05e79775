"""Networks on the CPU whose input is the index of a one-hot vector, as compiled loops.

At the paper's sizes a torch call costs more than its work. And BLAS rounds according to where a
matrix lies in memory, so a run would depend on its place in its population. These sums have one
order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rb_torchrl.jit import kernel

# A kernel in which a product and a sum may be one instruction.
fused = partial(kernel, fastmath={"contract"})


def differentiable_values(states: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`values`, with a graph back to the weights."""
    return _Values.apply(states.numpy(), *weights)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: np.ndarray, *weights: Tensor) -> Tensor:
        arrays = [weight.numpy() for weight in weights]
        outputs, context.hidden = _look_up(states, *arrays[:2]), []
        for weight, bias in zip(arrays[2::2], arrays[3::2], strict=True):
            context.hidden.append(outputs)
            outputs = _linear_of_relu(outputs, weight, bias)
        context.states, context.weights = states, arrays[::2]
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        grad, grads = slopes.contiguous().numpy(), list[np.ndarray]()
        for inputs, weight in zip(context.hidden[::-1], context.weights[:0:-1], strict=True):
            grad, *own = _back_through(inputs, weight, grad)
            grads = own + grads
        first = _sum_by_state(context.states, grad, context.weights[0].shape[1])
        return None, *map(torch.from_numpy, (*first, *grads))


@kernel
def values(states: np.ndarray, weights: tuple[np.ndarray, ...]) -> np.ndarray:
    """The whole network's output, for passes that need no gradient."""
    outputs = _look_up(states, weights[0], weights[1])
    for layer in range(2, len(weights), 2):
        outputs = _linear_of_relu(outputs, weights[layer], weights[layer + 1])
    return outputs


@kernel
def _look_up(states: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    runs, rows = states.shape
    if runs != len(weight) or states.min() < 0 or states.max() >= weight.shape[1]:
        raise ValueError("observations must be [runs, rows] indices of the task's states")
    outputs = np.empty((runs, rows, weight.shape[2]), np.float32)
    for run, row in np.ndindex(runs, rows):
        state = np.uint64(states[run, row])
        for unit in range(weight.shape[2]):
            outputs[run, row, unit] = weight[run, state, unit] + bias[run, 0, unit]
    return outputs


@kernel
def _sum_by_state(states: np.ndarray, grad: np.ndarray, inputs: int) -> tuple[np.ndarray, ...]:
    runs, rows, units = grad.shape
    weight = np.zeros((runs, inputs, units), np.float32)
    bias = np.zeros((runs, 1, units), np.float32)
    for run, row in np.ndindex(runs, rows):
        state = np.uint64(states[run, row])
        for unit in range(units):
            weight[run, state, unit] += grad[run, row, unit]
            bias[run, 0, unit] += grad[run, row, unit]
    return weight, bias


@fused
def _linear_of_relu(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """`relu(inputs) @ weight + bias`, from the positive inputs alone, four at a time."""
    runs, rows, width = inputs.shape
    outputs = np.empty((runs, rows, weight.shape[2]), np.float32)
    lit, level = np.empty(width + 4, np.uint64), np.empty(width + 4, np.float32)
    for run, row in np.ndindex(runs, rows):
        count = np.uint64(0)
        for unit in range(width):  # with no branch to mispredict
            lit[count], level[count] = unit, inputs[run, row, unit]
            count += np.uint64(not inputs[run, row, unit] <= 0)
        for spare in range(np.int64(count), np.int64(count) + 4):
            lit[spare], level[spare] = 0, 0
        for unit in range(weight.shape[2]):
            outputs[run, row, unit] = bias[run, 0, unit]
        for at in range(0, np.int64(count), 4):
            a, b, c, d = level[at], level[at + 1], level[at + 2], level[at + 3]
            i, j, k, m = lit[at], lit[at + 1], lit[at + 2], lit[at + 3]
            for unit in range(weight.shape[2]):
                outputs[run, row, unit] += (a * weight[run, i, unit] + b * weight[run, j, unit]) + (
                    c * weight[run, k, unit] + d * weight[run, m, unit]
                )
    return outputs


@fused
def _back_through(
    inputs: np.ndarray, weight: np.ndarray, grad: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The derivatives of `_linear_of_relu` by its arguments, from the nonzero ones of `grad`."""
    (runs, rows, width), units = inputs.shape, grad.shape[2]
    by_inputs, by_weight = np.zeros_like(inputs), np.empty_like(weight)
    by_bias, lit = np.zeros((runs, 1, units), np.float32), np.empty(units + 1, np.uint64)
    # Transposed, so that the inner loop runs along the inputs, which are the more.
    own, sums = np.empty((units, width), np.float32), np.empty((units, width), np.float32)
    for run in range(runs):
        for unit in range(units):
            for i in range(width):
                own[unit, i], sums[unit, i] = weight[run, i, unit], 0
        for row in range(rows):
            count = np.uint64(0)
            for unit in range(units):
                lit[count] = unit
                count += np.uint64(grad[run, row, unit] != 0)
                by_bias[run, 0, unit] += grad[run, row, unit]
            for at in range(count):
                output, slope = lit[at], grad[run, row, lit[at]]
                for i in range(width):
                    by_inputs[run, row, i] += slope * own[output, i]
                    sums[output, i] += slope * max(inputs[run, row, i], np.float32(0))
            for i in range(width):
                by_inputs[run, row, i] *= np.float32(inputs[run, row, i] > 0)
        for i in range(width):
            for unit in range(units):
                by_weight[run, i, unit] = sums[unit, i]
    return by_inputs, by_weight, by_bias
