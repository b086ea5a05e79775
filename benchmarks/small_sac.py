"""Soft actor-critic (Haarnoja et al., 2018) in NumPy, small enough to learn quickly on one core."""

from itertools import pairwise

import numpy as np

HIDDEN, BATCH, STEP_SIZE, GAMMA, POLYAK = 64, 128, 2e-3, 0.98, 0.02
ZEROS = np.zeros((BATCH, HIDDEN), np.float32)  # Quicker to compare with than a single 0.


def _back(slope, weight):
    """The slope with respect to a layer's input. NumPy's product is slow for a single output."""
    return slope * weight.mT if slope.shape[-1] == 1 else slope @ weight.mT.copy()


class Networks:
    """Several ReLU networks of one shape, whose weights lie in one vector, with Adam."""

    def __init__(self, rng, count, *sizes):
        self.shapes = [(count, rows, b) for a, b in pairwise(sizes) for rows in (a, 1)]
        parts = [rng.uniform(-1, 1, s) / np.sqrt(s[1]) * (s[1] > 1) for s in self.shapes]
        self.weights = np.concatenate([part.ravel() for part in parts], dtype=np.float32)
        self.ends = np.cumsum([0] + [part.size for part in parts]).tolist()
        self.mean, self.square = np.zeros_like(self.weights), np.zeros_like(self.weights)
        self.steps = 0

    def layers(self, vector):
        spans = zip(pairwise(self.ends), self.shapes, strict=True)
        parts = [vector[start:stop].reshape(shape) for (start, stop), shape in spans]
        return list(zip(parts[::2], parts[1::2], strict=True))

    def forward(self, inputs, weights=None):
        """Every layer's input, and then the output."""
        values = [inputs[None]]
        for weight, bias in self.layers(self.weights if weights is None else weights):
            if len(values) > 1:
                np.maximum(values[-1], ZEROS[: len(inputs)], out=values[-1])
            values.append(values[-1] @ weight)
            values[-1] += bias
        return values

    def input_slope(self, values, slope):
        for i, (weight, _) in reversed(list(enumerate(self.layers(self.weights)))):
            slope = _back(slope, weight)
            if i:
                slope *= values[i] > 0
        return slope

    def descend(self, values, slope):
        """One step of Adam, given the slope of the loss with respect to the output."""
        parts, ones = [], np.ones((1, slope.shape[1]), np.float32)
        for i, (weight, _) in reversed(list(enumerate(self.layers(self.weights)))):
            parts += [(ones @ slope).ravel(), (values[i].mT @ slope).ravel()]
            if i:
                slope = _back(slope, weight)
                slope *= values[i] > 0
        gradient = np.concatenate(parts[::-1])
        self.steps += 1
        self.mean += 0.1 * (gradient + 1e-20 - self.mean)  # Denormal numbers would be slow.
        self.square += 0.001 * (gradient**2 + 1e-20 - self.square)
        size = STEP_SIZE * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        self.weights -= size * self.mean / (np.sqrt(self.square) + 1e-8)


class Agent:
    def __init__(self, seed, states, actions):
        self.rng, self.actions = np.random.default_rng(seed), actions
        self.actor = Networks(self.rng, 1, states, HIDDEN, HIDDEN, 2 * actions)
        self.critics = Networks(self.rng, 2, states + actions, HIDDEN, HIDDEN, 1)
        self.targets, self.log_temperature = self.critics.weights.copy(), -1.0

    def _sample(self, output):
        """Actions, their log densities, and how far noise moved them before they were squashed."""
        mean, log_spread = output[:, : self.actions], output[:, self.actions :].clip(-5, 2)
        noise = self.rng.standard_normal(mean.shape, np.float32)
        moved = noise * np.exp(log_spread)
        action = np.tanh(mean + moved)
        log = -0.5 * noise**2 - log_spread - 0.9189 - np.log(1 - action**2 + 1e-6)
        return action, log.sum(1), moved

    def act(self, state):
        return self._sample(self.actor.forward(state[None].astype(np.float32))[-1][0])[0][0]

    def learn(self, state, action, reward, after, terminated):
        temperature, count = float(np.exp(self.log_temperature)), len(state)
        next_action, next_log, _ = self._sample(self.actor.forward(after)[-1][0])
        next_values = self.critics.forward(np.hstack([after, next_action]), self.targets)[-1]
        target = reward + GAMMA * (next_values.min(0)[:, 0] - temperature * next_log) * ~terminated
        values = self.critics.forward(np.hstack([state, action]))
        self.critics.descend(values, (values[-1] - target[:, None]) / count)

        # The actor's loss is the temperature times the log density, less the smaller value.
        layers = self.actor.forward(state)
        chosen, log, moved = self._sample(layers[-1][0])
        values = self.critics.forward(np.hstack([state, chosen]))
        smaller = (values[-1] == values[-1].min(0)).astype(np.float32)
        value_slope = self.critics.input_slope(values, smaller).sum(0)[:, -self.actions :]
        mean_slope = 2 * temperature * chosen - value_slope * (1 - chosen**2)
        unclipped = abs(layers[-1][0, :, self.actions :] + 1.5) < 3.5
        slope = np.hstack([mean_slope, (mean_slope * moved - temperature) * unclipped])
        self.actor.descend(layers, slope[None] / count)

        # The temperature seeks an entropy of -1 for each action.
        self.log_temperature += STEP_SIZE * float(np.clip(log.mean() - self.actions, -1, 1))
        self.targets += POLYAK * (self.critics.weights - self.targets)
