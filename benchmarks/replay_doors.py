"""Every other way into replay, beside its stock equivalent: `python -m benchmarks.replay_doors`."""

import argparse
import logging
import os
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

from benchmarks.replay_speed import ALPHA, BETA, cycle, transitions
from benchmarks.timing import against, compare, heading, line
from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer, RecencyWriter

BATCH = 64
FIRST_SAMPLE = """
import torch, tensordict, torchrl.data as data
{}
buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(99), sampler=Sampler(99, 1, 1))
rows = dict(observation=torch.rand(9, 4), action=torch.rand(9), reward=torch.rand(9))
buffer.extend(tensordict.TensorDict(rows, [9]))
buffer.update_priority(buffer.sample(4)["index"], torch.rand(4))
"""
STOCK = "from torchrl.data import PrioritizedSampler as Sampler"
OURS = "from rb_torchrl import RecencyPrioritizedSampler as Sampler"


def process_seconds(code, **environment):
    before = sum(os.times()[2:4])
    command = [sys.executable, "-c", code]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    return sum(os.times()[2:4]) - before


def start_up():
    heading("A new process, in CPU seconds", "", "ours", "stock")
    with TemporaryDirectory() as cache:
        for name, template in [
            ("import the sampler", "{}"),
            ("first sample, cold Numba cache", FIRST_SAMPLE),
            ("first sample, warm", FIRST_SAMPLE),
        ]:
            codes = (template.format(statement) for statement in (OURS, STOCK))
            line(name, *(f"{process_seconds(c, NUMBA_CACHE_DIR=cache):.1f}" for c in codes))
    help_code = "from rb_torchrl.cli import main; main(['--help'])"
    line("rb-torchrl --help", f"{process_seconds(help_code):.2f}", "")


def vectors(count):
    return transitions(count, None)


def pixels(count):
    rows = vectors(count).exclude("observation", ("next", "observation"))
    for key in ("pixels", ("next", "pixels")):
        rows[key] = torch.randint(256, (count, 84, 84, 4), dtype=torch.uint8)
    return rows


def pair(size, rows, storage=LazyTensorStorage, writers=(None, None), twin=False, **options):
    """A full stock buffer, and ours with the one line changed."""
    samplers = (
        PrioritizedSampler(size, ALPHA, BETA),
        RecencyPrioritizedSampler(size, ALPHA, BETA, **options),
    )
    kinds = TensorDictReplayBuffer, RecencyReplayBuffer if twin else TensorDictReplayBuffer
    buffers = [
        kind(storage=storage(size), sampler=sampler, writer=writer)
        for kind, sampler, writer in zip(kinds, samplers, writers, strict=True)
    ]
    for start in range(0, size, 5000):
        part = rows(min(5000, size - start))
        for buffer in buffers:
            buffer.extend(part.clone())
    return buffers


BY_REWARD = partial(TensorDictMaxValueWriter, rank_key=("next", "reward"))
# name: (the large size, the rows, options)
DOORS = {
    'similarity="auto"': (300_000, vectors, {}),
    '"exact"': (300_000, vectors, {"similarity": "exact"}),
    '"hashed"': (300_000, vectors, {"similarity": "hashed"}),
    '"none"': (300_000, vectors, {"similarity": "none"}),
    "a function": (300_000, vectors, {"similarity": lambda rows: rows["action"]}),
    '"cosine"': (30_000, vectors, {"similarity": "cosine"}),
    '"cosine", tau=0.03': (30_000, vectors, {"similarity": "cosine", "tau": 0.03}),
    "tau=0.03": (300_000, vectors, {"tau": 0.03}),
    "min_weight=0.1": (300_000, vectors, {"tau": 0.03, "min_weight": 0.1}),
    "RecencyWriter": (300_000, vectors, {"writers": (None, RecencyWriter)}),
    'evict="redundant"': (
        300_000,
        vectors,
        {"writers": (None, partial(RecencyWriter, evict="redundant"))},
    ),
    "TensorDictMaxValueWriter": (30_000, vectors, {"writers": (BY_REWARD, BY_REWARD)}),
    "LazyMemmapStorage": (300_000, vectors, {"storage": LazyMemmapStorage}),
    "ListStorage": (30_000, vectors, {"storage": ListStorage}),
    "84 x 84 x 4 pixels": (10_000, pixels, {}),
    "the same, RecencyReplayBuffer": (10_000, pixels, {"twin": True}),
}


def cycles():
    heading(f"Add + sample {BATCH} + update", "", "700 rows", "large", "its rows")
    for name, (large, rows, options) in DOORS.items():
        cells = []
        for size in (700, large):
            calls = [cycle(b, BATCH, rows(200)) for b in pair(size, rows, **options)]
            cells.append(against(*compare(*calls)))
        line(name, *cells, f"{large:,}")


def saving():
    heading("Saving and loading", "", "rows", "dumps", "loads")
    for twin, size in [(twin, size) for twin in (False, True) for size in (700, 100_000)]:
        buffers = pair(size, vectors, twin=twin)
        with TemporaryDirectory() as first, TemporaryDirectory() as second:
            saved = list(zip(buffers, (first, second), strict=True))
            dumps = compare(*(partial(buffer.dumps, path) for buffer, path in saved))
            loads = compare(*(partial(load, buffer, path) for buffer, path in saved))
        line(type(buffers[1]).__name__, f"{size:,}", against(*dumps), against(*loads))


def load(buffer, path):
    if type(buffer.sampler) is PrioritizedSampler:
        buffer.sampler._max_priority = None  # Or its second load raises.
    buffer.loads(path)


def main():
    parts = {"start": start_up, "cycles": cycles, "saving": saving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("Microseconds: ours / stock = how many times faster.")
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
