"""From a value in units of its scale to a code, and back. The value must not be NaN."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.quantizer import Element, Quantizer
from jaxcube.core.rounding import (
    FLOAT32_MANTISSA,
    from_bits,
    magnitude_bits,
    nan_unless,
    to_bits,
    with_sign_of,
)

# Adding this leaves a small float, rounded to the nearest even integer, in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_BIAS = 127
_BELOW_HALF = 0.49999997  # adding 0.5 itself would round this very value up


def levels(z: Array, quantizer: Quantizer, noise: Array | None = None) -> Array:
    """The format's value nearest to `z`, as float32. Beyond its range, the nearest end.

    With `noise`, uniform in [0, 1), each of the two neighbours is taken with the chance that
    leaves no bias.
    """
    element = quantizer.element
    if element.mantissa is None:
        return _round(jnp.clip(z, element.lowest, element.top), quantizer, noise).astype(
            jnp.float32
        )
    steps, exponent = _in_steps(z, element)
    step = from_bits(exponent - element.mantissa << FLOAT32_MANTISSA)
    return with_sign_of(to_bits(z), _round(steps, quantizer, noise).astype(jnp.float32) * step)


def encode(z: Array, quantizer: Quantizer) -> Array:
    """The codes of `levels(z)`, in the low bits of uint8."""
    element = quantizer.element
    if element.mantissa is None:
        return _round(jnp.clip(z, element.lowest, element.top), quantizer).astype(jnp.uint8)
    steps, exponent = _in_steps(z, element)
    binade = exponent - _BIAS - element.least_exponent
    code = _round(steps, quantizer) + (binade << element.mantissa)
    return (code | to_bits(z) >> 31 & 1 << element.bits - 1).astype(jnp.uint8)


def decode(codes: Array, quantizer: Quantizer) -> Array:
    """The float32 values of codes that are one to a byte, with the sign of four bits extended."""
    element, codes = quantizer.element, lax.bitcast_convert_type(codes, jnp.int8)
    if element.mantissa is None:
        return codes.astype(jnp.float32)
    wide, least = codes.astype(jnp.int32), element.least_exponent
    size = wide & (1 << element.bits - 1) - 1
    exponent_zero = _BIAS + least - 1 << FLOAT32_MANTISSA
    normal = from_bits((size << FLOAT32_MANTISSA - element.mantissa) + exponent_zero)
    # A subnormal code has no leading 1, and twice the step. For the others this is the larger.
    value = with_sign_of(wide, jnp.minimum(normal, 2 * normal - 2.0**least))
    return nan_unless(size != 0x7F, value) if element.bits == 8 else value


def _in_steps(z: Array, element: Element) -> tuple[Array, Array]:
    """The size of `z` in units of a small float's spacing there, and its biased exponent."""
    assert element.mantissa is not None
    size = jnp.minimum(magnitude_bits(z), np.float32(element.top).view(np.int32))
    exponent = jnp.maximum(size >> FLOAT32_MANTISSA, _BIAS + element.least_exponent)
    per_step = from_bits(2 * _BIAS + element.mantissa - exponent << FLOAT32_MANTISSA)
    return from_bits(size) * per_step, exponent


def _round(z: Array, quantizer: Quantizer, noise: Array | None = None) -> Array:
    """A small `z` as int32. XLA's own rounding and conversion take three times as long."""
    if noise is not None:
        below = jnp.floor(z)
        z = jnp.where(noise < z - below, below + 1, below)
    elif quantizer.rounding == "away":
        z = jnp.trunc(z + jnp.copysign(jnp.float32(_BELOW_HALF), z))
    return to_bits(z + _ROUNDER) - _ROUNDER.view(np.int32)
