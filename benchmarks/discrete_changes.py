"""False alarms, recall and restoring where states repeat: `python -m benchmarks.discrete_changes`.

States lie on a ring, and each of four actions has its own stride. Each state and action has a
normally distributed mean reward. Rows go to the default sampler in writes of 32, 250 or 1,000.
"""

import logging
from argparse import ArgumentParser
from collections.abc import Callable

import numpy as np
import torch
from scipy.stats import binomtest
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler

STRIDES = np.array([1, 2, -2, -1])
WRITES = (32, 250, 1000)
NOISES: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "normal rewards": lambda rng, n: rng.normal(size=n),
    "Cauchy rewards": lambda rng, n: rng.standard_cauchy(n),
    "a reward in 100": lambda rng, n: rng.random(n) < 0.01,
}


class Ring:
    def __init__(self, states: int, seed: int, capacity: int, noisy: bool) -> None:
        self.states, self.noisy, self.rng = states, noisy, np.random.default_rng([seed, states])
        self.means, self.write = self.rng.normal(size=(states, 4)), WRITES[seed % len(WRITES)]
        self.sampler = RecencyPrioritizedSampler(capacity, 0.6, 0.4)
        storage = LazyTensorStorage(capacity)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=self.sampler)

    def rows(self, count: int, change: str = "") -> TensorDict:
        """With noise, a move in five slips, and rewards have a standard deviation of 0.3."""
        rng = self.rng
        state, action = rng.integers(self.states, size=count), rng.integers(4, size=count)
        swapped = (change == "actions") | (change == "local") & (state < self.states // 5)
        move = np.where(swapped, 3 - action, action)
        move = np.where(rng.random(count) < 0.2 * self.noisy, rng.integers(4, size=count), move)
        reward = self.means[state, action] * (-1 if change == "rewards" else 1)
        reward = reward + 0.3 * self.noisy * rng.normal(size=count) - 100 * (change == "burst")
        outcome = {"observation": (state + STRIDES[move]) % self.states, "reward": reward[:, None]}
        return TensorDict({"observation": state, "action": action, "next": outcome}, [count])

    def run(self, count: int, change: str = "", write: int | None = None) -> np.ndarray:
        """Write rows, and give all rows' weights."""
        for part in self.rows(count, change).split(write or self.write):
            self.buffer.extend(part)
        return self.sampler.decay()[: len(self.buffer)].neg().exp().numpy()


def trial(states: int, noisy: bool, change: str, seed: int, old: int) -> dict[str, bool]:
    ring = Ring(states, seed, old + 40 * states + 5000, noisy)
    ring.run(old, write=1000)
    if change == "burst":
        ring.run(int(ring.rng.choice([16, 64, 500])), change)
        return {"burst undone": ring.run(2000)[:old].mean() > 0.9}
    if change == "local":
        weights = ring.run(2000 + 40 * states, change)[:old]
        inside = ring.buffer["observation"][:old].numpy() < states // 5
        return {
            "local: faded": weights[inside].mean() < 0.2,
            "local: rest kept": weights[~inside].mean() >= 0.5,
        }
    weights = ring.run(1000, change)
    found = weights[:old].sum() < weights.sum() / 5
    ring.run(2000, change)
    weights = ring.run(1500)
    back = weights[:old].mean() >= 0.5 and weights[old : old + 3000].mean() < 0.2
    return {f"{change}: found": found, f"{change}: return": back}


def share(successes: int, trials: int) -> str:
    low, high = binomtest(int(successes), trials).proportion_ci(method="wilson")
    return f"{successes} of {trials} [{low:.0%}, {high:.0%}]"


def changes(seeds: range, old: int) -> None:
    totals: dict[str, list[bool]] = {}
    for states in (5, 12, 50, 1000, 5000):
        for noisy in (False, True):
            results: dict[str, list[bool]] = {}
            for change in ("rewards", "actions", "local", "burst"):
                for seed in seeds:
                    for name, passed in trial(states, noisy, change, seed, old).items():
                        results.setdefault(name, []).append(passed)
            if not totals:
                print("| groups | noise |", " | ".join(results), "|\n" + "|---" * 9 + "|")
            cells = " | ".join(str(sum(passed)) for passed in results.values())
            print(f"| {4 * states:,} | {'yes' if noisy else 'no'} | {cells} |", flush=True)
            totals = {name: totals.get(name, []) + passed for name, passed in results.items()}
    print("| all | |", " | ".join(share(sum(t), len(t)) for t in totals.values()), "|")


def quiet(seeds: range, rows: int) -> None:
    print("| slippery moves, and | runs with a false alarm | least mean weight |\n|---|---|---|")
    for name, noise in NOISES.items():
        alarmed, least = [], 1.0
        for states in (5, 50, 1000):
            for seed in seeds:
                ring = Ring(states, seed, rows, noisy=True)
                data = ring.rows(rows)
                data["next", "reward"] = torch.from_numpy(noise(ring.rng, rows)[:, None]).float()
                for part in data.split(250):
                    ring.buffer.extend(part)
                alarmed.append(bool(ring.sampler.changes()))
                least = min(least, ring.sampler.decay().neg().exp().mean().item())
        print(f"| {name} | {share(sum(alarmed), len(alarmed))} | {least:.3f} |", flush=True)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.discrete_changes", description=__doc__)
    parser.add_argument("table", choices=("changes", "quiet"))
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 106), metavar=("FIRST", "STOP"))
    parser.add_argument("--rows", type=int, default=50_000, help="rows with no change")
    arguments = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    (changes if arguments.table == "changes" else quiet)(range(*arguments.seeds), arguments.rows)


if __name__ == "__main__":
    main()
