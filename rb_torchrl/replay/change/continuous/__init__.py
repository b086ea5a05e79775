"""Finding changes where states never repeat. `docs/changes-continuous.md` gives the method.

detector     when to look, and what to conclude
screen       a cheap watch over every new row, which only raises suspicions
comparison   the test: do new rows and their old neighbours need a model each?
region       where in the state space a change is
fades        which rows are faded, and why
history      samples of the stored rows
model        scaling, and a small regression
"""

from rb_torchrl.replay.change.continuous.detector import ModelDetector

__all__ = ["ModelDetector"]
