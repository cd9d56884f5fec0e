"""Float arithmetic that XLA cannot rewrite.

Left alone, XLA drops a cast to 16 bits and back, turns a division into a product with the
reciprocal, and fuses a product with the next sum. Each of those changes bits.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

BFLOAT16_MANTISSA = 7
FLOAT16_MANTISSA = 10
FLOAT32_MANTISSA = 23


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: Array) -> Array:
    """Integers that order like abs(x), with NaN on top. A float `max` may drop a NaN."""
    return to_bits(x) & 0x7FFFFFFF


def ordered(bits: Array) -> Array:
    """A float's bits as an integer that orders as the float does, and back."""
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & jnp.iinfo(bits.dtype).max)


def with_sign_of(bits: Array, size: Array) -> Array:
    """`size`, which is not negative, with the sign of the int32 `bits`."""
    return from_bits(to_bits(size) | bits & -(2**31))


def nan_unless(condition: Array, x: Array) -> Array:
    """`x` or NaN, with no NaN among the operands for `jax_debug_nans` to blame."""
    return from_bits(jnp.where(condition, to_bits(x), 0x7FC00000))


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`, really rounded: the barrier keeps a later widening from undoing the cast."""
    return lax.optimization_barrier(x.astype(dtype))


def cast(x: Array, dtype: DTypeLike) -> Array:
    """Float32 as `dtype`, with no gradient. A CPU rounds to bfloat16 twice as fast by integers."""
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    bits = jnp.where(jnp.isnan(x), 0x7FC0, to_bits(round_mantissa(x, BFLOAT16_MANTISSA)) >> 16)
    return lax.bitcast_convert_type(bits.astype(jnp.int16), dtype)


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """The values of `dtype` nearest to `x`, as float32."""
    if dtype == jnp.float32:
        return x.astype(jnp.float32)
    if dtype == jnp.bfloat16:
        return lax.reduce_precision(
            x.astype(jnp.float32), exponent_bits=8, mantissa_bits=BFLOAT16_MANTISSA
        )
    # The CPU keeps a trip through float16, and a barrier would cost it a pass over memory.
    return lax.platform_dependent(
        x,
        cpu=lambda x: x.astype(dtype).astype(jnp.float32),
        default=lambda x: narrow(x, dtype).astype(jnp.float32),
    )


def widen_by_bits(x: Array) -> Array:
    """Float16 as float32, in integer steps, which carry no gradient."""
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32)
    size = bits & 0x7FFF
    exponent_step = jnp.where(size >= 0x7C00, jnp.int32(255 - 31), 127 - 15)
    normal = (size << FLOAT32_MANTISSA - FLOAT16_MANTISSA) + (exponent_step << FLOAT32_MANTISSA)
    subnormal = to_bits(size.astype(jnp.float32) * 2.0**-24)
    return from_bits(jnp.where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16)


def round_mantissa(x: Array, kept: int) -> Array:
    """Round float32 to `kept` mantissa bits, ties to even. A NaN may come out as anything."""
    dropped = FLOAT32_MANTISSA - kept
    bits = to_bits(x)
    return from_bits((bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) & -(1 << dropped))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def keep_mantissa(x: Array, kept: int, truncate: bool = False) -> Array:
    """Float32 with `kept` mantissa bits, rounded or cut. Gradients pass straight through."""
    if truncate:
        return from_bits(to_bits(x) & -(1 << FLOAT32_MANTISSA - kept))
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=kept)


keep_mantissa.defjvp(lambda kept, cut, xs, dxs: (keep_mantissa(xs[0], kept, cut), dxs[0]))


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """The correctly rounded float32 quotient.

    A quotient of two float32 values lies at least 2^-49 from a tie, so the two float64 roundings
    cannot move it across one. A plain float64 division would be narrowed back to float32.
    """
    with jax.enable_x64(True):
        wide = jnp.asarray(a, jnp.float64) * (1 / jnp.asarray(b, jnp.float64))
        return lax.reduce_precision(wide, 8, FLOAT32_MANTISSA).astype(jnp.float32)


def multiply(a: Array, b: ArrayLike) -> Array:
    """The float32 product, rounded on its own: the select hides it from a sum that follows."""
    product = a * b
    return jnp.where(jnp.isnan(product), jnp.abs(product), product)


def times_power_of_two(x: Array, power: Array) -> Array:
    """`x * 2**power` in float32, for a subnormal `x` too. The power -127 gives a signed zero."""
    wide, factor = x.astype(jnp.float32), from_bits(power + 127 << FLOAT32_MANTISSA)
    if x.dtype == jnp.float16:  # whose subnormals are normal in float32
        return wide * factor
    size = magnitude_bits(wide)
    steps = with_sign_of(to_bits(wide), size.astype(jnp.float32))
    step = from_bits(jnp.maximum(power + 127 - 149, 0) << FLOAT32_MANTISSA)
    is_subnormal = size < 1 << FLOAT32_MANTISSA
    return jnp.where(is_subnormal, steps, wide) * jnp.where(is_subnormal, step, factor)
