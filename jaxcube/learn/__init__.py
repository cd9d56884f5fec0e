"""From float weights and their activations to W4A4 layers and checkpoints."""

from jaxcube.learn._factors import factorize, hadamard

__all__ = ["factorize", "hadamard"]
