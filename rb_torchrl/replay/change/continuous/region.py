"""Where in the state space a change is: a few boxes, cut by a decision tree.

A region is an array [boxes, 2, variables] of lower and upper bounds. None is everywhere.
"""

import numpy as np

# Enough cuts to box in a ball in four dimensions.
DEPTH = 8
# A cut must be this far beyond chance, as a chi-squared with one degree of freedom.
LEAST_GAIN = 10
# Only this many variables, the most telling, are cut.
VARIABLES = 8
# A box is in the region if this share of its rows is odd. A changed motor shows only in the rows
# that use it, so this is well under a half.
ODD_SHARE = 0.25


def contains(region: np.ndarray | None, places: np.ndarray) -> np.ndarray:
    if region is None:
        return np.ones(len(places), bool)
    inside = np.zeros(len(places), bool)
    for low, high in region:
        cut = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
        values = places[:, cut]
        inside |= ((values > low[cut]) & (values <= high[cut])).all(1)
    return inside


def _gains(places: np.ndarray, odd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's values in order, and how much a cut after each lowers the Gini impurity."""
    order = np.argsort(places.T, axis=1)
    values, below = np.take_along_axis(places.T, order, 1), np.arange(1, len(odd))
    excess = np.cumsum((odd - odd.mean())[order], axis=1)[:, :-1]
    return values, excess**2 * (len(odd) / (below * below[::-1])) * (values[:, :-1] < values[:, 1:])


def _best_cut(places: np.ndarray, odd: np.ndarray) -> tuple[int, float] | None:
    """The variable and the value that best part the odd rows from the rest."""
    if not (places.size and 2 <= odd.sum() < len(odd)):
        return None
    values, gains = _gains(places, odd)
    variable, at = np.unravel_index(gains.argmax(), gains.shape)
    if gains[variable, at] < LEAST_GAIN * odd.var():
        return None
    return int(variable), float(values[variable, at : at + 2].mean(dtype=np.float64))


def enclose(places: np.ndarray, odd: np.ndarray) -> np.ndarray:
    """The region in which rows are odd."""
    everywhere = np.array([[-np.inf], [np.inf]]).repeat(places.shape[1], axis=1)
    telling = np.argsort(-_gains(places, odd)[1].max(1), kind="stable")[:VARIABLES]
    places = places[:, telling]
    boxes, waiting = [], [(everywhere, np.arange(len(odd)), 0)]
    while waiting:
        box, members, depth = waiting.pop()
        cut = _best_cut(places[members], odd[members]) if depth < DEPTH else None
        if cut:
            variable, value = cut
            lower, upper = box.copy(), box.copy()
            lower[1, telling[variable]] = upper[0, telling[variable]] = value
            below = places[members, variable] <= value
            waiting += [(lower, members[below], depth + 1), (upper, members[~below], depth + 1)]
        elif odd[members].sum() >= max(ODD_SHARE * len(members), 2):
            boxes.append(box)
    return np.array(boxes).reshape(len(boxes), *everywhere.shape)
