"""The tree store: Numba, CPU, O(log N) for each draw, update and write."""

from rb_torchrl.replay.tree.store import TreeStore

__all__ = ["TreeStore"]
