"""Building blocks for the Numba kernels."""
