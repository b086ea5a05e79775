"""`tau="auto"`: finds the rows that newer ones contradict. Nothing here knows of TorchRL."""
