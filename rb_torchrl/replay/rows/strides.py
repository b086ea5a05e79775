"""How many environments take turns in a flat storage, where rows do not hold their next state."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MOST_ENVIRONMENTS = 1024
# The regression has this many rows at most, and eight for each of at most this many variables.
FITTED_ROWS, VARIABLES = 512, 12


def _liveliest(values: np.ndarray, count: int) -> np.ndarray:
    """The columns that vary most, in standard units."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0).clip(-1e30, 1e30)
    spread = values.std(0)
    chosen = np.argsort(-spread, kind="stable")[: min(count, np.count_nonzero(spread))]
    return (values[:, chosen] - values[:, chosen].mean(0)) / spread[chosen]


def find_stride(states: np.ndarray, actions: np.ndarray) -> int:
    """The lag at which consecutive rows' states and actions clearly best predict a later state."""
    rows = min(FITTED_ROWS, len(states) // 2)
    count = min(VARIABLES, rows // 16)
    states = _liveliest(states, count)
    if not states.size:
        return 1
    causes = np.hstack([np.ones((len(states), 1)), states, _liveliest(actions, count)])
    basis = np.linalg.qr(causes[:rows])[0]
    later = sliding_window_view(states, rows, 0)[1 : MOST_ENVIRONMENTS + 1]  # [lags, states, rows]

    def unexplained(windows: np.ndarray) -> np.ndarray:
        total = np.einsum("lsr,lsr->l", windows, windows)
        fitted = (np.ascontiguousarray(windows).reshape(-1, rows) @ basis) ** 2
        fitted = fitted.reshape(len(windows), -1, basis.shape[1]).sum(1)
        return (total - fitted.sum(1) + 1e-9) / (total - fitted[:, 0] + 1e-9)  # Beyond the mean.

    next_row = unexplained(later[:1])[0]
    if next_row < 0.5:  # One environment, as is usual.
        return 1
    shares = np.concatenate([unexplained(later[at : at + 64]) for at in range(0, len(later), 64)])
    best = int(np.argmax(shares <= 1.2 * shares.min() + 1e-3))  # Not a multiple of it.
    return best + 1 if shares[best] < next_row / 2 else 1
