"""LightningModules that train on a replay buffer, and the commands that run them."""

from rb_torchrl.agent.episodes import Episode
from rb_torchrl.agent.layers import MLP
from rb_torchrl.agent.off_policy.algorithm import Algorithm
from rb_torchrl.agent.off_policy.module import OffPolicyModule
from rb_torchrl.agent.off_policy.standard import DQN, SAC, TD3
from rb_torchrl.agent.sarsa.module import SarsaModule

__all__ = ["DQN", "MLP", "SAC", "TD3", "Algorithm", "Episode", "OffPolicyModule", "SarsaModule"]
