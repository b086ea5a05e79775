"""A recurrent DQN on a task that needs memory and changes: `python -m benchmarks.memory_task`.

A cue names one of four rooms and disappears. At the end of a corridor the agent picks a door, and
is paid if it leads to that room. Partway through a run, the doors or the cues change their rooms.
`docs/results.md` has the method. Each run is saved as it ends, so the command can be resumed.
"""

import json
import logging
from argparse import ArgumentParser
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from tqdm import tqdm

from rb_torchrl import RecencyPrioritizedSliceSampler
from rb_torchrl.studies.statistics import interval, ratio_of_means

ROOMS, STEPS = 4, 5
# An observation is one of the cues, then of the places in the corridor, then of the rooms.
FIRST_ROOM = ROOMS + STEPS - 1
SIGHTS = FIRST_ROOM + ROOMS

# In a round the agent plays some episodes, and then makes some updates on slices.
EPISODES, UPDATES, SLICES = 16, 4, 32
BEFORE, AFTER = 50, 75  # rounds before and after the change
HIDDEN, GAMMA, TARGET_RATE = 32, 0.9, 0.1
EPSILON, ANNEALING = 0.25, 25  # Exploration falls from 1, by 1 / ANNEALING a round, to EPSILON.
HELD = 3  # The agent has recovered once it is right about every cue for this many rounds.

RATES = (0.01, 0.03, 0.1)
TUNING_SEEDS, REPORTED_SEEDS = range(100, 103), range(10)
EVERYTHING, SHORT = (BEFORE + AFTER) * EPISODES * STEPS, 1000
OLD_ROWS = BEFORE * EPISODES * STEPS


class Condition(NamedTuple):
    sampler: str
    capacity: int
    change: str = "doors"
    remembers: bool = True


SAMPLERS = {
    "uniform": "`SliceSampler`",
    "prioritized": "`PrioritizedSliceSampler`",
    "recency": "ours",
}
# The two changes give the same rewards, so they differ only for a sampler that reads the rooms.
CONDITIONS = [
    Condition(sampler, capacity, change)
    for capacity in (EVERYTHING, SHORT)
    for sampler in SAMPLERS
    for change in (("doors", "cues") if sampler == "recency" else ("doors",))
] + [Condition("uniform", SHORT, remembers=False)]


def walk(cues: torch.Tensor) -> torch.Tensor:
    """What the agent sees in each cue's episode, up to the doors. No action alters it."""
    corridor = torch.arange(ROOMS, FIRST_ROOM).expand(len(cues), -1)
    return torch.cat([cues[:, None], corridor], dim=1)


def play(cues: torch.Tensor, actions: torch.Tensor, change: str | None) -> TensorDict:
    """The episodes, of shape `[cues, STEPS]`. After either change, the same doors pay."""
    room = (actions[:, -1] + int(change == "doors")) % ROOMS
    named = (cues - int(change == "cues")) % ROOMS
    seen = torch.cat([walk(cues), FIRST_ROOM + room[:, None]], dim=1)
    done = (torch.arange(STEPS) == STEPS - 1).expand(len(cues), -1)
    reward = (done & (room == named)[:, None]).float()
    outcome = {"observation": seen[:, 1:], "reward": reward[..., None], "done": done[..., None]}
    return TensorDict(
        observation=seen[:, :-1],
        action=actions,
        next=outcome,
        batch_size=actions.shape,
    )


class QNetwork(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers = remembers
        self.embed = nn.Embedding(SIGHTS, HIDDEN)
        self.gru = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, ROOMS)

    def forward(self, seen: torch.Tensor) -> torch.Tensor:
        sequences = seen if self.remembers else seen.reshape(-1, 1)
        return self.head(self.gru(self.embed(sequences))[0]).view(*seen.shape, ROOMS)


def make_buffer(name: str, capacity: int) -> TensorDictReplayBuffer:
    slices = {"slice_len": STEPS, "end_key": ("next", "done"), "cache_values": True}
    if name == "uniform":
        sampler = SliceSampler(**slices)
    elif name == "prioritized":
        sampler = PrioritizedSliceSampler(capacity, 0.6, 0.4, **slices)
    else:
        sampler = RecencyPrioritizedSliceSampler(capacity, 0.6, 0.4, **slices)
    storage = LazyTensorStorage(capacity)
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=SLICES * STEPS)


def td_errors(batch: TensorDict, network: QNetwork, target: QNetwork) -> torch.Tensor:
    """One-step errors, of shape `[SLICES, STEPS]`. A slice is a whole episode."""
    seen, action = batch["observation"].view(-1, STEPS), batch["action"].view(-1, STEPS, 1)
    with torch.no_grad():
        later = nn.functional.pad(target(seen).amax(-1)[:, 1:], (0, 1))
    value = network(seen).gather(-1, action).squeeze(-1)
    return batch["next", "reward"].view(-1, STEPS) + GAMMA * later - value


def learn(
    buffer: TensorDictReplayBuffer,
    network: QNetwork,
    target: QNetwork,
    optimizer: torch.optim.Optimizer,
) -> None:
    batch = buffer.sample()
    errors = td_errors(batch, network, target)
    loss = (batch.get("priority_weight", 1.0) * errors.flatten().square()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for old, new in zip(target.parameters(), network.parameters(), strict=True):
            old.lerp_(new, TARGET_RATE)
    if "priority_weight" in batch:
        # A slice is drawn by its first row's priority, so every row gets the slice's largest.
        largest = errors.detach().abs().amax(1).repeat_interleave(STEPS)
        buffer.update_priority(batch["index"].flatten(), largest)


def train(condition: Condition, rate: float, seed: int) -> dict:
    """For each round, the share of cues that the greedy policy gets right; and the changes."""
    torch.manual_seed(seed)
    np.random.seed(seed)  # TorchRL's prioritized sampler draws from NumPy.
    world = torch.Generator().manual_seed(seed)
    network = QNetwork(remembers=condition.remembers)
    target = deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    buffer = make_buffer(condition.sampler, condition.capacity)
    every_cue, success = torch.arange(ROOMS), []

    for played in range(BEFORE + AFTER):
        change = condition.change if played >= BEFORE else None
        with torch.no_grad():
            greedy = network(walk(every_cue)).argmax(-1)
        success.append(play(every_cue, greedy, change)["next", "reward"].sum().item() / ROOMS)

        cues = torch.randint(ROOMS, (EPISODES,), generator=world)
        guesses = torch.randint(ROOMS, (EPISODES, STEPS), generator=world)
        epsilon = max(EPSILON, 1 - played / ANNEALING)
        explores = torch.rand(EPISODES, STEPS, generator=world) < epsilon
        buffer.extend(play(cues, guesses.where(explores, greedy[cues]), change).reshape(-1))
        for _ in range(UPDATES):
            learn(buffer, network, target, optimizer)

    changes = buffer.sampler.changes() if hasattr(buffer.sampler, "changes") else []
    return {"success": success, "changes": [change._asdict() for change in changes]}


def saved_run(folder: Path, condition: Condition, rate: float, seed: int) -> dict:
    path = folder / ("-".join(map(str, (*condition, rate, seed))) + ".json")
    if not path.exists():
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(train(condition, rate, seed)))
        partial.replace(path)
    return json.loads(path.read_text())


def episodes_lost(run: dict) -> float:
    """The episodes after the change that the greedy policy is expected to fail."""
    return EPISODES * (AFTER - sum(run["success"][BEFORE:]))


def episodes_to_recover(run: dict) -> int:
    """A run that never recovers counts all the episodes after the change."""
    after = run["success"][BEFORE:]
    held = (start for start in range(AFTER) if sum(after[start : start + HELD]) == HELD)
    return EPISODES * next(held, AFTER)


def tuned_runs(folder: Path, condition: Condition) -> tuple[float, list[dict]]:
    """The learning rate that does best on the tuning seeds, and its runs on the others."""

    def success(rate: float) -> float:
        # Over the whole run, as an agent that learned nothing has little to lose from a change.
        return sum(sum(saved_run(folder, condition, rate, s)["success"]) for s in TUNING_SEEDS)

    rate = max(RATES, key=success)
    return rate, [saved_run(folder, condition, rate, seed) for seed in REPORTED_SEEDS]


def with_interval(*samples: list[float], digits: int = 0, **options: Any) -> str:
    mean, low, high = interval(*map(np.array, samples), **options)
    return f"{mean:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def label(condition: Condition) -> str:
    change = f", the {condition.change} change" if condition.sampler == "recency" else ""
    return SAMPLERS[condition.sampler] + change + ("" if condition.remembers else ", no memory")


def report(results: dict[Condition, tuple[float, list[dict]]]) -> None:
    print(
        "| capacity | sampler | rate | right before | episodes lost | as a share of prioritized "
        "| episodes to recover | recovered |\n" + "|---" * 8 + "|"
    )
    for condition, (rate, runs) in results.items():
        lost, waits = list(map(episodes_lost, runs)), list(map(episodes_to_recover, runs))
        rival = Condition("prioritized", condition.capacity)
        rivals_lost = list(map(episodes_lost, results[rival][1]))
        share = with_interval(lost, rivals_lost, digits=2, statistic=ratio_of_means)
        cells = (
            f"{condition.capacity:,}",
            label(condition),
            rate,
            f"{np.mean([run['success'][BEFORE - HELD : BEFORE] for run in runs]):.0%}",
            with_interval(lost),
            "1" if condition == rival else share,
            with_interval(waits),
            f"{sum(wait < EPISODES * AFTER for wait in waits)} of {len(runs)}",
        )
        print("|", " | ".join(map(str, cells)), "|")

    for condition, (_, runs) in results.items():
        if condition.sampler == "recency" and condition.capacity == EVERYTHING:
            found = [run["changes"] for run in runs]
            early = sum(any(c["found"] <= OLD_ROWS for c in changes) for changes in found)
            restored = np.mean([sum(c["restored"] for c in changes) for changes in found])
            print(
                f"\n{label(condition)}: {early} of {len(runs)} runs raised an alarm before the "
                f"change, and a run restored {restored:,.0f} rows on average."
            )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("logs/memory_task"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    report({condition: tuned_runs(folder, condition) for condition in tqdm(CONDITIONS)})


if __name__ == "__main__":
    main()
