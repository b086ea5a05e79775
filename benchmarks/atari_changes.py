"""False alarms, delay and recall on pixels: `python -m benchmarks.atari_changes`.

Each game is played unchanged, then with its controls reversed, then as before, and last by players
that start again. A second buffer gets the unchanged part with its last rewards turned. Results are
kept in --out, so the same command continues an interrupted one.
"""

import json
import logging
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.discrete_changes import share
from benchmarks.game_streams import Atari, Learner, MinAtar, RandomPlayer, Stream, play
from rb_torchrl import RecencyPrioritizedSampler

# The detector was developed on the first set and on MinAtar, with seed 0.
SETS = {
    "development": "pong breakout space_invaders ms_pacman freeway seaquest qbert enduro",
    "unseen": "alien assault asterix bank_heist beam_rider boxing demon_attack frostbite "
    "kung_fu_master phoenix riverraid road_runner",
    "minatar": "breakout asterix freeway seaquest space_invaders",
}
CHANGED, WRITE, STACK = 3000, 250, 4


def rows_of(stream: Stream, steps: np.ndarray) -> TensorDict:
    """Grey frames are stacked, and others are left as they are."""
    shown = stream.shown[steps]
    if stream.frames.ndim == 3:
        shown = (shown[:, None] + np.arange(1 - STACK, 1)).clip(0)
    outcome = {
        "pixels": stream.frames[shown + 1],
        "reward": stream.reward[steps, None],
        "done": stream.ended[steps, None],
    }
    row = {"pixels": stream.frames[shown], "action": stream.action[steps], "next": outcome}
    return TensorDict(row, [len(steps)])


def watch(stream: Stream, steps: int, change: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """After each write, the mean weights before `change` and just after it. And the alarms."""
    sampler = RecencyPrioritizedSampler(steps, 0.6, 0.4)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), sampler=sampler)
    means = []
    for part in np.arange(steps).reshape(-1, WRITE):
        buffer.extend(rows_of(stream, part))
        weights = sampler.decay().neg().exp()
        means.append((weights[:change].mean(), weights[change : change + CHANGED].mean()))
    old, between = np.array(means).T
    return old, between, [found.found for found in sampler.changes()]


def delay(holds: np.ndarray, start: int) -> int | None:
    """The rows from `start` until something holds, if that is within CHANGED."""
    writes = np.flatnonzero(holds[start // WRITE : (start + CHANGED) // WRITE])
    return int(writes[0] + 1) * WRITE if len(writes) else None


def run(group: str, name: str, seed: int) -> dict[str, Any]:
    game: Atari | MinAtar
    if group == "minatar":
        game, steady = MinAtar(name, seed), 30_000
        player: Any = Learner(len(game.actions), game.frame().size, seed)
    else:
        game, steady = Atari(name, seed, colour=(len(name) + seed) % 2 == 0), 10_000
        player = RandomPlayer(len(game.actions), seed)
    phases = [("same", steady), ("reversed", CHANGED), ("same", CHANGED)]
    stream = play(game, player, phases + [("restart", steady // 5)] * 2)
    old, between, alarms = watch(stream, len(stream.action), steady)
    turn = steady - CHANGED
    stream.reward[turn:steady] *= -1
    return {
        "frames": "x".join(map(str, rows_of(stream, np.arange(1))["pixels"].shape[1:])),
        "steady rows": len(stream.action) - 2 * CHANGED,
        "false alarms": sum(not steady < found <= steady + 2 * CHANGED for found in alarms),
        "reversal found": (found := delay(old < 0.01, steady)),
        "return found": found and delay((old > 0.9) & (between < 0.2), steady + CHANGED),
        "rewards turned": int(np.count_nonzero(stream.reward[turn:steady])),
        "turn found": delay(watch(stream, steady, turn)[0] < 0.2, turn),
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    rows = list(results.values())
    lines = [["game", *rows[0]], ["---"] * (1 + len(rows[0]))]
    for name, row in results.items():
        lines.append([name, *("no" if value is None else str(value) for value in row.values())])
    totals = {name: str(sum(row[name] for row in rows)) for name in ("steady rows", "false alarms")}
    for name in ("reversal found", "return found", "turn found"):
        totals[name] = share(sum(row[name] is not None for row in rows), len(rows))
    lines.append(["all", *(totals.get(name, "") for name in rows[0])])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.atari_changes", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--games", nargs="+", help="only these games of the sets")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("logs/atari_changes"))
    arguments = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for group in arguments.sets:
        results = {}
        for name in SETS[group].split():
            file = arguments.out / f"{group}-{name}-{arguments.seed}.json"
            if not file.exists() and name in (arguments.games or [name]):
                file.write_text(json.dumps(run(group, name, arguments.seed)))
            if file.exists():
                results[name] = json.loads(file.read_text())
        if results:
            print(f"\n{group}: delays are in rows\n\n{table(results)}")


if __name__ == "__main__":
    main()
