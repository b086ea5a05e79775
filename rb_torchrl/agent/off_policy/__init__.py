"""One run of any off-policy TorchRL loss."""
