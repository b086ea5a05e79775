"""Coarse cells over continuous features: cuts at quantiles along the principal axes.

Cuts are fitted to the stored rows, so they depend on neither the centre nor the scale of the
data. They stay put until they serve the stored rows clearly worse than new ones would. A cut is a
column: its normal, then its threshold.
"""

import numpy as np

from rb_torchrl.replay.rows.hashing import CUTS
from rb_torchrl.replay.rows.layout import WIDTH

SHAPE = (2 * WIDTH + 1, CUTS)
# Up to 64 cells over the state, and 4 over a continuous action. Finer ones count rows alone.
SIDES = ((slice(0, WIDTH), slice(0, 6)), (slice(WIDTH, 2 * WIDTH), slice(6, CUTS)))
# An axis with less than this share of the first one's variance is noise, or rounding.
WEAKEST_AXIS = 0.01
# New cuts must spread the rows over this many times more cells, counted by entropy.
WORTHWHILE = 1.4


def _fit(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Normals and thresholds for a sample. With fewer axes than cuts, some take several."""
    normals, thresholds = np.zeros((len(features), count)), np.zeros(count)
    # Outliers would otherwise set the scale, and take an axis each.
    low, high = np.quantile(features, [0.01, 0.99], axis=1, keepdims=True, method="nearest")
    live = np.flatnonzero(high > low)
    if not len(live):
        return normals, thresholds
    clipped = features.clip(low, high)[live]
    spread = clipped.std(1, keepdims=True) + 1e-150
    standard = (clipped - clipped.mean(1, keepdims=True)) / spread
    variances, axes = np.linalg.eigh(standard @ standard.T)
    axes = axes[:, variances >= WEAKEST_AXIS * variances[-1]].T[::-1][:count]
    for number, axis in enumerate(axes):
        own, normal = slice(number, None, len(axes)), axis[:, None] / spread
        normals[live, own] = normal
        thresholds[own] = _between_values(normal[:, 0] @ features[live], len(thresholds[own]))
    return normals, thresholds


def _between_values(heights: np.ndarray, count: int) -> np.ndarray:
    """Thresholds near equally spaced quantiles, in gaps, so that ties fall on one side."""
    values, counts = np.unique(heights, return_counts=True)
    if len(values) == 1:
        return values
    shares = counts.cumsum()[:-1] / len(heights)
    wanted = np.arange(1, count + 1)[:, None] / (count + 1)
    return ((values[:-1] + values[1:]) / 2)[np.abs(shares - wanted).argmin(1)]


def _effective_cells(features: np.ndarray, normals: np.ndarray, thresholds: np.ndarray) -> float:
    """exp of the entropy of a sample's cells."""
    counts = np.bincount(np.packbits(features.T @ normals > thresholds, axis=1)[:, 0])
    shares = counts[counts > 0] / counts.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def improve(features: np.ndarray, cuts: np.ndarray) -> bool:
    """Replace cuts where new ones serve a sample, [features, rows], clearly better."""
    improved = False
    for side, own in SIDES:
        used = np.flatnonzero(features[side].any(1)) + side.start
        sample, count = features[used], own.stop - own.start
        needed = WORTHWHILE * _effective_cells(sample, cuts[used, own], cuts[-1, own])
        if len(used) and needed < 2**count:
            normals, thresholds = _fit(sample, count)
            if _effective_cells(sample, normals, thresholds) > needed:
                cuts[:, own], improved = 0, True
                cuts[used, own], cuts[-1, own] = normals, thresholds
    return improved
