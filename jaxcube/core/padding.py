"""Zeros after the end of an axis."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.integers import round_up


def pad_to(a: Array, length: int, axis: int = -1) -> Array:
    """An `a` that is long enough comes back as it is."""
    widths = [(0, 0, 0)] * a.ndim
    widths[axis] = (0, length - a.shape[axis], 0)
    return lax.pad(a, jnp.zeros((), a.dtype), widths) if widths[axis][1] > 0 else a


def pad_to_multiple(a: Array, multiple: int, axis: int = -1) -> Array:
    return pad_to(a, round_up(a.shape[axis], multiple), axis)
