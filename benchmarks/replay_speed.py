"""Replay speed and memory, beside TorchRL's classes and cpprb: `python -m benchmarks.replay_speed`.

Every sampler has its default settings unless --tau is given. The data are whole transitions of
four kinds.
"""

import argparse
import ctypes
import gc
import itertools
import logging
import os
import time
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

from benchmarks.timing import against, compare, heading, line
from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer

BATCHES = (32, 256, 4096)
ALPHA, BETA, WIDTH, ACTIONS = 0.6, 0.4, 8, 4
# The number of states; None makes them continuous, and so puts them in cells.
DATA = {"few groups": 16, "continuous": None, "many groups": 25_000, "one row a group": 2**47}


def transitions(count, states, device="cpu"):
    def observations():
        if states is None:
            return torch.randn(count, WIDTH)
        return (torch.randint(states, (count, 1)) // 64 ** torch.arange(WIDTH) % 64).float()

    outcome = {
        "observation": observations(),
        "reward": torch.randn(count, 1),
        "done": torch.zeros(count, 1, dtype=torch.bool),
    }
    rows = {"observation": observations(), "action": torch.randint(ACTIONS, (count,))}
    return TensorDict(rows | {"next": outcome}, [count]).to(device)


def fill(buffer, size, states, device="cpu"):
    for _ in range(0, size, 100_000):
        buffer.extend(transitions(min(size, 100_000), states, device))
    return buffer


def stock_buffer(size, device="cpu", **options):
    storage = LazyTensorStorage(size, device=device)
    return TensorDictPrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage, **options)


def drop_in_buffer(size, tau, device="cpu"):
    sampler = RecencyPrioritizedSampler(size, ALPHA, BETA, tau=tau)
    return TensorDictReplayBuffer(storage=LazyTensorStorage(size, device=device), sampler=sampler)


def recency_buffer(size, tau):
    return RecencyReplayBuffer(storage=LazyTensorStorage(size), alpha=ALPHA, beta=BETA, tau=tau)


def sample_and_update(buffer, batch, device="cpu"):
    sampler, storage, priority = buffer.sampler, buffer.storage, torch.rand(batch, device=device)

    def call():
        index, _ = sampler.sample(storage, batch)
        sampler.update_priority(index, priority, storage=storage)

    return call


def cycle(buffer, batch, rows):
    priority, rows = torch.rand(batch), itertools.cycle(rows.clone().unbind(0))

    def call():
        buffer.add(next(rows))
        sample = buffer.sample(batch)
        sample.set("td_error", priority)
        buffer.update_tensordict_priority(sample)

    return call


def extend(buffer, rows):
    parts = itertools.cycle(rows.clone().split(10_000))
    return lambda: buffer.extend(next(parts))


def columns_of(rows):
    return {key: value.numpy() for key, value in rows.flatten_keys("_").items()}


def cpprb_buffer(size):
    from cpprb import PrioritizedReplayBuffer

    columns = columns_of(transitions(size, None))
    layout = {key: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for key, v in columns.items()}
    buffer = PrioritizedReplayBuffer(size, layout, alpha=ALPHA)
    buffer.add(**columns)
    return buffer


def cpprb_cycle(buffer, batch):
    row, priority = columns_of(transitions(1, None)), torch.rand(batch).numpy()

    def call():
        buffer.add(**row)
        buffer.update_priorities(buffer.sample(batch, beta=BETA)["indexes"], priority)

    return call


def speed(size, tau, kinds):
    stock, peer = fill(stock_buffer(size), size, None), cpprb_buffer(size)
    assert type(stock.sampler) is PrioritizedSampler
    tables = {name: [] for name in ("sampler", "drop-in", "twin", "cpprb", "extend")}
    for name in kinds:
        states = DATA[name]
        drop_in = fill(drop_in_buffer(size, tau), size, states)
        twin = fill(recency_buffer(size, tau), size, states)
        for table in tables.values():
            table.append([name])
        rows = transitions(2000, states)
        for batch in BATCHES:
            times = compare(sample_and_update(stock, batch), sample_and_update(drop_in, batch))
            tables["sampler"][-1].append(against(*times))
            calls = [cycle(buffer, batch, rows) for buffer in (stock, drop_in, twin)]
            theirs, ours, fastest, other = compare(*calls, cpprb_cycle(peer, batch))
            tables["drop-in"][-1].append(against(theirs, ours))
            tables["twin"][-1].append(against(theirs, fastest))
            tables["cpprb"][-1].append(against(other, fastest))
        rows = transitions(size, states)  # As many as are stored, so that none is there twice.
        theirs, *ours = compare(*(extend(buffer, rows) for buffer in (stock, drop_in, twin)))
        tables["extend"][-1] += [against(theirs, time) for time in ours]
    batches = [f"batch {batch:,}" for batch in BATCHES]
    titles = {
        "sampler": ("Sample + priority update, against PrioritizedSampler", batches),
        "drop-in": ("Add + sample + update in TensorDictReplayBuffer, against TorchRL", batches),
        "twin": ("The same in RecencyReplayBuffer, against TorchRL", batches),
        "cpprb": ("The same in RecencyReplayBuffer, against cpprb", batches),
        "extend": ("Extend by 10,000 rows", ["TensorDictReplayBuffer", "RecencyReplayBuffer"]),
    }
    for key, (title, columns) in titles.items():
        heading(title, "data", *columns)
        for cells in tables[key]:
            line(*cells)


def add_and_sample(buffer, batch, rows):
    rows = itertools.cycle(rows.clone().unbind(0))
    return lambda: (buffer.add(next(rows)), buffer.sample(batch))


def uniform(size, tau, kinds):
    columns = [f"{name}, {batch}" for name in ("one line", "buffer") for batch in BATCHES[:2]]
    heading("Add + sample with alpha=0, against RandomSampler", "data", *columns)
    stock = fill(TensorDictReplayBuffer(storage=LazyTensorStorage(size)), size, None)
    for name in kinds:
        ours, rows = (
            [drop_in_buffer(size, tau), recency_buffer(size, tau)],
            transitions(2000, DATA[name]),
        )
        cells = []
        for buffer in ours:
            buffer.sampler.alpha = 0
            fill(buffer, size, DATA[name])
            for batch in BATCHES[:2]:
                cells.append(
                    against(*compare(*(add_and_sample(b, batch, rows) for b in (stock, buffer))))
                )
        line(name, *cells)


def slowest_call(buffer, size, states, written):
    """In milliseconds, while the buffer fills and half of it is overwritten."""
    slowest, priority = 0.0, torch.rand(256)
    for _ in range(0, size * 3 // 2, 100_000):
        for part in transitions(100_000, states).split(written):
            times = [time.process_time()]
            buffer.extend(part)
            times.append(time.process_time())
            index = buffer.sample(256)["index"]
            times.append(time.process_time())
            buffer.update_priority(index, priority)
            times.append(time.process_time())
            slowest = max(slowest, *(b - a for a, b in itertools.pairwise(times)))
    return 1000 * slowest


def stalls(size, tau, kinds):
    sizes = (1000, 10_000)
    columns = [f"{name}, {n:,} rows a write" for name in ("one line", "buffer") for n in sizes]
    heading("The slowest single call while filling and wrapping, in ms", "data", *columns)
    for name in kinds:
        slowest_call(recency_buffer(100_000, tau), 100_000, DATA[name], 1000)  # Loads the kernels.
        gc.collect()
        gc.freeze()  # A full collection of torch's own objects takes longer than any call.
        builders = itertools.product((drop_in_buffer, recency_buffer), sizes)
        times = [slowest_call(build(size, tau), size, DATA[name], n) for build, n in builders]
        line(name, *(f"{slowest:.0f}" for slowest in times))


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def scaling(size, tau, kinds):
    columns = [f"batch {batch:,}" for batch in BATCHES]
    heading("Ten times the rows: time ratio, and memory", "data", *columns, "bytes a slot")
    for name in kinds:
        states = DATA[name]
        small = fill(drop_in_buffer(size, tau), size, states)
        sample_and_update(small, 32)()
        before = resident_bytes()
        more = 10 * states if name == "many groups" else states
        large = fill(drop_in_buffer(10 * size, tau), 12 * size, more)
        pairs = [compare(*(sample_and_update(b, n) for b in (small, large))) for n in BATCHES]
        per_slot = (resident_bytes() - before - large[:].bytes()) / (10 * size)
        line(name, *(f"{slow / fast:.2f}" for fast, slow in pairs), f"{per_slot:.0f}")
        del small, large


def main():
    parts = {"speed": speed, "uniform": uniform, "stalls": stalls, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tau", type=float, help='a fixed tau, in place of "auto"')
    options = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{options.rows:,} rows. Microseconds: ours / theirs = how many times faster.")
    for part in options.parts:
        parts[part](options.rows, "auto" if options.tau is None else options.tau, options.data)


if __name__ == "__main__":
    main()
