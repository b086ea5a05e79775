"""The gradients of `benchmarks.small_sac` in Numba, with a weight and a TD error for each row.

Inside the kernels a batch has one column for each transition, so that loops run along memory.
"""

import math
from functools import partial

import numpy as np

from benchmarks import small_sac
from benchmarks.small_sac import GAMMA, HIDDEN, POLYAK, STEP_SIZE
from rb_torchrl import jit

LEAST_LOG_SPREAD, MOST_LOG_SPREAD = -5, 2
kernel, single = partial(jit.kernel, fastmath={"reassoc", "contract", "nsz"}), np.float32


@kernel
def _layers(vector, network, inputs, outputs):
    """One network's matrices and biases, as views of the vector that holds several networks."""
    shapes = (inputs, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, outputs)
    count, start, layers = len(vector) // sum([(a + 1) * b for a, b in shapes]), 0, []
    for a, b in shapes:
        matrix = vector[start + network * a * b :][: a * b].reshape(a, b)
        layers.append((matrix, vector[start + (count * a + network) * b :][:b]))
        start += count * (a + 1) * b
    return layers


@kernel
def _forward(weights, network, inputs, outputs):
    """Every layer's input, and then the output."""
    values = [inputs]
    for matrix, bias in _layers(weights, network, len(inputs), outputs):
        above, floor = matrix.T @ values[-1], single(0 if len(values) < 3 else -np.inf)
        for unit in range(len(above)):
            sums, offset = above[unit], bias[unit]
            for row in range(len(sums)):
                sums[row] = floor if sums[row] + offset < floor else sums[row] + offset
        values.append(above)
    return values


@kernel
def _backward(weights, network, values, slope):
    """The loss's slope at each layer's output before its ReLU, given that at the last."""
    layers, slopes = _layers(weights, network, len(values[0]), len(slope)), [slope]
    for depth in (2, 1):
        below = layers[depth][0] @ slopes[0]
        flat, active = below.ravel(), values[depth].ravel()
        for i in range(len(flat)):
            flat[i] *= single(active[i] > 0)
        slopes.insert(0, below)
    return slopes


@kernel
def _fill_gradient(gradient, weights, network, values, slope):
    slopes = _backward(weights, network, values, slope)
    for depth, (matrix, bias) in enumerate(_layers(gradient, network, len(values[0]), len(slope))):
        np.dot(values[depth], slopes[depth].T, matrix)
        np.dot(slopes[depth], np.ones(slope.shape[1], single), bias)


@kernel
def _sample(actor, states, noise):
    """The actor's layers, its actions below their states, and the actions' log densities."""
    rows, actions = noise.shape
    values = _forward(actor, 0, states, 2 * actions)
    outputs, log = values[-1], np.zeros(rows, single)
    chosen = np.empty((actions, rows), single)
    for i in range(actions):
        for row in range(rows):
            log_spread = single(
                min(max(outputs[actions + i, row], LEAST_LOG_SPREAD), MOST_LOG_SPREAD)
            )
            raw = outputs[i, row] + noise[row, i] * np.exp(log_spread)
            action = chosen[i, row] = 1 - 2 / (np.exp(raw + raw) + 1)  # tanh, but quicker
            log[row] -= noise[row, i] ** 2 / 2 + log_spread + 0.9189
            log[row] -= np.log(single(1 - action**2 + 1e-6))
    return values, _stacked(states, chosen), log


@kernel
def _stacked(top, bottom):
    both = np.empty((len(top) + len(bottom), top.shape[1]), single)
    for i in range(len(both)):
        for row in range(top.shape[1]):
            both[i, row] = top[i, row] if i < len(top) else bottom[i - len(top), row]
    return both


@kernel
def _act(actor, state, noise):
    return _sample(actor, state.astype(single).reshape(-1, 1), noise)[1][len(state) :, 0]


@kernel
def _critic_gradient(actor, critics, targets, temperature, batch, shares, noise):
    state, action, reward, after, terminated = batch
    _, inputs, log = _sample(actor, after.T.copy(), noise)
    later = np.minimum(_forward(targets, 0, inputs, 1)[-1], _forward(targets, 1, inputs, 1)[-1])
    target = (reward + GAMMA * (later[0] - temperature * log) * ~terminated).astype(single)
    gradient, largest = np.empty_like(critics), np.zeros_like(target)
    inputs = _stacked(state.T, action.T)
    for network in range(2):
        values = _forward(critics, network, inputs, 1)
        errors = values[-1][0] - target
        _fill_gradient(gradient, critics, network, values, (errors * shares).reshape(1, -1))
        largest = np.maximum(largest, np.abs(errors))
    return gradient, largest


@kernel
def _actor_gradient(actor, critics, temperature, state, shares, noise):
    rows, actions = noise.shape
    layers, inputs, log = _sample(actor, state.T.copy(), noise)
    values = [_forward(critics, network, inputs, 1) for network in range(2)]
    smaller, value_slope = values[0][-1] <= values[1][-1], np.zeros((actions, rows), single)
    for network in range(2):
        slope = _backward(critics, network, values[network], (smaller != network).astype(single))[0]
        value_slope += _layers(critics, network, len(inputs), 1)[0][0][-actions:] @ slope
    slope, gradient = np.zeros((2 * actions, rows), single), np.empty_like(actor)
    for i in range(actions):
        for row in range(rows):
            action, log_spread = inputs[i - actions, row], layers[-1][actions + i, row]
            of_mean = 2 * temperature * action - value_slope[i, row] * (1 - action**2)
            slope[i, row] = of_mean * shares[row]
            if LEAST_LOG_SPREAD < log_spread < MOST_LOG_SPREAD:
                moved = noise[row, i] * np.exp(log_spread)
                slope[actions + i, row] = (of_mean * moved - temperature) * shares[row]
    _fill_gradient(gradient, actor, 0, layers, slope)
    return gradient, log @ shares


@kernel
def adam(weights, gradient, mean, square, steps):
    size = single(STEP_SIZE * (1 - 0.999 ** float(steps)) ** 0.5 / (1 - 0.9 ** float(steps)))
    for i in range(len(weights)):
        # The tiny terms keep out denormal numbers, which would be slow.
        mean[i] += single(0.1) * (gradient[i] - mean[i]) + single(1e-21)
        square[i] += single(0.001) * (gradient[i] * gradient[i] - square[i]) + single(1e-23)
        weights[i] -= size * mean[i] / (np.sqrt(square[i]) + single(1e-8))


class Agent(small_sac.Agent):
    """A `batch` is state, action, reward, after and terminated. Its rows' `shares` add up to 1."""

    def _noise(self, rows):
        return self.rng.standard_normal((rows, self.actions), single)

    def act(self, state):
        return _act(self.actor.weights, state, self._noise(1))

    def critic_gradient(self, batch, shares):
        """That of half the squared TD errors, and each row's larger absolute error."""
        networks = self.actor.weights, self.critics.weights, self.targets
        temperature = math.exp(self.log_temperature)
        return _critic_gradient(*networks, temperature, batch, shares, self._noise(len(shares)))

    def actor_gradient(self, state, shares):
        """That of the temperature times the log density, less the smaller value.

        Also the gradient for the log of the temperature, which seeks an entropy of -1 an action.
        """
        networks, noise = (self.actor.weights, self.critics.weights), self._noise(len(shares))
        temperature = math.exp(self.log_temperature)
        gradient, log = _actor_gradient(*networks, temperature, state, shares, noise)
        return gradient, self.actions - log

    def follow(self):
        """Move the target networks toward the critics."""
        self.targets += POLYAK * (self.critics.weights - self.targets)
