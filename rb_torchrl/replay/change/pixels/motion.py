"""Reduces two frames to which way their parts moved.

A *part* is a shade of one channel, a band of rows or a band of columns. It gains some pixels and
loses others, and it has moved from the centre of those lost to the centre of those gained. Only the
sign of that is kept, so a small sprite counts as much as a large one. A band gains the pixels that
come to stand out from their line, so it moves with a sprite on a light ground or a dark one.
"""

from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.jit import kernel

SHADES, ROW_BANDS, COLUMN_BANDS = 48, 14, 10
PARTS = SHADES + ROW_BANDS + COLUMN_BANDS
# For each part: whether it moved down, whether it moved right, and whether it changed at all.
FEATURES = 3 * PARTS
# Larger frames are thinned to about this many numbers.
MOST_PIXELS = 12_000
# Differences between pixels count from 1 / FINE.
FINE = 1024


@kernel
def _sum_changes(
    before: np.ndarray,
    after: np.ndarray,
    least: float,
    span: float,
    sums: np.ndarray,
    checksums: np.ndarray,
) -> None:
    """`sums[i, part, gained]` gathers the count, the rows and the columns of changed pixels.

    `checksums[i]` gets a number for each of the two frames, by which to tell equal ones.
    """
    count, channels, height, width = before.shape
    shades = max(SHADES // channels, 2)
    for i in range(count):
        for channel in range(channels):
            for y in range(height):
                old_line, new_line = before[i, channel, y], after[i, channel, y]
                old_sum = new_sum = plain_sum = changes = 0
                for x in range(width):  # In integers, which add fastest.
                    old, new = int(old_line[x] * FINE), int(new_line[x] * FINE)
                    old_sum, new_sum = old_sum + old * (x + 1), new_sum + new * (x + 1)
                    plain_sum, changes = plain_sum + old, changes | (old ^ new)
                weight = np.sqrt(channel * height + y + 2)
                checksums[i, 0] += weight * old_sum
                checksums[i, 1] += weight * new_sum
                background = plain_sum / FINE / width
                for x in range(width if changes else 0):
                    was, now = old_line[x], new_line[x]
                    if was == now:
                        continue
                    for step in range(4):
                        if step < 2:
                            shade = ((now if step else was) - least) / span * shades
                            part = channel * shades + int(min(max(shade, 0), shades - 1))
                            part, gained = part % SHADES, step
                        elif step == 2:
                            part = SHADES + y * ROW_BANDS // height
                            gained = int(abs(now - background) > abs(was - background))
                        else:
                            part = SHADES + ROW_BANDS + x * COLUMN_BANDS // width
                        sums[i, part, gained, 0] += 1
                        sums[i, part, gained, 1] += y
                        sums[i, part, gained, 2] += x


def _channels_first(images: np.ndarray) -> np.ndarray:
    """[n, channels, height, width]. Height and width are the largest pair of adjacent axes."""
    if images.dtype == bool:
        images = images.view(np.uint8)
    elif images.dtype not in (np.uint8, np.float32):
        images = images.astype(np.float32)
    while images.ndim < 4:
        images = images[..., None]
    sizes = np.array(images.shape[1:])
    first = 1 + int((sizes[:-1] * sizes[1:]).argmax())
    images = np.moveaxis(images, (first, first + 1), (-2, -1))
    return images.reshape(len(images), -1, *images.shape[-2:])


class View(NamedTuple):
    """Which channels to look at, and the range of their values."""

    first: float
    stop: float
    least: float
    span: float

    @classmethod
    def of(cls, image: np.ndarray, next_image: np.ndarray) -> Self:
        """In a stack of frames, only the newest shows what the action did."""
        before, after = _channels_first(image[:32]), _channels_first(next_image[:32])
        channels = before.shape[1]
        first, stop = 0, channels
        moved = (before != after).any((1, 2, 3))
        for shift in range(channels // 2, 0, -1):
            for older, newer, newest in ((after, before, channels - shift), (before, after, 0)):
                shifted = (older[:, :-shift] == newer[:, shift:]).all((1, 2, 3))
                if 2 * (shifted & moved).sum() > moved.sum():
                    first, stop = newest, newest + shift
        values = after[np.isfinite(after)]
        least, most = float(values.min(initial=0)), float(values.max(initial=0))
        return cls(first, stop, least, most - least or 1.0)

    def motion(self, image: np.ndarray, next_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, int8 [n, FEATURES], and the row that led to each row's image, or -1."""
        channels = slice(int(self.first), int(self.stop))
        before, after = (_channels_first(frames)[:, channels] for frames in (image, next_image))
        step = int(np.ceil(np.sqrt(before[0].size / MOST_PIXELS)))
        sums = np.zeros((len(image), PARTS, 2, 3), np.int64)
        thinned = before[..., ::step, ::step], after[..., ::step, ::step]
        checksums = np.zeros((len(image), 2))
        _sum_changes(*thinned, self.least, self.span, sums, checksums)
        lost, gained = sums[:, :, 0], sums[:, :, 1]
        features = gained * lost[..., :1] - lost * gained[..., :1]
        features[..., 0] = gained[..., 0] + lost[..., 0]
        return np.sign(features).astype(np.int8).reshape(len(image), FEATURES), _previous(checksums)


def _previous(checksums: np.ndarray) -> np.ndarray:
    """Goes by the frames, since the steps of several environments may take turns."""
    previous, led_to = [], dict[float, int]()
    for row, (start, end) in enumerate(checksums.tolist()):
        previous.append(led_to.pop(start, -1))
        led_to[end] = row
    return np.array(previous, np.int64)
