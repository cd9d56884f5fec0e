"""The scale of some values, from their extremes: a float32 number, or in MX a power of two."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.quantizer import Element, Quantizer
from jaxcube.core.rounding import FLOAT32_MANTISSA, divide, from_bits, to_bits

NAN_EXPONENT = 255
_LEAST_NORMAL, _SUBNORMAL_STEP = 2.0**-126, 2.0**-149
# With these values of dst_type_max, a significand above 1.5 or 1.75 raises the exponent.
_CARRIES = {0: 0, 6: 0x3FFFFF, 7: 0x1FFFFF}


@dataclass(frozen=True)
class Formula:
    """The order of the float32 steps, in which operators and chips differ. By default, the 950's.

    With `a` the extent of the values, `c` the clip ratio and `Q` the extent of the codes, the scale
    is the "product" `a * (c / Q)`, the "quotient" `(a * c) / Q`, or the "inverse" of `(Q / c) / a`.
    """

    scale: Literal["product", "quotient", "inverse"] = "product"
    divides: bool = True  # values are divided by the scale, and not multiplied by its inverse
    least_scale: float = 0.0
    dst_type_max: float | None = None  # FlatQuant's rule for MX, in place of the quantizer's


class Scaling(NamedTuple):
    """`scale` and `offset` are stored. `factor` is what `apply` needs."""

    scale: Array
    offset: Array | None
    factor: Array


def linear(
    high: Array,
    low: Array | None,
    clip_ratio: Array,
    element: Element,
    formula: Formula,
    lift: Array | float = 1.0,
) -> Scaling:
    """For values from `low` to `high`, or with no `low`, of sizes up to `high`.

    XLA may flush subnormals, so tiny values come multiplied by `lift`, and `factor` suits those.
    Each step is taken in float64, and rounded as IEEE's float32 would be.
    """
    with jax.enable_x64(True):
        lift, ratio = jnp.asarray(lift, jnp.float64), clip_ratio.astype(jnp.float64)
        high = high.astype(jnp.float64) / lift
        extent = high if low is None else _rounded(high - low.astype(jnp.float64) / lift)
        steps = element.top if low is None else element.top - element.lowest
        # The stand-in for 0 keeps an infinity from `jax_debug_infs`.
        inverse = _quotient(_quotient(steps, ratio), jnp.where(extent == 0, 1, extent))
        inverse = jnp.where(extent == 0, 0, inverse)
        if formula.scale == "product":
            scale = _rounded(extent * _quotient(ratio, steps))
        elif formula.scale == "quotient":
            scale = _quotient(_rounded(extent * ratio), steps)
        else:
            scale = jnp.where(extent == 0, 0, _quotient(1, inverse))
        offset = None
        if low is not None:
            scale = jnp.maximum(scale, float(np.float32(formula.least_scale)))
            offset = (element.top - _quotient(_rounded(high * ratio), scale)).astype(jnp.float32)
            inverse = _quotient(1, scale)
        factor = scale * lift if formula.divides else inverse / lift
        subnormal = (scale / _SUBNORMAL_STEP).astype(jnp.int32)
        bits = jnp.where(scale < _LEAST_NORMAL, subnormal, to_bits(scale.astype(jnp.float32)))
        return Scaling(from_bits(bits), offset, factor.astype(jnp.float32))


def apply(values: Array, factor: Array, formula: Formula) -> Array:
    """`values` in units of their scale."""
    if not formula.divides:
        return values * factor
    if jax.__version_info__ < (0, 12):  # which on a CPU too would multiply by the reciprocal
        return divide(values, factor)

    def exact(values: Array, factor: Array) -> Array:
        return values / lax.optimization_barrier(factor)  # so that it is never a constant

    return lax.platform_dependent(values, factor, cpu=exact, default=divide)


def shared_exponent(largest: Array, quantizer: Quantizer, formula: Formula) -> tuple[Array, Array]:
    """The E8M0 byte of a block whose largest size has these bits, and whether its codes are all 0.

    A block that is not finite gets `NAN_EXPONENT`.
    """
    top, bound = quantizer.element.top, formula.dst_type_max
    own = largest >> FLOAT32_MANTISSA
    if (bound is None and quantizer.scale_rule == "down") or bound in _CARRIES:
        carried = largest + _CARRIES[int(bound or 0)] >> FLOAT32_MANTISSA
        exponent = jnp.maximum(carried - math.floor(math.log2(top)), 0)
        vanishes = exponent == 0
    else:
        inverse = np.float32(1) / np.float32(bound or top)
        scale = to_bits(from_bits(largest) * inverse)
        # A subnormal scale is judged by its cause. FlatQuant never rounds one up.
        least = math.inf if bound else (_LEAST_NORMAL + _SUBNORMAL_STEP) / 2 / float(inverse)
        subnormal = (largest > _bits_at_most(least)).astype(jnp.int32)
        normal = scale + 0x7FFFFF >> FLOAT32_MANTISSA
        exponent = jnp.where(scale >> FLOAT32_MANTISSA > 0, normal, subnormal)
        vanishes = largest == 0
    vanishes = vanishes if bound is None else own == 0
    return jnp.where(own < NAN_EXPONENT, exponent, NAN_EXPONENT), vanishes


def _bits_at_most(number: float) -> np.int32:
    """The bits of the largest float32 that does not exceed `number`."""
    nearest = np.float32(number)
    return nearest.view(np.int32) - np.int32(float(nearest) > number)


def _rounded(x: Array) -> Array:
    on_grid = jnp.round(x / _SUBNORMAL_STEP) * _SUBNORMAL_STEP
    return jnp.where(abs(x) < _LEAST_NORMAL, on_grid, lax.reduce_precision(x, 8, FLOAT32_MANTISSA))


def _quotient(a: Array | float, b: Array | float) -> Array:
    """As in `divide`, a plain division would be narrowed to an approximate one on a GPU."""
    return _rounded(jnp.asarray(a * (1 / b)))
