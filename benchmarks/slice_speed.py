"""A write, a draw of slices and an update, beside TorchRL's: `python -m benchmarks.slice_speed`.

TorchRL's samplers are timed with episodes by id and by flag, each with and without `cache_values`,
and the fastest counts. `SliceSampler` keeps no priorities, so it makes no update.
"""

import argparse
import itertools
import logging
import warnings

import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)

from benchmarks.replay_speed import ALPHA, BETA, transitions
from benchmarks.timing import against, compare, heading, line
from rb_torchrl import RecencyPrioritizedSliceSampler, RecencyReplayBuffer

WRITTEN, SLICES = 8, 16
# (rows an episode, rows a slice)
SHAPES = ((20, 4), (100, 32), (1000, 4), (1000, 64))
STOCK_SETTINGS = [
    {"cache_values": cache} | key
    for cache in (False, True)
    for key in ({"traj_key": "episode"}, {"end_key": ("next", "done")})
]


def episodes(count, length):
    rows, time = transitions(count, None), torch.arange(count)
    rows["episode"], rows["next", "done"] = time // length, (time % length == length - 1)[:, None]
    return rows


def cycle(sampler, stored, new, kind=TensorDictReplayBuffer):
    buffer = kind(storage=LazyTensorStorage(len(stored)), sampler=sampler)
    for part in stored.split(100_000):
        buffer.extend(part.clone())
    size, parts = SLICES * sampler.slice_len, itertools.cycle(new.clone().split(WRITTEN))
    priority = torch.rand(size)

    def call():
        buffer.extend(next(parts))
        buffer.update_tensordict_priority(buffer.sample(size).set("td_error", priority))

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tau", type=float, help='a fixed tau, in place of "auto"')
    options = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tau = "auto" if options.tau is None else options.tau
    stock_names = "`PrioritizedSliceSampler`", "`SliceSampler`"
    columns = [f"{door}, against {name}" for name in stock_names for door in ("one line", "buffer")]
    heading(f"Write {WRITTEN}, draw {SLICES} slices, update", "rows", "episode, slice", *columns)
    for size, (episode, length) in itertools.product(options.rows, SHAPES):
        rows = episodes(size + 8000, episode).split([size, 8000])
        calls = [
            cycle(
                RecencyPrioritizedSliceSampler(size, ALPHA, BETA, slice_len=length, tau=tau),
                *rows,
                kind,
            )
            for kind in (TensorDictReplayBuffer, RecencyReplayBuffer)
        ]
        for settings in STOCK_SETTINGS:
            calls.append(cycle(SliceSampler(slice_len=length, **settings), *rows))
            stock = PrioritizedSliceSampler(size, ALPHA, BETA, slice_len=length, **settings)
            calls.append(cycle(stock, *rows))
        times = compare(*calls)
        uniform, prioritized = min(times[2::2]), min(times[3::2])
        cells = [against(theirs, ours) for theirs in (prioritized, uniform) for ours in times[:2]]
        line(f"{size:,}", f"{episode}, {length}", *cells)


if __name__ == "__main__":
    main()
