"""TorchRL's sampler interface, over the stores and the change detectors."""
