"""Weights and draws. A store knows slots, priorities and decays, and nothing of TorchRL."""
