"""Finding changes where states never repeat. `docs/method.md` gives the method.

detector     what to compare, and what to conclude
schedule     when the next look is due
screen       a cheap watch over every new row, which only raises suspicions
comparison   new rows against old ones: whether the world has changed, where, and since when
evidence     which rows and outcomes count in a comparison
two_worlds   the test for a clear change, of any shape
shift        the test for a slight change, of a simple shape
verdict      what a test has found
region       boxes around the states in which a change shows
review       testing faded rows against new ones
fades        which rows are faded, and why
samples      choosing and reading stored rows
process      Gaussian processes
model        scaling, and small fits
threads      keeping matrix products on one thread
"""

from rb_torchrl.replay.change.continuous.detector import ModelDetector

__all__ = ["ModelDetector"]
