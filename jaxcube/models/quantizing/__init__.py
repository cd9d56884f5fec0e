"""From a float model's folder to a quantized one, a block at a time."""
