"""Which steps share one of XLA's loops, where its own choice is slow."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.integers import ceil_div

_VECTOR = 16  # elements


def unfused(compute: Callable[..., Array], *arrays: Any) -> Array:
    """`compute(*arrays)` in a loop of its own on the CPU, where fusing would spoil both loops.

    XLA never fuses across a branch. A barrier does nearly as well, but slows short tokens.
    """
    compute = jax.jit(compute)  # traced once

    def never(*arrays: Any) -> Array:
        return jnp.zeros_like(compute(*arrays))

    def in_a_branch(*arrays: Any) -> Array:
        return lax.cond(lax.optimization_barrier(True), compute, never, *arrays)

    return lax.platform_dependent(*arrays, cpu=in_a_branch, default=compute)


def folded_max(measure: Callable[[Array], Array], a: Array, parts: int, axis: int = 0) -> Array:
    """The maximum of `measure(a)` along `axis`, which is not empty.

    XLA's own reduction is slow, and would store all of `measure(a)`. So `parts` slices are combined
    first, in the loop that measures them.
    """
    return _fold(measure, a, parts, axis).max(axis)


def row_max(measure: Callable[[Array], Array], a: Array) -> Array:
    """`folded_max` along the last axis, with XLA's reduction left as little as can be."""
    *lead, length = a.shape
    while length >= 16 * _VECTOR:
        a = lax.optimization_barrier(_fold(measure, a, 16, a.ndim - 1))
        length, measure = a.shape[-1], lambda a: a
    # A short row fills few vectors, so one loop runs through all the rows, joining neighbours.
    while neighbours := next((n for n in (8, 4, 2) if length % n == 0), 0):
        a = _fold(measure, a.ravel().reshape(-1, neighbours), neighbours, 1).ravel()
        a, length, measure = lax.optimization_barrier(a), length // neighbours, lambda a: a
    return folded_max(measure, a.ravel().reshape(*lead, length), 4, len(lead))


def _fold(measure: Callable[[Array], Array], a: Array, parts: int, axis: int) -> Array:
    length = a.shape[axis]
    size = ceil_div(length, parts)
    starts = [min(start, length - size) for start in range(0, length, size)]
    slices = [lax.slice_in_dim(a, start, start + size, axis=axis) for start in starts]
    return functools.reduce(jnp.maximum, map(measure, slices))
