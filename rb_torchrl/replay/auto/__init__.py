"""`tau="auto"`: fade a group's old rows when its new ones lead somewhere else."""

from rb_torchrl.replay.auto.watch import Watch, outcomes

__all__ = ["Watch", "outcomes"]
