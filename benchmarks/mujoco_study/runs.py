"""Trains one trunk for each task and seed, and from its checkpoint one branch for each result."""

import json
import logging
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

import gymnasium as gym
import numpy as np
from lightning.pytorch import Trainer
from threadpoolctl import threadpool_limits

from benchmarks.mujoco_study import samplers
from benchmarks.mujoco_study.learner import SmallAdam, SmallModule, SmallSAC
from benchmarks.small_sac import BATCH
from rb_torchrl.agent.arithmetic import fast_arithmetic
from rb_torchrl.atomic import replacing
from rb_torchrl.envs import GymTask, ScaleMotors, TurnReward

# The branch "reversed" is twice as long: in its second half the motor is as it was.
BRANCHES = ("reversed", "dead", "turned", "drift", "none")
EPISODE_STEPS, WARM_UP, REPLAY_PERIOD, UPDATES_PER_STEP = 250, 2000, 50, 0.5
QUIET = {"accelerator": "cpu", "barebones": True, "max_epochs": -1}


class Clock(gym.Wrapper):
    """Has the change under it count steps, since episodes differ in length between samplers.

    It ends an episode at each of the steps in `ends`, and notes each step's factor in `factors`.
    """

    def __init__(self, env, ends, factors):
        super().__init__(env)
        self.ends, self.factors = ends, factors

    def reset(self, **kwargs):
        self.env.episodes = len(self.factors)
        return self.env.reset(**kwargs)

    def step(self, action):
        self.factors.append(self.env.scale)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated or len(self.factors) in self.ends, info


@dataclass(frozen=True)
class Tree:
    """A trunk of `trunk` steps of uniform replay, and its branches of `length` steps."""

    out: Path
    task: str
    seed: int
    trunk: int
    length: int

    @property
    def checkpoint(self):
        return self.out / f"trunk-{self.trunk}" / f"{self.task}-{self.seed}.ckpt"

    def file(self, branch, sampler):
        name = f"{self.task}-{self.seed}-{branch}-{sampler}.json"
        return self.checkpoint.parent / f"length-{self.length}" / name

    def change(self, branch, env):
        """The seed chooses the motor."""
        motor = partial(ScaleMotors, motors=[self.seed % env.action_space.shape[0]])
        return {
            "reversed": partial(motor, factor=-1, until=self.trunk + self.length),
            "dead": partial(motor, factor=0),
            "turned": partial(TurnReward, factor=-1),
            "drift": partial(motor, factor=-1, over=self.length * 3 // 5),
            "none": partial(motor, factor=1),
        }[branch](env, after=self.trunk)

    def fit(self, branch, sampler, start, stop):
        """Train from step `start`, which is 0 or the end of the trunk, to step `stop`."""
        factors, ends = [1.0] * start, [self.trunk + n * self.length for n in range(3)]
        wrappers = [partial(self.change, branch), partial(Clock, ends=ends, factors=factors)]
        module = SmallModule(
            GymTask(id=f"{self.task}-v5", max_episode_steps=EPISODE_STEPS, wrappers=wrappers),
            SmallSAC,
            optimizer=SmallAdam,
            sampler=samplers.named(sampler, factors, draws=round(BATCH * UPDATES_PER_STEP)),
            seed=self.seed,
            capacity=ends[-1],
            batch_size=BATCH,
            warm_up=WARM_UP,
            replay_period=REPLAY_PERIOD,
            updates_per_step=UPDATES_PER_STEP,
        )
        trainer = Trainer(**QUIET)
        module.episode_hooks.append(lambda _: setattr(trainer, "should_stop", len(factors) >= stop))
        with fast_arithmetic():
            trainer.fit(module, ckpt_path=self.checkpoint if start else None)
        if module.diverged:
            raise RuntimeError(f"{self.file(branch, sampler).stem} diverged")
        return trainer, module

    def grow(self, branch, sampler):
        """Train whatever that result still needs."""
        if self.file(branch, sampler).exists():
            return
        if not self.checkpoint.exists():
            with replacing(self.checkpoint) as path:
                self.fit("none", "uniform", 0, self.trunk)[0].save_checkpoint(path)
        began, stop = time.process_time(), self.trunk + self.length * (1 + (branch == "reversed"))
        _, module = self.fit(branch, sampler, self.trunk, stop)
        result = {
            "steps": [episode.steps for episode in module.episodes],
            "returns": [episode.return_ for episode in module.episodes],
            "changes": [c._asdict() for c in getattr(module.sampler, "changes", list)()],
            "seconds": time.process_time() - began,
        }
        with replacing(self.file(branch, sampler)) as path:
            path.write_text(json.dumps(result))

    def rewards(self, branch, sampler):
        """For each step after the trunk, the mean reward a step of the episode that it is in."""
        result = self.result(branch, sampler)
        return np.repeat(np.divide(result["returns"], result["steps"]), result["steps"])[
            self.trunk :
        ]

    def result(self, branch, sampler):
        if not (file := self.file(branch, sampler)).exists():
            raise SystemExit(f"There is no {file}. Run the earlier --stages first.")
        return json.loads(file.read_text())


def _grow(tree, results):
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    with threadpool_limits(1):
        for branch, sampler in results:
            tree.grow(branch, sampler)
    return tree


def grow_all(trees, results, workers):
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        for tree in (pool.map if workers > 1 else map)(_grow, trees, repeat(list(results))):
            print(f"{tree.task}, seed {tree.seed}: done", flush=True)
