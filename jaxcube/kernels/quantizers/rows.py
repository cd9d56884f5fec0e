"""Quantizing rows. They are cut into units, `[rows, units, size]`, each with a scale of its own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.fusion import row_max, unfused
from jaxcube.core.packing import merge_last, pack, unpack
from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.quantizer import Quantizer
from jaxcube.core.rounding import (
    FLOAT32_MANTISSA,
    cast,
    from_bits,
    magnitude_bits,
    multiply,
    nan_unless,
    ordered,
    times_power_of_two,
    to_bits,
)
from jaxcube.kernels.quantizers import codes, scales
from jaxcube.kernels.quantizers.scales import NAN_EXPONENT, Formula

_BIAS = 127
_TINY_BITS = _BIAS - 60 << FLOAT32_MANTISSA  # of 2^-60
_LIFT = 64  # the power of two that takes a tiny unit clear of the subnormals


@dataclass(frozen=True)
class Method:
    """A quantizer, with the formula of the operator that applies it."""

    quantizer: Quantizer
    formula: Formula


class Rows(NamedTuple):
    """Quantized rows: their stored bytes, and `[rows, units]` of scales, which in MX are uint8."""

    values: Array
    scale: Array
    offset: Array | None = None


class Unit(NamedTuple):
    """What turns a unit's values into codes. Each part is `[rows, units, 1]`."""

    scale: Array
    offset: Array | None
    power: Array  # of two, which is applied first
    factor: Array | None
    live: Array  # or else every code is 0


def quantize(x: Array, clip_ratio: Array, how: Method) -> Rows:
    """`x` is `[rows, width]`, with one clip ratio in all, or one for each row."""
    whole = functools.partial(in_units, quantizer=how.quantizer)
    unit = scaling(unfused(lambda x: extremes(whole(x), how), x), clip_ratio, how)
    encoded = unfused(lambda x, unit: encode(whole(x), unit, how), x, unit)
    encoded = merge_last(encoded)[:, : x.shape[1]]
    return with_scales(pack(encoded) if how.quantizer.per_byte == 2 else encoded, unit)


def in_units(x: Array, quantizer: Quantizer, per_byte: int = 1) -> Array:
    """Rows of values, or of bytes, as units. MX has an even number, and fills them with zeros."""
    size = quantizer.block // per_byte or x.shape[-1]
    x = pad_to_multiple(x, 2 * size) if quantizer.is_mx else x
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def extremes(units: Array, how: Method) -> Array:
    """Along a new last axis, integers whose maximum over any parts of a unit is that of the whole.

    They are the bits of its largest size or, with an offset, of its largest value and of the
    negated least one. A float `max` would flush subnormals, and may drop a NaN.
    """
    whole = np.dtype(f"i{units.dtype.itemsize}")  # twice as many 16-bit lanes fit in a vector
    sign = np.iinfo(whole).min

    def largest(measure: Callable[[Array], Array]) -> Array:
        bits = row_max(lambda a: measure(lax.bitcast_convert_type(a, whole)), units)
        value = lax.bitcast_convert_type(ordered(bits), units.dtype)
        return ordered(to_bits(value.astype(jnp.float32)))[..., None]

    if how.quantizer.symmetric:
        return largest(lambda bits: bits & ~sign)
    return jnp.concatenate([largest(ordered), largest(lambda bits: ordered(bits ^ sign))], -1)


def scaling(extremes: Array, clip_ratio: Array, how: Method) -> Unit:
    ratio = nan_unless(clip_ratio > 0, clip_ratio).reshape(-1, 1, 1)
    if how.quantizer.is_mx:
        largest = jnp.where(ratio == 1, extremes, magnitude_bits(from_bits(extremes) * ratio))
        exponent, vanishes = scales.shared_exponent(largest, how.quantizer, how.formula)
        power = jnp.where(vanishes, -_BIAS, jnp.maximum(_BIAS - exponent, -_BIAS))
        return Unit(exponent.astype(jnp.uint8), None, power, None, exponent != NAN_EXPONENT)
    largest = extremes.max(-1, keepdims=True)
    power = jnp.where(largest < _TINY_BITS, jnp.int32(_LIFT), 0)
    ends = times_power_of_two(from_bits(ordered(extremes)), power)
    high, low = ends[..., :1], None if how.quantizer.symmetric else -ends[..., 1:]
    lift = from_bits(_BIAS + power << FLOAT32_MANTISSA)
    scale, offset, factor = scales.linear(
        high, low, ratio, how.quantizer.element, how.formula, lift
    )
    if low is None:
        live = (largest > 0) & jnp.isfinite(scale)
        return Unit(scale, None, power, jnp.where(live, factor, 1), live)
    return Unit(scale, offset, power, factor, ~jnp.isnan(scale))


def normalised(units: Array, unit: Unit, how: Method) -> Array:
    """The values in units of their scale, offset included, and 0 wherever that is NaN."""
    z = times_power_of_two(units, unit.power)
    if unit.factor is None:
        return jnp.where(unit.live, z, 0)
    if unit.offset is None:
        z = scales.apply(z, unit.factor, how.formula)
    elif how.formula.divides:
        z = scales.apply(z, unit.factor, how.formula) + unit.offset
    else:
        z = multiply(z, unit.factor) + unit.offset
    return jnp.where(unit.live & ~jnp.isnan(z), z, 0)


def encode(units: Array, unit: Unit, how: Method) -> Array:
    return codes.encode(normalised(units, unit, how), how.quantizer)


def with_scales(values: Array, unit: Unit) -> Rows:
    return Rows(values, *jax.tree.map(lambda a: a[..., 0], (unit.scale, unit.offset)))


def decoded(values: Array, quantizer: Quantizer, convert: Any, *more: Array | None) -> Array:
    """`convert(levels, *more)` for stored bytes, in one pass. `more` broadcast with `values`."""

    def run(unpacked: Array, *more: Any) -> Array:
        return convert(codes.decode(unpacked, quantizer), *more)

    if quantizer.per_byte == 1:
        return run(values, *more)
    return unpack(values, run, *jax.tree.map(lambda a: a[..., None], more))


def restored(levels: Array, scale: Array, offset: Array | None) -> Array:
    """`(levels - offset) * scale`, where a uint8 scale is an E8M0 byte."""
    if scale.dtype == jnp.uint8:
        # 2^-127 is subnormal in float32, so the levels take the last halving.
        levels *= jnp.where(scale == 0, np.float32(0.5), 1)
        power = from_bits(jnp.maximum(scale, 1).astype(jnp.int32) << FLOAT32_MANTISSA)
        return levels * nan_unless(scale != NAN_EXPONENT, power)
    return (levels if offset is None else levels - usable_offset(scale, offset)) * scale


def usable_offset(scale: Array, offset: Array) -> Array:
    """The 950 gives a unit of zeros the offset 0 / 0, which must not spread."""
    return jnp.where((scale == 0) & jnp.isnan(offset), 0, offset)


def dequantize(rows: Rows, quantizer: Quantizer) -> Array:
    """Float32 for rows with any leading axes."""
    units = in_units(rows.values, quantizer, quantizer.per_byte)
    scale, offset = jax.tree.map(lambda a: a[..., None], rows[1:])
    values = decoded(units, quantizer, restored, scale, offset)
    width = rows.values.shape[-1] * quantizer.per_byte
    return merge_last(values)[..., :width]


def fake(x: Array, clip_ratio: Array, noise: Array | None, how: Method) -> Array:
    """`dequantize(quantize(x))` in the type of `x`, with a straight-through gradient."""
    units, noise = jax.tree.map(lambda a: in_units(a, how.quantizer), (x, noise))
    return merge_last(_fake(units, clip_ratio, noise, how))[:, : x.shape[1]]


def _scaling_of(units: Array, clip_ratio: Array, how: Method) -> Unit:
    return scaling(unfused(lambda units: extremes(units, how), units), clip_ratio, how)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _fake(units: Array, clip_ratio: Array, noise: Array | None, how: Method) -> Array:
    def round_trip(units: Array, unit: Unit, noise: Array | None) -> Array:
        levels = codes.levels(normalised(units, unit, how), how.quantizer, noise)
        return cast(restored(levels, unit.scale, unit.offset), units.dtype)

    return unfused(round_trip, units, _scaling_of(units, clip_ratio, how), noise)


@_fake.defjvp
def _fake_jvp(how: Method, primals: Any, tangents: Any) -> tuple[Array, Array]:
    units, ratio, noise = lax.stop_gradient(primals)
    z = normalised(units, _scaling_of(units, ratio, how), how)
    levels = codes.levels(z, how.quantizer, noise)
    own = primals[0].astype(jnp.float32), primals[1].reshape(-1, 1, 1)
    changes = tangents[0].astype(jnp.float32), tangents[1].reshape(-1, 1, 1)
    tangent = straight_through(own, changes, z, levels, how.quantizer, -1)
    return _fake(*primals, how), tangent.astype(units.dtype)


def straight_through(
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
    z: Array,
    levels: Array,
    quantizer: Quantizer,
    axis: int | None,
) -> Array:
    """The tangent of the restored values, from those of the values and of the clip ratio.

    Only the rounding is taken for the identity. The clamp blocks the gradient where it acts, and a
    float32 scale and its offset follow the extremes along `axis`. An MX scale moves in jumps.
    """
    (x, ratio), (dx, dratio), element = primals, tangents, quantizer.element
    reach = jnp.round(z) if quantizer.is_integer else z
    inside = (element.lowest <= reach) & (reach <= element.top)
    if quantizer.is_mx:
        return jnp.where(inside, dx, 0)

    def clipped_max_tangent(values: Array, slope: Array | float) -> Array:
        largest = lax.stop_gradient(values).max(axis, keepdims=True)
        peaks = (values == largest).astype(jnp.float32)
        change = (peaks * slope * dx).sum(axis, keepdims=True)
        return change / jnp.maximum(peaks.sum(axis, keepdims=True), 1) * ratio + largest * dratio

    if quantizer.symmetric:
        dscale = clipped_max_tangent(jnp.abs(x), jnp.sign(x)) / element.top
        return jnp.where(inside, dx, 0) + dscale * (levels - jnp.where(inside, z, 0))
    dhigh = clipped_max_tangent(x, 1)
    dscale = (dhigh + clipped_max_tangent(-x, -1)) / (element.top - element.lowest)
    return jnp.where(inside, dx, dhigh) + dscale * (levels - jnp.where(inside, z, element.top))
