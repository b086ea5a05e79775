"""Networks whose input is the index of a one-hot vector, without the multiplications by zero.

On the CPU these are compiled loops: at the paper's sizes a torch call costs more than its work.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor


def linear(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`one_hot(states) @ weight + bias` for `states` [runs, rows]."""
    if states.is_cpu:
        return _Linear.apply(states.numpy(), weight, bias)
    return weight.gather(1, states.unsqueeze(2).expand(-1, -1, weight.shape[2])) + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
        context.states, context.inputs = states, weight.shape[1]
        return torch.from_numpy(_look_up(states, weight.numpy(), bias.numpy()))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        weight, bias = _sum_by_state(context.states, grad.numpy(), context.inputs)
        return None, torch.from_numpy(weight), torch.from_numpy(bias)


@njit(cache=True)
def values(states: np.ndarray, weights: tuple[np.ndarray, ...]) -> np.ndarray:
    """The whole network's output, for passes that need no gradient."""
    outputs = _look_up(states, weights[0], weights[1])
    for layer in range(2, len(weights), 2):
        outputs = _linear_of_relu(outputs, weights[layer], weights[layer + 1])
    return outputs


@njit(cache=True)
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


@njit(cache=True)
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


@njit(cache=True, fastmath={"contract"})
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
