"""Coarse cells over continuous features: cuts at quantiles along the principal axes.

Cuts are fitted to the stored rows, so they depend on neither the centre nor the scale of the
data. They stay put until they serve the stored rows clearly worse than new ones would.
"""

import numpy as np

from rb_torchrl.jit import kernel
from rb_torchrl.replay.features import WIDTH
from rb_torchrl.streams import mix

# Up to 64 cells over the state, and 4 over a continuous action. Finer ones count rows alone.
STATE_CUTS, ACTION_CUTS = 6, 2
CUT = np.dtype([("normal", "f8", WIDTH), ("threshold", "f8")])
# An axis with less than this share of the first one's variance is noise, or rounding.
WEAKEST_AXIS = 0.01
# New cuts must spread the rows over this many times more cells, counted by entropy.
WORTHWHILE = 1.4


@kernel
def locate(
    features: np.ndarray, partitions: np.ndarray, cuts: np.ndarray, keys: np.ndarray
) -> None:
    """Add to each row's key a hash of its side of each cut. Cuts of zeros add nothing."""
    heights, cells, start = np.empty(len(keys)), np.zeros(len(keys), np.uint64), 0
    while start < len(keys):
        stop = start + 1
        while stop < len(keys) and stop - start < 512 and partitions[stop] == partitions[start]:
            stop += 1
        height, cell = heights[start:stop], cells[start:stop]
        for cut in cuts[partitions[start]]:
            for i in range(len(height)):
                height[i] = 0.0
            for feature in range(len(features)):
                values, slope = features[feature, start:stop], cut.normal[feature]
                for i in range(len(height)):
                    height[i] += slope * values[i]
            for i in range(len(height)):
                cell[i] += cell[i] + np.uint64(height[i] > cut.threshold)
        start = stop
    for i in range(len(keys)):
        keys[i] += np.int64(mix(cells[i] << np.uint64(8 * cuts.shape[1])))


def fit(features: np.ndarray, count: int) -> np.ndarray:
    """`count` cuts for a sample, [width, rows]. With fewer axes than cuts, some take several."""
    cuts = np.zeros(count, CUT)
    # Outliers would otherwise set the scale, and take an axis each.
    low, high = np.quantile(features, [0.01, 0.99], axis=1, keepdims=True, method="nearest")
    clipped = features.clip(low, high)
    live = np.flatnonzero(high > low)
    if not len(live):
        return cuts
    spread = clipped[live].std(1, keepdims=True) + np.finfo(float).tiny
    standard = (clipped[live] - clipped[live].mean(1, keepdims=True)) / spread
    variances, axes = np.linalg.eigh(standard @ standard.T)
    axes = axes[:, variances >= WEAKEST_AXIS * variances[-1]].T[::-1][:count]
    for number, axis in enumerate(axes):
        own = cuts[number :: len(axes)]
        normal = axis / spread[:, 0]
        own["normal"][:, live] = normal
        own["threshold"] = _between_values(normal @ features[live], len(own))
    return cuts


def _between_values(heights: np.ndarray, count: int) -> np.ndarray:
    """Thresholds near equally spaced quantiles, in gaps, so that ties fall on one side."""
    values, counts = np.unique(heights, return_counts=True)
    if len(values) == 1:
        return values
    shares = counts.cumsum()[:-1] / len(heights)
    wanted = np.arange(1, count + 1)[:, None] / (count + 1)
    return ((values[:-1] + values[1:]) / 2)[np.abs(shares - wanted).argmin(1)]


def effective_cells(features: np.ndarray, cuts: np.ndarray) -> float:
    """exp of the entropy of a sample's cells."""
    keys = np.zeros(features.shape[1], np.int64)
    locate(features, np.zeros_like(keys), cuts[None], keys)
    shares = np.unique(keys, return_counts=True)[1] / len(keys)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def improve(features: np.ndarray, cuts: np.ndarray) -> bool:
    """Replace `cuts` if new ones serve a sample clearly better, and say whether they did."""
    current = effective_cells(features, cuts)
    if WORTHWHILE * current >= 2 ** len(cuts):
        return False
    fresh = fit(features, len(cuts))
    better = effective_cells(features, fresh) > WORTHWHILE * current
    if better:
        cuts[:] = fresh
    return better
