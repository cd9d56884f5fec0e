"""FlatQuant's arithmetic: the Kronecker transform, and for each token a scale and integer codes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.fusion import folded_max, unfused
from jaxcube.core.packing import pack
from jaxcube.core.rounding import (
    FLOAT16_MANTISSA,
    divide,
    from_bits,
    magnitude_bits,
    nan_unless,
    round_mantissa,
    round_to,
    to_bits,
)
from jaxcube.kernels.product import product

Product = Callable[[Array, Array, DTypeLike], Array]

# Adding this leaves a small float, rounded to the nearest even integer, in the low bits.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Arithmetic:
    """The variant of the formulas that a device uses, and the width of the codes."""

    dtype: DTypeLike
    float16_range: bool = False  # Y overflows and underflows as float16 does
    divides_by_scale: bool = False  # the chip's kernel for tokens of one row
    bits: int = 4

    @property
    def top(self) -> int:
        """The largest code."""
        return 2 ** (self.bits - 1) - 1

    def round_y(self, y: Array) -> Array:
        return round_to(y, jnp.float16) if self.float16_range else self.round_z(y)

    def round_z(self, z: Array) -> Array:
        # Where float16's range would act on Z, the code is 0 or clamped anyway.
        return z if self.dtype == jnp.float32 else round_mantissa(z, FLOAT16_MANTISSA)


def transform(
    x: Array,
    p1: Array,
    p2: Array | None,
    dtype: DTypeLike,
    right: Product = product,
    left: Product = product,
) -> Array:
    """`p1 @ (token @ p2)` in float32 for `[tokens, M, N]`, with the inner product in `dtype`.

    Tokens are stacked for the right product, and set side by side for the left one.
    """
    tokens, m, n = x.shape
    if p2 is not None:
        x, n = right(x.reshape(tokens * m, n), p2, dtype), p2.shape[1]
    beside = x.reshape(tokens, m, n).transpose(1, 0, 2).reshape(m, tokens * n)
    return left(p1, beside, dtype).reshape(m, tokens, n).transpose(1, 0, 2)


def largest_magnitude(y: Array) -> Array:
    """max(abs(y)), or NaN if `y` holds one."""
    return from_bits(folded_max(magnitude_bits, y, 8).max())


def token_scaling(largest: Array, clip_ratio: Array, how: Arithmetic) -> tuple[Array, Array]:
    """A token's scale, and the factor that `codes` applies: 0 where every code is 0."""
    largest = jnp.where(jnp.isnan(largest), largest, how.round_y(largest))
    clip_ratio = nan_unless(clip_ratio > 0, clip_ratio)
    if how.divides_by_scale:
        scale = factor = largest * divide(clip_ratio, how.top)
    else:
        scale = divide(largest * clip_ratio, how.top)
        factor = _quotient(divide(how.top, clip_ratio), largest)
    return scale, jnp.where(jnp.isfinite(factor), factor, 0)


def _quotient(a: Array, b: Array) -> Array:
    """0 where `b` is, so that a zero token makes no infinity on the way."""
    return jnp.where(b == 0, 0, divide(a, jnp.where(b == 0, 1, b)))


def normalised(y: Array, factor: Array, how: Arithmetic) -> Array:
    """`y` in units of the scale."""
    y = how.round_y(y)
    return how.round_z(_quotient(y, factor) if how.divides_by_scale else y * factor)


def packed_codes(y: Array, factor: Array, how: Arithmetic) -> Array:
    """The int4 codes of `y`, flattened and packed."""
    codes = to_bits(jnp.clip(normalised(y, factor, how), -8, 7) + _ROUNDER).astype(jnp.uint8)
    return unfused(lambda codes, keep: jnp.where(keep, pack(codes.ravel()), 0), codes, factor > 0)


def skip_unless(active: Array | None, scale: Array, factor: Array) -> tuple[Array, Array]:
    """A token past the group total gets scale 0 and codes 0, whatever it holds."""
    if active is None:
        return scale, factor
    return jnp.where(active, scale, 0), jnp.where(active, factor, 0)


def quantize(
    y: Array, clip_ratio: Array, active: Array | None, how: Arithmetic
) -> tuple[Array, Array]:
    """The packed codes and the scale of one transformed token."""
    scale, factor = skip_unless(active, *token_scaling(largest_magnitude(y), clip_ratio, how))
    return packed_codes(y, factor, how), scale


def _levels(y: Array, clip_ratio: Array, how: Arithmetic) -> tuple[Array, Array, Array, Array]:
    largest = largest_magnitude(y)
    scale, factor = token_scaling(largest, clip_ratio, how)
    z = jnp.where(factor > 0, normalised(y, factor, how), 0)
    codes = jnp.clip(jnp.round(z), -how.top - 1, how.top)
    return largest, scale, z, jnp.where(codes == 0, 0, codes)  # integers have no -0


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def fake_quantize(y: Array, clip_ratio: Array, how: Arithmetic) -> Array:
    """Codes times scale. Only the rounding is straight-through: the scale has its gradient."""
    _, scale, _, codes = _levels(y, clip_ratio, how)
    return codes * scale


@fake_quantize.defjvp
def _fake_quantize_jvp(
    how: Arithmetic, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (y, clip_ratio), (dy, dclip) = primals, tangents
    largest, _, z, codes = _levels(*lax.stop_gradient(primals), how)
    inside = jnp.round(z) == codes
    peaks = jnp.where(jnp.abs(y) == largest, jnp.sign(y), 0)
    dlargest = (peaks * dy).sum() / jnp.maximum(jnp.abs(peaks).sum(), 1)
    dscale = dlargest * (clip_ratio / how.top) + dclip * (largest / how.top)
    tangent = jnp.where(inside, dy, 0) + dscale * (codes - jnp.where(inside, z, 0))
    return fake_quantize(y, clip_ratio, how), tangent
