"""min(max(x, low), high) on bits, because float comparisons flush subnormals and equate zeros."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.rounding import ordered


def clamp(
    elementwise: Callable[..., Array], operands: dict[str, Array], count: Array | None
) -> Array:
    """Clamp `x` between `min` and `max` by a device's schedule, and zero it from `count` on."""
    dtype = operands["x"].dtype
    integers = {name: _as_integers(a) for name, a in operands.items()}
    bits = elementwise(partial(_clamp_bits, dtype), integers)
    bits = bits if count is None else jnp.where(before(count, bits.shape), bits, 0)
    return lax.bitcast_convert_type(bits, dtype)


def before(count: Array, shape: tuple[int, ...]) -> Array:
    """Whether each element of a row-major array is among the first `count`."""
    return lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape) < count


def _as_integers(a: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):
        return a
    return lax.bitcast_convert_type(a, np.dtype(f"i{a.dtype.itemsize}"))


def _clamp_bits(
    dtype: np.dtype, x: Array, min: Array | None = None, max: Array | None = None
) -> Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.clip(x, min, max)
    magnitude = x.dtype.type(np.iinfo(x.dtype).max)
    infinity = np.array(np.inf, dtype).view(x.dtype)

    def is_nan(bits: Array) -> Array:
        return bits & magnitude > infinity

    low = jnp.asarray(infinity | ~magnitude if min is None else min)
    high = jnp.asarray(infinity if max is None else max)
    # A NaN bound takes the place of the other one too, so that the result is that NaN.
    low = jnp.where(is_nan(high), high, low)
    high = jnp.where(is_nan(low), low, high)
    return jnp.where(is_nan(x), x, ordered(jnp.clip(ordered(x), ordered(low), ordered(high))))
