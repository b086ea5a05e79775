"""Every interface on a small and a large input, beside its stock counterpart.

    python -m benchmarks.interface_speed [--only cosine loads]

A step is an add, a draw of 64 rows and, against a prioritized sampler, an update. A sampler is in
TorchRL's own buffer unless its line says otherwise. `study_speed.py` times sweeps and reports.
"""

import argparse
import itertools
import logging
import os
import subprocess
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import Trainer
from tensordict.nn import TensorDictModule
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

from benchmarks import fit_speed, off_policy_speed, slice_speed
from benchmarks.replay_speed import ALPHA, BETA, add_and_sample, cycle, transitions
from benchmarks.stock_agent import StockAgent
from benchmarks.timing import against, compare, heading, line
from rb_torchrl import (
    RecencyPrioritizedSampler,
    RecencyPrioritizedSliceSampler,
    RecencyReplayBuffer,
    RecencyWriter,
    SarsaModule,
    rivals,
)
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.agent.config import TRAINER_DEFAULTS, build_module, load_config, quiet_lightning
from rb_torchrl.envs import BlockingMaze

# Each case below takes a size, and gives the stock microseconds and ours.

BATCH = 64


def vectors(count):
    return transitions(count, None)


def pixels(count):
    rows = vectors(count).exclude("observation", ("next", "observation"))
    for key in ("pixels", ("next", "pixels")):
        rows[key] = torch.randint(256, (count, 84, 84, 4), dtype=torch.uint8)
    return rows


def pair(
    size,
    rows=vectors,
    storage=LazyTensorStorage,
    writers=(None, None),
    buffer=TensorDictReplayBuffer,
    uniform=False,
    rival=None,
    **options,
):
    """A full stock buffer, and ours with the same rows."""
    options = {"alpha": ALPHA, "beta": BETA} | options
    samplers = (
        RandomSampler() if uniform else PrioritizedSampler(size, ALPHA, BETA),
        rival(size) if rival else RecencyPrioritizedSampler(size, **options),
    )
    kinds = TensorDictReplayBuffer, buffer
    buffers = [
        kind(storage=storage(size), sampler=sampler, writer=writer)
        for kind, sampler, writer in zip(kinds, samplers, writers, strict=True)
    ]
    for start in range(0, size, 5000):
        part = rows(min(5000, size - start))
        for each in buffers:
            each.extend(part.clone())
    return buffers


def step(size, rows=vectors, uniform=False, **options):
    call, buffers = (
        add_and_sample if uniform else cycle,
        pair(size, rows, uniform=uniform, **options),
    )
    return compare(*(call(buffer, BATCH, rows(200)) for buffer in buffers), rounds=5)


def late_step(size, **options):
    """The mean of 256 steps, after 1,024. Short rounds would miss the rare slow ones."""

    def many(call):
        return lambda: [call() for _ in range(256)]

    calls = (many(cycle(buffer, BATCH, vectors(2000))) for buffer in pair(size, **options))
    return [time / 256 for time in compare(*calls, rounds=3)]


def extend(size, **options):
    def call(buffer):
        parts = itertools.cycle(vectors(30 * size).split(size))
        return lambda: buffer.extend(next(parts))

    return compare(*map(call, pair(300_000, **options)))


def slices(size, buffer=TensorDictReplayBuffer):
    rows = slice_speed.episodes(size + 800, 100).split([size, 800])
    stock = (
        PrioritizedSliceSampler(size, ALPHA, BETA, slice_len=4, **settings)
        for settings in slice_speed.STOCK_SETTINGS
    )
    own = RecencyPrioritizedSliceSampler(size, ALPHA, BETA, slice_len=4)
    calls = [slice_speed.cycle(sampler, *rows) for sampler in stock]
    *theirs, ours = compare(*calls, slice_speed.cycle(own, *rows, buffer))
    return min(theirs), ours


def dumps(buffer, path):
    buffer.dumps(path)


def loads(buffer, path):
    if type(buffer.sampler) is PrioritizedSampler:
        buffer.sampler._max_priority = None  # Or its second load raises.
    buffer.loads(path)


def saving(call, size, **options):
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        saved = list(zip(pair(size, **options), (first, second), strict=True))
        for buffer, path in saved:
            buffer.dumps(path)
        return compare(*(partial(call, *each) for each in saved))


def sarsa(runs):
    fit_speed.time_stock("blocking_maze", 10)  # Lazy imports and compilation come first.
    fit_speed.time_ours("blocking_maze", min(runs, 2), 1)
    theirs = fit_speed.time_stock("blocking_maze", 500)
    return 1e6 / theirs.rate, 1e6 / fit_speed.time_ours("blocking_maze", runs, 4).rate


def off_policy(batch):
    config = load_config("cartpole_dqn", overrides={"model.batch_size": batch})
    cases = partial(off_policy_speed.plain_script, prioritized=True), off_policy_speed.ours
    with quiet_lightning(), fast_arithmetic():
        for case in cases:
            case(config, 32, 300)
        return [1e6 / case(config, 640, 1000) for case in cases]


def play(episodes):
    """Load a checkpoint, and play its greedy policy for episodes of 50 steps."""
    overrides = {"model.env.max_steps": 50}
    module = build_module(load_config("blocking_maze", overrides=overrides))
    with TemporaryDirectory() as folder, quiet_lightning(), fast_arithmetic():
        paths = Path(folder, "stock.ckpt"), Path(folder, "ours.ckpt")
        for agent, path in zip((StockAgent(BlockingMaze(), 50), module), paths, strict=True):
            options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
            trainer = Trainer(**TRAINER_DEFAULTS | options, enable_progress_bar=False)
            trainer.fit(agent)
            trainer.save_checkpoint(path)

        @torch.no_grad()
        def theirs():
            agent = StockAgent.load_from_checkpoint(paths[0], env=BlockingMaze(), steps=0)
            policy = TensorDictModule(lambda x: agent.q(x).argmax(), ["observation"], ["action"])
            for _ in range(episodes):
                assert len(agent.env.rollout(50, policy)) == 50

        def ours():
            steps, _ = SarsaModule.load_from_checkpoint(paths[1]).score(episodes)
            assert (steps == 50).all()

        return compare(theirs, ours, rounds=3)


FIRST_SAMPLE = """
import torch, tensordict, torchrl.data as data
from {} as Sampler
buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(99), sampler=Sampler(99, 1, 1))
rows = dict(observation=torch.rand(9, 4), action=torch.rand(9), reward=torch.rand(9))
buffer.extend(tensordict.TensorDict(rows, [9]))
buffer.update_priority(buffer.sample(4)["index"], torch.rand(4))
"""


def first_sample(sampler, **environment):
    before, command = sum(os.times()[2:4]), [sys.executable, "-c", FIRST_SAMPLE.format(sampler)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    return 1e6 * (sum(os.times()[2:4]) - before)


@cache
def start_ups():
    with TemporaryDirectory() as folder:
        ours = partial(first_sample, "rb_torchrl import RecencyPrioritizedSampler")
        times = {state: ours(NUMBA_CACHE_DIR=folder) for state in ("cold", "warm")}
    return times | {"stock": first_sample("torchrl.data import PrioritizedSampler")}


def start_up(state):
    return start_ups()["stock"], start_ups()[state]


ROWS, FEWER_ROWS = (700, 300_000), (700, 30_000)
OWN, UNIFORM = {"buffer": RecencyReplayBuffer}, {"uniform": True}
COSINE = {"similarity": "cosine", "tau": 0.03}
BY_REWARD = partial(TensorDictMaxValueWriter, rank_key=("next", "reward"))
REDUNDANT = partial(RecencyWriter, evict="redundant")
# (title, what the two sizes count): {line: (case, its sizes, its options)}
TABLES = {
    ("A step, against PrioritizedSampler", "rows"): {
        "the default": (step, ROWS, {}),
        "the default, RecencyReplayBuffer": (step, ROWS, OWN),
        "tau=0.03": (step, ROWS, {"tau": 0.03}),
        'tau=0.03, "exact"': (step, ROWS, {"tau": 0.03, "similarity": "exact"}),
        'tau=0.03, "none"': (step, ROWS, {"tau": 0.03, "similarity": "none"}),
        'tau=0.03, "cosine", just filled': (step, FEWER_ROWS, COSINE),
        'tau=0.03, "cosine", later': (late_step, (30_000, 200_000), COSINE),
        'tau=0.03, "cosine", later, RecencyReplayBuffer': (late_step, FEWER_ROWS, COSINE | OWN),
        "tau=0.03, min_weight=0.1": (step, ROWS, {"tau": 0.03, "min_weight": 0.1}),
        "a similarity function": (step, ROWS, {"similarity": lambda rows: rows["action"]}),
        "RecencyWriter": (step, ROWS, {"writers": (None, RecencyWriter)}),
        'evict="redundant"': (step, ROWS, {"writers": (None, REDUNDANT)}),
        "TensorDictMaxValueWriter": (step, FEWER_ROWS, {"writers": (BY_REWARD, BY_REWARD)}),
        "LazyMemmapStorage": (step, ROWS, {"storage": LazyMemmapStorage}),
        "ListStorage": (step, FEWER_ROWS, {"storage": ListStorage}),
        "84 x 84 x 4 pixels": (step, (700, 5000), {"rows": pixels}),
        "pixels, RecencyReplayBuffer": (step, (700, 5000), {"rows": pixels} | OWN),
        "CuriousSampler": (step, ROWS, {"rival": rivals.CuriousSampler}),
    },
    ("A step, against RandomSampler", "rows"): {
        "alpha=0": (step, ROWS, UNIFORM | {"alpha": 0}),
        "alpha=0, RecencyReplayBuffer": (step, ROWS, UNIFORM | OWN | {"alpha": 0}),
        "UniformSampler": (step, ROWS, UNIFORM | {"rival": rivals.UniformSampler}),
        "CombinedSampler": (step, ROWS, UNIFORM | {"rival": rivals.CombinedSampler}),
        "GeometricSampler": (step, ROWS, UNIFORM | {"rival": rivals.GeometricSampler}),
        "GeometricSampler, RecencyReplayBuffer": (
            step,
            ROWS,
            UNIFORM | OWN | {"rival": rivals.GeometricSampler},
        ),
    },
    ("A step with slices, against PrioritizedSliceSampler", "rows"): {
        "slices": (slices, FEWER_ROWS, {}),
    },
    ("Extend, against PrioritizedSampler", "rows a write"): {
        "extend": (extend, (100, 10_000), {}),
        "extend, RecencyReplayBuffer": (extend, (100, 10_000), OWN),
    },
    ("Saving and loading, against PrioritizedSampler", "rows"): {
        "dumps": (partial(saving, dumps), (700, 100_000), {}),
        "dumps, RecencyReplayBuffer": (partial(saving, dumps), (700, 100_000), OWN),
        "loads": (partial(saving, loads), (700, 100_000), {}),
        "loads, RecencyReplayBuffer": (partial(saving, loads), (700, 100_000), OWN),
    },
    ("Agents, against the same from stock parts", "runs, batch size or episodes"): {
        "SarsaModule, a step": (sarsa, (1, 16), {}),
        "OffPolicyModule, a step of DQN": (off_policy, (32, 1024), {}),
        "play, without a GIF": (play, (1, 10), {}),
    },
    ("A new process, against PrioritizedSampler", "Numba's cache"): {
        "import, and the first sample": (start_up, ("warm", "cold"), {}),
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="the lines with one of these texts")
    only = parser.parse_args().only
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    print("Microseconds of CPU time: ours / stock = how many times faster.")
    for (title, counted), lines in TABLES.items():
        if names := [name for name in lines if any(text in name for text in only)]:
            heading(title, "", counted, "small", "large")
        for name in names:
            case, sizes, options = lines[name]
            torch.manual_seed(0)
            cells = [against(*case(size, **options)) for size in sizes]
            labels = (size if isinstance(size, str) else f"{size:,}" for size in sizes)
            line(name, "; ".join(labels), *cells)


if __name__ == "__main__":
    main()
