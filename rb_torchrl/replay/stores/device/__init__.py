"""The store for a GPU: sums of blocks of rows, in plain torch.

    weights          | 1  2  0  6 | 3  0  1  0 | ...
    running sums     | 1  3  3  9 | 3  3  4  4 | ...      one random number picks a row here,
    blocks' totals              9            4   ...      after another has picked a block here

Both are kept as logarithms, so there is no common factor that the host would have to watch. A draw
or an update has fixed shapes, takes every setting from the device, and reads nothing back. So it
never waits, and a CUDA graph of it follows later writes and settings.
"""

from rb_torchrl.replay.stores.device.store import DeviceStore

__all__ = ["DeviceStore"]
