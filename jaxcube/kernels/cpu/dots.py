"""The forms of a matrix product that XLA runs quickly on a CPU. None changes a result."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.padding import pad_to
from jaxcube.core.rounding import round_to
from jaxcube.kernels.schedule import auto_shards


def casts_slowly(x: Array) -> bool:
    """Whether the CPU would widen `x` one element at a time, as it does short rows of float16."""
    return x.dtype == jnp.float16 and x.shape[-1] in range(64)


def widened(x: Array, dtype: DTypeLike) -> Array:
    """`round_to(x, dtype)`, with short rows joined into a long one first."""
    if not casts_slowly(x) or auto_shards(x) > 1:
        return round_to(x, dtype)
    return lax.optimization_barrier(round_to(x.ravel(), dtype)).reshape(x.shape)


def needs_no_widening(a: Array, b: Array, k: int) -> bool:
    """Whether the CPU is faster on 16-bit operands as they are, which holds for long sums only."""
    return a.dtype == b.dtype == jnp.bfloat16 and k not in range(257)


def at_least_two(a: Array, axis: int) -> Array:
    """XLA multiplies integers, or bfloat16 as it is, many times more slowly by one than by two."""
    return pad_to(a, 2, axis) if a.shape[axis] == 1 else a
