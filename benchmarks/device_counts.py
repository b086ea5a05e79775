"""Launches, bytes and waits on the tests' pretend GPU: `python -m benchmarks.device_counts`.

All of it is simulated. A launch is one operation of torch's, which on a GPU can be several kernels.
"""

import argparse
import logging
from functools import partial

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.replay_speed import ALPHA, BETA, fill, sample_and_update, transitions
from benchmarks.timing import heading, line
from rb_torchrl import (
    RecencyPrioritizedSampler,
    RecencyPrioritizedSliceSampler,
    RecencyReplayBuffer,
    SarsaModule,
)
from rb_torchrl.agent.config import quiet_lightning
from tests.pretend_gpu import PretendGpu

BATCH, WRITES, EPISODES = 256, 512, 4
SAMPLERS = {
    "default": RecencyPrioritizedSampler,
    "tau=0.01": partial(RecencyPrioritizedSampler, tau=0.01),
    "slices of 16": partial(RecencyPrioritizedSliceSampler, slice_len=16),
}


def own_waits(gpu):
    """Leaves out those in TorchRL's writers and storages, which happen with any sampler."""
    packages = ("/rb_torchrl/", "/torchrl/")
    innermost = [next((p for f in stack for p in packages if p in f), None) for stack in gpu.waits]
    return innermost.count(packages[0])


def report(gpu, name, calls):
    counts = gpu.launches, gpu.bytes / 1e6, len(gpu.waits), own_waits(gpu)
    line(name, *(f"{count / calls:.4g}" for count in counts))


def count(gpu, name, call, arguments):
    call(arguments[0])
    gpu.reset()
    for argument in arguments[1:]:
        call(argument)
    report(gpu, name, len(arguments) - 1)


def replay(gpu, size):
    for name, make in SAMPLERS.items():
        for kind in (TensorDictReplayBuffer, RecencyReplayBuffer):
            storage = LazyTensorStorage(size, device="cuda")
            buffer = fill(
                kind(storage=storage, sampler=make(size, ALPHA, BETA)), size, None, "cuda"
            )
            label, step = f"{name}, `{kind.__name__}`", sample_and_update(buffer, BATCH, "cuda")
            count(gpu, f"{label}: the sampler's draw and update", lambda _, s=step: s(), range(4))
            rows = transitions(WRITES + 1 if name == "default" else 33, None, "cuda")
            count(gpu, f"{label}: `add`", buffer.add, rows.unbind(0))
            rows = transitions(8 * 129 if name == "default" else 8 * 9, None, "cuda")
            count(gpu, f"{label}: `extend` by 8", buffer.extend, rows.split(8))


def fit(gpu, runs):
    """Whole episodes of the default agent, with all that happens between them."""
    module = SarsaModule(seeds=list(range(runs)))
    watch = LambdaCallback(
        on_train_start=lambda *_: gpu.reset(),
        on_train_end=lambda *_: report(
            gpu, f"a step of `fit`, runs={runs}", module.tally.steps.max()
        ),
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    episodes = EPISODES if runs == 1 else 1
    with quiet_lightning():
        Trainer(accelerator="cuda", max_epochs=episodes, callbacks=watch, **quiet).fit(module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, nargs="*", default=[1, 64])
    options = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.manual_seed(0)
    title = f"Simulated, for each call, at {options.rows:,} rows and a batch of {BATCH}"
    heading(title, "call", "launches", "MB", "waits", "of those, ours")
    with PretendGpu() as gpu:
        replay(gpu, options.rows)
        for runs in options.runs:
            fit(gpu, runs)


if __name__ == "__main__":
    main()
