"""Gaussian processes: models that predict each row from all the others, in closed form."""

import numpy as np

# The variance of an outcome's noise, as a share of its whole variance, that the models assume.
NOISE = 0.05


def covariances(causes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How alike the outcomes of centred causes are, and how alike a change of them would be."""
    linear = causes @ causes.T
    lengths = linear.diagonal()
    apart = np.sqrt(np.maximum(lengths[:, None] + lengths - 2 * linear, 0))
    falloff = np.exp(-apart)
    # An outcome is linear in the causes, but its slopes and offset vary with them (Matérn 3/2).
    outcomes = (1 + 2 * apart) * falloff**2 * (1 + linear) + 3 * linear + 1
    outcomes[np.diag_indices(len(causes))] += NOISE
    return outcomes, linear + 0.3 + (1 + apart) * falloff


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The inverse of the Cholesky factor. Going by halves is several times as fast as `inv`."""
    half = len(covariance) // 2
    if half <= 16:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    result = np.zeros_like(covariance)
    first = result[:half, :half] = whitener(covariance[:half, :half])
    across = covariance[half:, :half] @ first.T
    second = result[half:, half:] = whitener(covariance[half:, half:] - across @ across.T)
    result[half:, :half] = -second @ (across @ first)
    return result


def precisions(white: np.ndarray) -> np.ndarray:
    """How well each row can be predicted from all the others: one over its error's variance."""
    return np.einsum("ij,ij->j", white, white)[:, None]


def held_out_errors(white: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Each row's error when it is predicted from all the others."""
    return white.T @ (white @ outcomes) / precisions(white)
