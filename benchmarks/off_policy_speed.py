"""`OffPolicyModule` beside a plain TorchRL script with the same SAC or DQN loss.

    python -m benchmarks.off_policy_speed [--config cartpole_dqn] [--steps 1000] [--repeats 3]

Both collect `--period` steps between rounds of updates, by default as the config says. Time is the
process's CPU time.
Both log to TensorBoard, and ours also writes its CSV and a checkpoint. Both start with a buffer of
`--stored` random transitions, whose time is not counted. They take turns.
"""

import argparse
import time
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from tensordict.nn import TensorDictSequential
from torch.utils.tensorboard import SummaryWriter
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import DoubleToFloat, GymEnv
from torchrl.modules import EGreedyModule

from rb_torchrl.agent import DQN
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.agent.config import TRAINER_DEFAULTS, build_module, load_config, quiet_lightning
from rb_torchrl.agent.files import TimedCheckpoint

LOGGING_STEPS = 100


def plain_script(config, steps, stored, prioritized):
    model, algorithm = config["model"], build_module(config).algorithm
    loss = algorithm.loss
    env = GymEnv(model["env"]["init_args"]["id"], categorical_action_encoding=True)
    if env.observation_spec["observation"].dtype is torch.float64:
        env = env.append_transform(DoubleToFloat())
    exploration = EGreedyModule(env.action_spec) if isinstance(algorithm, DQN) else None
    policy = TensorDictSequential(algorithm.policy, *filter(None, [exploration]))
    optimizer = torch.optim.Adam(loss.parameters(), **model["optimizer"]["init_args"])
    period = model["replay_period"]
    size = model["capacity"]
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(size),
        sampler=PrioritizedSampler(size, 0.5, 0.5) if prioritized else RandomSampler(),
        batch_size=model["batch_size"],
    )
    keys = "observation", "action", "next"
    buffer.extend(env.rollout(stored, break_when_any_done=False).select(*keys))
    collector = Collector(
        env,
        policy,
        frames_per_batch=period,
        total_frames=steps // period * period,
        auto_register_policy_transforms=False,
    )
    with TemporaryDirectory() as folder, SummaryWriter(folder) as board:
        start = time.process_time()
        for frames in collector:
            buffer.extend(frames.select(*keys))
            if exploration is not None:
                exploration.step(period)
            for _ in range(round(period * model["updates_per_step"])):
                terms = loss(batch := buffer.sample())
                total = sum(term for name, term in terms.items() if name.startswith("loss"))
                optimizer.zero_grad()
                total.backward()
                optimizer.step()
                algorithm.target_updater.step()
                if prioritized:
                    buffer.update_tensordict_priority(batch)
            if (count := buffer.write_count) % LOGGING_STEPS < period:
                board.add_scalar("loss", total.item(), count)
                board.add_scalar("reward", frames["next", "reward"].mean().item(), count)
        seconds = time.process_time() - start
    collector.shutdown()
    return (buffer.write_count - stored) / seconds


def ours(config, steps, stored):
    module = build_module(config)
    module.warm_up = stored
    while (left := stored - module.task.transitions) > 0:
        module.memory.write(module.task.collect(left, None, module.device))
    module.task.ended.clear()
    started = []
    clock = LambdaCallback(on_train_epoch_start=lambda *_: started.append(time.process_time()))
    with TemporaryDirectory() as folder:
        options = TRAINER_DEFAULTS | {"default_root_dir": folder, "max_epochs": -1}
        options["log_every_n_steps"] = config["trainer"]["log_every_n_steps"]
        updates = round(steps * module.updates_per_step)
        callbacks = [clock, TimedCheckpoint()]
        Trainer(**options, max_steps=updates, callbacks=callbacks, enable_progress_bar=False).fit(
            module
        )
        return (module.task.transitions - stored) / (time.process_time() - started[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", default="half_cheetah")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--period", type=int)
    args = parser.parse_args()
    config = load_config(args.config)
    config["model"]["replay_period"] = args.period or config["model"]["replay_period"]
    cases = {
        "script, `PrioritizedSampler`": partial(plain_script, prioritized=True),
        "script, `RandomSampler`": partial(plain_script, prioritized=False),
        "`OffPolicyModule`": ours,
    }
    with quiet_lightning(), fast_arithmetic():
        # Compilation and lazy imports are paid once per installation or process.
        ours(load_config(args.config, overrides={"model.env.max_episode_steps": 50}), 50, 600)
        plain_script(config, config["model"]["replay_period"], 10, prioritized=True)
        rounds = [
            [case(config, args.steps, args.stored) for case in cases.values()]
            for _ in range(args.repeats)
        ]
    print(f"| {args.config} | steps a second | ours, times this (range) |\n|---|---|---|")
    for column, name in enumerate(cases):
        ratios = [rates[-1] / rates[column] for rates in rounds]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {median(rates[column] for rates in rounds):,.0f} | {ratio} |")


if __name__ == "__main__":
    main()
