"""Random numbers of one's own, from code that draws from torch's global generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Randomness:
    """Inside `use`, what torch draws depends on `seed` and on earlier uses alone."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.states: dict[str, Tensor] = {}  #: by type of device; all there is to save

    @contextmanager
    def use(self, device: torch.device) -> Iterator[None]:
        generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            generators["cuda"] = torch.cuda.default_generators[device.index or 0]
        outside = {kind: generator.get_state() for kind, generator in generators.items()}
        for kind, generator in generators.items():
            if kind in self.states:
                generator.set_state(self.states[kind].cpu())
            else:
                generator.manual_seed(self.seed)
        try:
            yield
        finally:
            for kind, generator in generators.items():
                self.states[kind] = generator.get_state()
                generator.set_state(outside[kind])
