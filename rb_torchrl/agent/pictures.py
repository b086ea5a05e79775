"""Pictures of a gridworld. Pillow draws one in about a millisecond, Matplotlib in a hundred."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# TensorBoard shrinks anything wider by dropping pixels, which ruins text.
WIDTH = 270
CAPTION_HEIGHT = 32
LINE_COLUMNS = 10  # a task that is one long row is wrapped like text
PAPER, INK, WALL, GOAL = (255, 255, 255), (20, 20, 25), (75, 78, 88), (20, 130, 60)
BLUES = (240, 245, 252), (70, 145, 230)
ORANGES = (254, 247, 238), (240, 110, 20)


def greedy_policy(
    grid: np.ndarray, moves: Sequence[tuple[int, int]], values: np.ndarray, episode: int
) -> Image.Image:
    """An arrow for each cell's best action, over its value. `values` is [cells, actions]."""
    best, free = np.nan_to_num(values.max(1)).astype(float), np.isin(grid.ravel(), [".", "S"])
    low, high = best[free].min(), best[free].max()
    caption = f"Greedy action after episode {episode}\nvalue: pale {low:.2g}, blue {high:.2g}"
    image, centres, side = _board(grid, (best - low) / (high - low or 1), BLUES, caption)
    forward = np.array(moves)[values.argmax(1), ::-1] * side * 0.22
    across = forward[:, ::-1] * 0.6
    corners = centres + forward, centres - forward + across, centres - forward - across
    draw = ImageDraw.Draw(image)
    for triangle in np.hstack(corners)[free].round().tolist():
        draw.polygon(triangle, INK)
    return image


def replay_mass(grid: np.ndarray, mass: np.ndarray, episode: int) -> Image.Image:
    """Each cell's share of the next draws. `mass` is [cells] and sums to 1."""
    most = mass.max()
    caption = f"Replay mass after episode {episode}\nshare of draws: pale 0%, orange {most:.1%}"
    return _board(grid, mass / (most or 1), ORANGES, caption)[0]


def _board(
    grid: np.ndarray, shades: np.ndarray, ramp: Sequence[Sequence[int]], caption: str
) -> tuple[Image.Image, np.ndarray, int]:
    """Cells shaded from 0 to 1, their centres as (x, y), and the length of their side."""
    cells = grid.ravel()
    columns = min(grid.size, LINE_COLUMNS) if len(grid) == 1 else grid.shape[1]
    side = max(WIDTH // columns, 4)
    row, column = np.divmod(np.arange(grid.size), columns)
    corners = np.stack([column * side, row * side + CAPTION_HEIGHT], 1)
    pale, deep = np.array(ramp)
    colours = (pale + shades.clip(0, 1)[:, None] * (deep - pale)).astype(int)
    colours[cells == "#"], colours[cells == "G"] = WALL, GOAL

    image = Image.new("RGB", (columns * side, int(corners[-1, 1]) + side), PAPER)
    draw = ImageDraw.Draw(image)
    for cell, (x, y), colour in zip(cells, corners.tolist(), colours.tolist(), strict=True):
        draw.rectangle((x, y, x + side - 2, y + side - 2), tuple(colour))
        if cell in "SG":
            draw.text((x + 2, y), cell, INK if cell == "S" else PAPER, font())
    draw.text((2, 0), caption, INK, font(), spacing=2)
    return image, corners + side / 2 - 1, side


@cache
def font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(13)
