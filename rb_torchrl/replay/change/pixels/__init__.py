"""Finds reversed controls and turned rewards where states are images."""

from rb_torchrl.replay.change.pixels.detector import PixelDetector

__all__ = ["PixelDetector"]
