"""The epsilon-greedy policy."""

import numpy as np

from rb_torchrl.jit import kernel

# Where no reward is met, values decay until Adam's updates underflow, near 1e-33. What is left of
# their order would then send the agent the same way for ever, so such differences are ties.
TIE = 1e-20


@kernel
def epsilon_greedy(values: np.ndarray, epsilon: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """Actions [runs, rows] for `values` [runs, rows, actions], with ties broken at random.

    `epsilon` and `chance`, which is uniform in [0, 1), are [runs, rows]. One number is enough:
    given the side of epsilon that it falls on, it is still uniform on that side.
    """
    runs, rows, count = values.shape
    actions = np.zeros((runs, rows), np.int64)
    for run, row in np.ndindex(runs, rows):
        value, limit, number = values[run, row], epsilon[run, row], chance[run, row]
        if number < limit:
            actions[run, row] = min(int(number / limit * count), count - 1)
            continue
        best, ties = value.max() - TIE, 0
        for action in range(count):
            ties += value[action] >= best
        skip = int((number - limit) / (1 - limit) * ties)
        for action in range(count):
            if value[action] >= best and skip >= 0:
                actions[run, row] = action
                skip -= 1
    return actions


@kernel
def epsilon_schedule(ended: np.ndarray, schedules: np.ndarray) -> np.ndarray:
    """Epsilon in each run's present episode and in its next one, [runs, 2].

    A run's row of `schedules` is its first epsilon, the factor after each episode, and the floor.
    """
    epsilon = np.empty((len(ended), 2))
    for run, ahead in np.ndindex(len(ended), 2):
        start, decay, floor = schedules[run]
        epsilon[run, ahead] = max(start * decay ** (ended[run] + ahead), floor)
    return epsilon
