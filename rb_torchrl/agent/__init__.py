"""The paper's agent, as a LightningModule that trains a population of independent runs."""

from rb_torchrl.agent.episodes import Episode
from rb_torchrl.agent.module import SarsaModule

__all__ = ["Episode", "SarsaModule"]
