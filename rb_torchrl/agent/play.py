"""`rb-torchrl play`: scores a checkpoint's greedy policy, and films it."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from rb_torchrl.agent.checkpoints import kind_of, read_checkpoint
from rb_torchrl.agent.checks import require
from rb_torchrl.agent.config import module_class, quiet_lightning
from rb_torchrl.agent.task import base_of, offers
from rb_torchrl.atomic import replacing
from rb_torchrl.own_code import find_modules

MOST_FRAMES, LONGEST_SIDE = 300, 320
# A short episode is slowed down, so that it lasts about this long.
FILM_MILLISECONDS, FRAME_MILLISECONDS = 3000, (50, 250)


class Film:
    """The start of one copy's episode. If there are no frames, `problem` says why."""

    def __init__(self, env: Any, copy: int) -> None:
        self.env, self.copy, self.frames = base_of(env), copy, list[Image.Image]()
        self.problem = "" if offers(env, "render") else f"{type(env).__name__} has no render()"

    def __call__(self, playing: torch.Tensor) -> None:
        if self.problem or not playing[self.copy] or len(self.frames) == MOST_FRAMES:
            return
        try:
            frame = Image.fromarray(self.env.render(self.copy))
        except Exception as error:  # Each simulator has its own way to lack a display or a package.
            self.problem = str(error) or type(error).__name__
            return
        frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        self.frames.append(frame)

    def save(self, path: Path) -> None:
        shortest, longest = FRAME_MILLISECONDS
        duration = min(max(FILM_MILLISECONDS // len(self.frames), shortest), longest)
        first, *others = self.frames
        with replacing(path) as partial:
            first.save(
                partial, "GIF", save_all=True, append_images=others, duration=duration, loop=0
            )


def play(argv: list[str]) -> None:
    parser = ArgumentParser(
        "rb-torchrl play", description="Score a checkpoint's greedy policy, and film it."
    )
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or the folder of a fit")
    parser.add_argument("--episodes", type=int, default=10, help="how many (default: 10)")
    parser.add_argument("--run", type=int, default=0, help="the run of a population (default: 0)")
    parser.add_argument("--seed", type=int, default=0, help="decides the episodes (default: 0)")
    film = parser.add_mutually_exclusive_group()
    film.add_argument("--gif", type=Path, help="the film's file (default: beside the checkpoint)")
    film.add_argument("--no-gif", action="store_true", help="only score")
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="MODULE",
        help="let the checkpoint import and run the code of this module",
    )
    arguments = parser.parse_args(argv)
    path, run = arguments.checkpoint, arguments.run
    path = path / "checkpoints" / "last.ckpt" if path.is_dir() else path
    require(arguments.seed >= 0, "--seed", arguments.seed, "a whole number from 0 up")

    find_modules([f"{name}." for name in arguments.trust])
    with quiet_lightning():
        owner = module_class(kind_of(read_checkpoint(path, mapped=True)))
        try:
            module = owner.load_from_checkpoint(path, trusted=arguments.trust)
        except ModuleNotFoundError as error:
            raise ValueError(f"{error}; run this in its folder, or set PYTHONPATH") from None
        require(0 <= run < module.runs, "--run", run, f"from 0 to {module.runs - 1}")
        if run in module.diverged:
            raise ValueError(f"run {run} diverged in episode {module.diverged[run]}")
        camera = None if arguments.no_gif else Film(module.task.env, run)
        steps, returns = (
            part[run] for part in module.score(arguments.episodes, arguments.seed, camera)
        )
    print(
        f"Greedy policy over {len(steps)} episode{'s' * (len(steps) > 1)}: "
        f"return {returns.mean():.4g} (from {returns.min():.4g} to {returns.max():.4g}), "
        f"{steps.mean():.1f} steps per episode"
    )
    if camera and camera.frames:
        camera.save(gif := arguments.gif or path.with_suffix(".gif"))
        print(f"The first is filmed in {gif}")
    elif camera:
        print(f"There is no GIF: {camera.problem}", file=sys.stderr)
