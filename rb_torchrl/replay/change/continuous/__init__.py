"""Finding changes where states never repeat. `docs/changes-continuous.md` gives the method.

detector     when to look, and what to conclude
screen       a cheap watch over every new row, which only raises suspicions
comparison   new rows against old ones: whether the world has changed, where, and since when
two_worlds   the statistical test behind a comparison
region       boxes around the states in which a change shows
review       testing faded rows against new ones
fades        which rows are faded, and why
samples      choosing and reading stored rows
model        scaling, and small fits
threads      keeping matrix products on one thread
"""

from rb_torchrl.replay.change.continuous.detector import ModelDetector

__all__ = ["ModelDetector"]
