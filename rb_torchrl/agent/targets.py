"""The public name of `SarsaModule`'s TD targets."""

from rb_torchrl.agent.sarsa.targets import RULES, Successor

__all__ = ["RULES", "Successor"]
