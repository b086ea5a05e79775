"""tau="auto" on SAC's own rows in MuJoCo: `python -m benchmarks.mujoco_changes --help`.

SAC learns a task with uniform replay, and from there each scenario goes on in its own way. The
rows are recorded once and then written to the sampler. The same command continues an interrupted
study.
"""

import argparse
import copy
import itertools
import logging
import pickle
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from scipy import stats
from tensordict import TensorDict
from threadpoolctl import threadpool_limits
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.small_sac import BATCH, Agent
from rb_torchrl import RecencyPrioritizedSampler

TASKS = ("HalfCheetah", "Hopper", "Ant", "Reacher", "Walker2d", "Swimmer", "Pusher")
TASKS += ("InvertedDoublePendulum", "Humanoid")
# The part of the reward that is turned is the first of these that a task reports.
MAIN_REWARDS = ("reward_forward", "reward_dist", "reward_survive")
CHANGES, MASSES, DRIFTS = ("reversed", "dead", "turned"), (1.25, 1.5, 2, 4), (3000, 30_000)
WRITES = (1, 32, 250, 1000)
RANDOM_STEPS, LEARNED, CAPACITY = 2000, 30_000, 64_000
STEPS_A_ROUND, UPDATES = 50, 25
COLUMNS = ("state", "action", "reward", "after", "terminated", "done")


class World:
    """A task in which a motor, the masses, gravity and the sign of the main reward can change."""

    def __init__(self, task, seed):
        limit = min(gym.spec(f"{task}-v5").max_episode_steps, 250)
        self.env = gym.make(f"{task}-v5", max_episode_steps=limit)
        self.state, self.high = self.env.reset(seed=seed)[0], self.env.action_space.high
        self.motor = np.random.default_rng(seed).integers(len(self.high))
        self.model = self.env.unwrapped.model
        self.masses, self.inertias = self.model.body_mass.copy(), self.model.body_inertia.copy()

    def step(self, action, gain=1.0, mass=1.0, gravity=1.0, sign=1.0):
        self.model.opt.gravity[2] = -9.81 * gravity
        self.model.body_mass[:], self.model.body_inertia[:] = (
            mass * self.masses,
            mass * self.inertias,
        )
        force = action * self.high
        force[self.motor] *= gain
        after, reward, terminated, truncated, info = self.env.step(force)
        reward += (sign - 1) * next(info[name] for name in MAIN_REWARDS if name in info)
        done = terminated or truncated
        state, self.state = self.state, self.env.reset()[0] if done else after
        return state, action, reward, after, terminated, done


class RandomAgent:
    def __init__(self, seed, states, actions):
        self.rng, self.actions = np.random.default_rng(seed), actions

    def act(self, state):
        return self.rng.uniform(-1, 1, self.actions)

    def learn(self, *batch):
        pass


def lasting(change, steps):
    """The settings at each step of a change that is taken back after some steps."""
    settings = {"reversed": {"gain": -1}, "dead": {"gain": 0}, "turned": {"sign": -1}}[change]
    return lambda step: settings if step < steps else {}


def play(world, agent, earlier, steps, settings=lambda step: {}, learn=True):
    """The earlier rows and some more."""
    first = len(earlier["done"]) if earlier else 0
    shapes = [world.state.shape, world.high.shape, (), world.state.shape, (), ()]
    rows = {}
    for name, shape in zip(COLUMNS, shapes, strict=True):
        rows[name] = np.zeros((first + steps, *shape), bool if name in COLUMNS[4:] else np.float32)
        rows[name][:first] = earlier[name] if earlier else 0
    for step in range(first, first + steps):
        action = agent.act(world.state)
        if step < RANDOM_STEPS:
            action = agent.rng.uniform(-1, 1, len(action))
        for name, value in zip(COLUMNS, world.step(action, **settings(step - first)), strict=True):
            rows[name][step] = value
        if learn and step >= RANDOM_STEPS // 2 and (step + 1) % STEPS_A_ROUND == 0:
            for batch in agent.rng.integers(step + 1, size=(UPDATES, BATCH)):
                agent.learn(*(rows[name][batch] for name in COLUMNS[:5]))
    return rows


def new_buffer():
    sampler = RecencyPrioritizedSampler(CAPACITY, 0.6, 0.4)
    return TensorDictReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=sampler)


def write(buffer, rows, stop, size):
    """Write the rows up to `stop`. Yields their decays after every 250 or more."""
    start = len(buffer)
    part = {name: torch.from_numpy(column[start:stop]) for name, column in rows.items()}
    after = {name: part[name][:, None] for name in ("reward", "terminated", "done")}
    after["observation"] = part["after"]
    data = {"observation": part["state"], "action": part["action"], "next": after}
    looked = start
    for piece in TensorDict(data, [stop - start]).split(size):
        buffer.extend(piece)
        if len(buffer) in (stop, start + 1000, start + 1500) or len(buffer) >= looked + 250:
            looked = len(buffer)
            yield buffer.sampler.decay()[:looked].numpy()


def is_whole(decays):
    """Whether the effective size is at least 0.9 of what it is with no fading."""
    weights = np.exp(-decays)
    return weights.sum() ** 2 >= 0.9 * len(weights) * (weights**2).sum()


def is_found(decays):
    """Whether the rows from before the change get under a fifth of the draws."""
    return np.exp(-decays[:LEARNED]).sum() < 0.2 * np.exp(-decays).sum()


def is_back(decays):
    """Whether those rows have their weight back, and the 3,000 after them have lost theirs."""
    old, between, _ = np.split(np.exp(-decays), [LEARNED, LEARNED + 3000])
    return old.mean() > 0.9 and between.mean() < 0.2


class Study:
    def __init__(self, folder, label, minutes, agent):
        self.agent = agent
        self.folder, self.label, self.deadline = folder, label, time.monotonic() + 60 * minutes
        folder.mkdir(parents=True, exist_ok=True)

    def kept(self, name, make):
        """A result, from its file if it has been made before."""
        path = self.folder / f"{name}.pickle"
        if not path.exists():
            if time.monotonic() > self.deadline:
                raise SystemExit("The time is up. Run the same command to go on.")
            path.with_suffix(".partial").write_bytes(pickle.dumps(make()))
            path.with_suffix(".partial").replace(path)
        return pickle.loads(path.read_bytes())

    def learned(self, task, seed):
        def make():
            world = World(task, seed)
            agent = self.agent(seed, len(world.state), len(world.high))
            rows = play(world, agent, None, LEARNED)
            rows["done"][-1] = True
            return agent, rows

        return self.kept(f"{task}-{seed}", make)

    def go_on(self, task, seed, steps, restart=False, **options):
        (agent, rows), world = self.learned(task, seed), World(task, seed + 10_000)
        if restart:
            agent = self.agent(seed + 10_000, len(world.state), len(world.high))
        return play(world, agent, rows, steps, **options)

    def scenarios(self, task, seed):
        """Each scenario's rows. The policy is held still for the slight ones, to save time."""
        plans = {"restart": {"steps": 6000, "restart": True}}
        plans |= {name: {"steps": 4500, "settings": lasting(name, 3000)} for name in CHANGES}
        for mass in MASSES:
            settings = lambda _, mass=mass: {"mass": mass}  # noqa: E731
            plans[f"mass x{mass}"] = {"steps": 3000, "settings": settings, "learn": False}
        plans["gravity x2"] = {"steps": 3000, "settings": lambda _: {"gravity": 2}, "learn": False}
        for steps in DRIFTS:
            settings = lambda step, steps=steps: {"gain": 1 - step / steps}  # noqa: E731
            plans[f"drift over {steps:,}"] = {"steps": steps, "settings": settings, "learn": False}

        def record(plan):
            return {k: v[LEARNED:] for k, v in self.go_on(task, seed, **plan).items()}

        start = self.learned(task, seed)[1]
        for name, plan in plans.items():
            more = self.kept(f"{task}-{seed}-{name}", lambda plan=plan: record(plan))
            yield name, {key: np.concatenate([start[key], more[key]]) for key in COLUMNS}

    def watch(self, task, seed):
        """What the sampler makes of each scenario."""
        size, scenarios = WRITES[(TASKS.index(task) + seed) % 4], dict(self.scenarios(task, seed))
        start, results = new_buffer(), []
        whole = [is_whole(d) for d in write(start, scenarios["restart"], LEARNED, size)]
        for name, rows in scenarios.items():
            buffer, stop = copy.deepcopy(start), len(rows["done"])
            result = {"task": task, "seed": seed, "write": size, "scenario": name}
            if name == "restart":
                whole += [is_whole(d) for d in write(buffer, rows, stop, size)]
                alarms = sum(change.faded > change.restored for change in buffer.sampler.changes())
                result |= {
                    "whole": np.mean(whole),
                    "end": whole[-1],
                    "alarms": alarms,
                    "rows": stop,
                }
            else:
                looks = list(write(buffer, rows, LEARNED + 3000 if name in CHANGES else stop, size))
                result["found"] = min(
                    (len(d) - LEARNED for d in looks if is_found(d)), default=np.inf
                )
                result["weight"] = np.exp(-looks[-1][:LEARNED]).mean()
            if name in CHANGES:
                result["back"] = result["weight"] < 0.2 and is_back(
                    [*write(buffer, rows, stop, size)][-1]
                )
            results.append(result)
        return results

    def streams(self, tasks, seeds):
        for run in itertools.product(tasks, seeds):
            yield from self.kept(
                f"{run[0]}-{run[1]}-watched{self.label}", lambda run=run: self.watch(*run)
            )


def share(hits):
    """A count, with the 95% Wilson interval of its share."""
    count = int(sum(hits))
    low, high = stats.binomtest(count, len(hits)).proportion_ci(method="wilson")
    return f"{count} of {len(hits)} [{low:.0%}, {high:.0%}]"


def show(title, header, lines):
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(map(str, cells)), "|")


def stream_tables(results):
    lines = []
    for task, runs in [*results.groupby("task", sort=False), ("all", results)]:
        quiet, changed = runs[runs.scenario == "restart"], runs[runs.scenario.isin(CHANGES)]
        count = share if task == "all" else lambda hits: f"{sum(hits)} of {len(hits)}"
        cells = [int(quiet.alarms.sum()), f"{quiet.whole.mean():.1%}", count(quiet.end)]
        lines.append([task, *cells, count(changed.found <= 1000), count(changed.back)])
    header = ["task", "false alarms", "whole", "at the end", "found in 1,000", "back in 1,500"]
    show("Quiet, quick, and able to take a fade back", header, lines)
    alarms, rows = quiet.alarms.sum(), quiet.rows.sum() / 1e5
    bound = stats.chi2.ppf(0.95, 2 * alarms + 2) / 2 / rows
    print(f"\nFalse alarms in 100,000 rows: {alarms / rows:.2f}, and under {bound:.2f} (95%).")
    lines = [
        [
            name,
            share(runs.weight < 0.5),
            f"{runs.weight.median():.3f}",
            f"{runs.found.median():,.0f}",
        ]
        for name, runs in results[results.scenario != "restart"].groupby("scenario", sort=False)
    ]
    header = [
        "change",
        "old rows lose half their weight",
        "median weight",
        "median rows until found",
    ]
    show("By kind of change", header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[103, 104])
    parser.add_argument("--random", action="store_true", help="a random policy in place of SAC")
    parser.add_argument("--out", type=Path, default=Path("logs/mujoco_changes"))
    parser.add_argument("--label", default="", help="a new one reruns the sampler on the same rows")
    parser.add_argument("--minutes", type=float, default=np.inf, help="start nothing after this")
    options = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    folder, agent = (
        (options.out / "random", RandomAgent) if options.random else (options.out, Agent)
    )
    study = Study(folder, options.label, options.minutes, agent)
    with threadpool_limits(1):
        results = pd.DataFrame(study.streams(options.tasks, options.seeds))
    results.to_csv(folder / f"streams{options.label}.csv", index=False)
    stream_tables(results)


if __name__ == "__main__":
    main()
