"""What only a real GPU can show: `python -m benchmarks.gpu_speed`, which `make gpu` runs.

It times add + sample + update over a storage on the GPU, beside TorchRL's own set-ups. Then it
trains SAC through `OffPolicyModule` on the GPU and on the CPU, with the same seeds.
"""

import argparse
import itertools
import logging
import time
from functools import partial

import numpy as np
import torch
from scipy import stats
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.replay_speed import ALPHA, BETA, drop_in_buffer, fill, stock_buffer, transitions
from benchmarks.timing import compare, heading, line
from rb_torchrl import OffPolicyModule, RecencyReplayBuffer
from rb_torchrl.agent import MLP, SAC
from rb_torchrl.agent.config import fit_quietly
from rb_torchrl.envs import GymTask

BATCHES = (256, 4096)


def draw_and_update(buffer, batch, prioritized=True):
    priority = torch.rand(batch, device="cuda")

    def call():
        sample = buffer.sample(batch)
        if prioritized:
            buffer.update_tensordict_priority(sample.set("td_error", priority))

    return call


def as_graph(buffer, batch):
    call, graph = draw_and_update(buffer, batch), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return lambda kept=call: graph.replay()  # The graph reads the priorities that `call` holds.


def cycle(buffer, learn):
    rows = itertools.cycle(transitions(2000, None, "cuda").unbind(0))
    return lambda: (buffer.add(next(rows)), learn())


def set_ups(size):
    """By name: an empty buffer, and what makes its draw and update. TorchRL's come first."""

    def storage():
        return LazyTensorStorage(size, device="cuda")

    def ours():
        return RecencyReplayBuffer(storage=storage(), alpha=ALPHA, beta=BETA)

    def uniform():
        return TensorDictReplayBuffer(storage=storage())

    prioritized = partial(stock_buffer, size, "cuda")
    return {
        "`RandomSampler`": (uniform, partial(draw_and_update, prioritized=False)),
        "TorchRL, trees on the CPU": (partial(prioritized, sampler_device="cpu"), draw_and_update),
        "TorchRL, trees on CUDA": (partial(prioritized, sampler_device="cuda"), draw_and_update),
        "ours, one changed line": (partial(drop_in_buffer, size, "auto", "cuda"), draw_and_update),
        "`RecencyReplayBuffer`": (ours, draw_and_update),
        "`RecencyReplayBuffer`, in a graph": (ours, as_graph),
    }


def speed(size):
    loaded = {}
    for name, (build, learner) in set_ups(size).items():
        try:
            loaded[name] = fill(build(), size, None, "cuda"), learner
        except RuntimeError as error:
            if not name.startswith("TorchRL"):
                raise
            print(f"{name} does not load here: {error}")
    for batch in BATCHES:
        calls = [cycle(buffer, learner(buffer, batch)) for buffer, learner in loaded.values()]
        times = dict(zip(loaded, compare(*calls, cuda=True), strict=True))
        best = min((t for name, t in times.items() if name.startswith("TorchRL")), default=np.nan)
        columns = "microseconds", "speed over TorchRL's prioritized", "time over `RandomSampler`'s"
        heading(f"Add + sample + update, {size:,} rows, batch {batch:,}", "set-up", *columns)
        for name, own in times.items():
            line(name, f"{own:,.0f}", f"{best / own:.2f}", f"{own / times['`RandomSampler`']:.2f}")


def sac(seed, device, episodes):
    """The greedy return before and after training, and the seconds that it took."""
    network = partial(MLP, hidden=[128, 128])
    module = OffPolicyModule(
        partial(GymTask, id="Pendulum-v1"),
        partial(SAC, actor=network, critic=network),
        partial(torch.optim.Adam, lr=1e-3),
        seed=seed,
        batch_size=128,
        replay_period=50,
    )
    before, start = module.score(10)[1].mean().item(), time.perf_counter()
    fit_quietly(module, {"trainer": {"max_epochs": episodes, "accelerator": device}}, lambda *_: 0)
    return before, module.score(10)[1].mean().item(), time.perf_counter() - start


def interval(values):
    return f"{values.mean():,.0f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):,.0f}"


def learning(seeds, episodes):
    title = f"SAC on Pendulum, {episodes} episodes, {seeds} seeds, with 95% intervals"
    heading(title, "device", "return before", "return after", "seconds")
    results = {}
    for device in ("cpu", "cuda"):
        results[device] = np.array([sac(seed, device, episodes) for seed in range(seeds)])
        line(device, *map(interval, results[device].T))
    line("cuda - cpu", *map(interval, (results["cuda"] - results["cpu"]).T))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("speed", "sac"), default=("speed", "sac"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--episodes", type=int, default=25)
    options = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if "speed" in options.parts:
        speed(options.rows)
    if "sac" in options.parts:
        learning(options.seeds, options.episodes)


if __name__ == "__main__":
    main()
