"""One random stream for each run of a population, advanced together in one call."""

from collections.abc import Sequence

import numpy as np

from rb_torchrl.jit import kernel

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which each input bit moves every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def unit_interval(bits: np.uint64) -> np.float64:
    """The number in [0, 1) that the top 53 bits spell."""
    return np.float64(bits >> np.uint64(11)) * 2.0**-53


@kernel
def _fill(state: np.ndarray, runs: np.ndarray, numbers: np.ndarray) -> None:
    for row, run in enumerate(runs):
        bits = np.uint64(state[run])
        for column in range(numbers.shape[1]):
            bits += GOLDEN
            numbers[row, column] = unit_interval(mix(bits))
        state[run] = np.int64(bits)


class Streams:
    """What a run draws depends on its seed, the purpose and its own earlier draws alone.

    `state`, one int64 for each run, is all there is to save.
    """

    def __init__(self, seeds: Sequence[int], purpose: str) -> None:
        sequences = [np.random.SeedSequence([seed, *purpose.encode()]) for seed in seeds]
        self.state = np.concatenate([s.generate_state(1, np.uint64) for s in sequences]).view(
            np.int64
        )

    def uniform(self, runs: np.ndarray, count: int) -> np.ndarray:
        """The next `count` numbers in [0, 1) of each of `runs`: float64, [len(runs), count]."""
        _fill(self.state, runs, numbers := np.empty((len(runs), count)))
        return numbers
