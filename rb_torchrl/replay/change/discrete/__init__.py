"""Finds changes where states repeat, by comparing rows of equal state and action."""

from rb_torchrl.replay.change.discrete.detector import EqualRowsDetector

__all__ = ["EqualRowsDetector"]
