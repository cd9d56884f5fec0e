"""The steps of `flat_quant` that Mosaic cannot lower as they stand, or that would slow it down.

Each gives the bits of its namesake in `kernels.flat_quant` or `core.rounding`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.rounding import from_bits, narrow, to_bits
from jaxcube.kernels.flat_quant import Arithmetic

_EXPONENT, _ONE = 0x7F800000, 0x3F800000
# The least quotient that rounds to a normal float32.
_NORMAL = 2.0**-126 * (1 - 2.0**-25)
# Adding this leaves a small float16, rounded to the nearest even integer, in the low bits.
_ROUNDER = 1.5 * 2**10


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """For numbers that are not negative. Mosaic's own float32 division is approximate."""
    with jax.enable_x64(True):
        wide = jnp.asarray(a, jnp.float64) * (1 / jnp.asarray(b, jnp.float64))
        return jnp.where(wide < _NORMAL, 0.0, wide).astype(jnp.float32)


def token_scaling(largest: Array, clip_ratio: Array, how: Arithmetic) -> tuple[Array, Array]:
    largest = jnp.where(jnp.isnan(largest), largest, how.round_y(largest))
    clip_ratio = jnp.where(clip_ratio > 0, clip_ratio, jnp.nan)
    factor = divide(divide(how.top, clip_ratio), largest)
    return divide(largest * clip_ratio, how.top), jnp.where(factor < jnp.inf, factor, 0.0)


def codes(y: Array, factor: Array) -> Array:
    """The int4 codes of a finite `y`, for a positive `factor`.

    Rounding to 11 bits takes four integer instructions, and a cast to float16 half of one. The cast
    will do once the factor's power of two is applied, which is exact: a value that then leaves
    float16's range has the code 0 or is clamped.
    """
    power = from_bits(to_bits(factor) & _EXPONENT)
    significand = from_bits(to_bits(factor) & 0x7FFFFF | _ONE)
    z = narrow(y * power, jnp.float16).astype(jnp.float32) * significand
    rounded = jnp.clip(z.astype(jnp.float16), -8, 7) + _ROUNDER
    return lax.bitcast_convert_type(rounded, jnp.int16).astype(jnp.int4)
