"""Which steps share one of XLA's loops, where its own choice is slow."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.integers import ceil_div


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
    length = a.shape[axis]
    size = ceil_div(length, parts)
    starts = [min(start, length - size) for start in range(0, length, size)]
    slices = [lax.slice_in_dim(a, start, start + size, axis=axis % a.ndim) for start in starts]
    return functools.reduce(jnp.maximum, map(measure, slices)).max(axis)
