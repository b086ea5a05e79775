"""A picture of the weight of rows by their age, as training goes on."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from rb_torchrl.agent.pictures import INK, PAPER, WIDTH, font
from rb_torchrl.replay.samplers.base import BaseSampler

BINS = 128
# The plot's place in the picture, in pixels.
LEFT, TOP, COLUMNS, ROWS, FOOT = 40, 50, WIDTH - 44, 150, 18
# The colour of each weight, as a power of ten of the uniform weight.
POWERS = (-2, 0, 1)
COLOURS = np.array([(25, 45, 110), (225, 225, 220), (235, 95, 10)])


class Column(NamedTuple):
    episode: int
    ages: int  #: one more than the age of the oldest row
    weights: np.ndarray  #: the mean of each equal span of ages; NaN where it has no rows


class AgeChart:
    """Takes a column from run 0 now and then. It keeps no more than it can draw."""

    def __init__(self) -> None:
        self.columns: list[Column] = []

    def add(self, episode: int, sampler: BaseSampler) -> None:
        serials, chances = (
            sampler.column(name, 0).numpy(force=True) for name in ("serial", "probability")
        )
        if not len(serials):
            return
        ages = serials.max() - serials
        span = int(ages.max()) + 1
        bins = ages * min(BINS, span) // span
        with np.errstate(invalid="ignore"):
            weights = np.bincount(bins, chances) / np.bincount(bins) * len(chances)
        self.columns.append(Column(episode, span, weights))
        if len(self.columns) > 2 * COLUMNS:
            self.columns = [self.columns[index] for index in np.unique(self._shown())]

    def table(self) -> np.ndarray:
        """The weight at each pixel of the plot, with the oldest rows at the top."""
        ages = (np.arange(ROWS)[::-1] + 0.5) / ROWS * self._oldest()
        table = np.full((ROWS, len(self.columns)), np.nan)
        for index, (_, span, weights) in enumerate(self.columns):
            stored = ages < span
            table[stored, index] = weights[(ages[stored] / span * len(weights)).astype(int)]
        return table[:, self._shown()]

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (WIDTH, TOP + ROWS + FOOT), PAPER)
        image.paste(_coloured(self.table()), (LEFT, TOP))
        key = np.tile(np.logspace(POWERS[0], POWERS[-1], COLUMNS), (6, 1))
        image.paste(_coloured(key), (LEFT, 18))
        draw, bottom, right = ImageDraw.Draw(image), TOP + ROWS, LEFT + COLUMNS
        draw.rectangle((LEFT - 1, TOP - 1, right, bottom), outline=INK)
        for text, place, anchor in (
            ("Chance of a draw, against uniform replay", (2, 0), "la"),
            ("0.01x", (LEFT, 25), "la"),
            ("1x", (LEFT + COLUMNS * 2 // 3, 25), "ma"),
            ("10x", (right, 25), "ra"),
            (_short(self._oldest()), (LEFT - 4, TOP), "rt"),
            ("age", (LEFT - 4, TOP + ROWS // 2), "rm"),
            ("0", (LEFT - 4, bottom), "rb"),
            (str(self.columns[0].episode), (LEFT, bottom + 1), "la"),
            ("episode", (LEFT + COLUMNS // 2, bottom + 1), "ma"),
            (str(self.columns[-1].episode), (right, bottom + 1), "ra"),
        ):
            draw.text(place, text, INK, font(), anchor)
        return image

    def _oldest(self) -> int:
        return max(column.ages for column in self.columns)

    def _shown(self) -> np.ndarray:
        """For each pixel along the episodes, the nearest column."""
        episodes = [column.episode for column in self.columns]
        pixels = np.linspace(episodes[0], episodes[-1], COLUMNS)
        return np.interp(pixels, episodes, range(len(episodes))).round().astype(int)


def _coloured(weights: np.ndarray) -> Image.Image:
    powers = np.log10(np.nan_to_num(weights).clip(1e-9))
    pixels = np.stack([np.interp(powers, POWERS, channel) for channel in COLOURS.T], -1)
    pixels[np.isnan(weights)] = PAPER
    return Image.fromarray(pixels.astype(np.uint8))


def _short(count: int) -> str:
    if count < 10_000:
        return str(count)
    return f"{count / 1e3:.0f}k" if count < 1e6 else f"{count / 1e6:.1f}M"
