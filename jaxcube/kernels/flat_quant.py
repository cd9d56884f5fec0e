"""FlatQuant's arithmetic: the Kronecker transform, and for each token a scale and integer codes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.fusion import folded_max, unfused
from jaxcube.core.packing import merge_last, pack
from jaxcube.core.quantizer import Quantizer, as_quantizer
from jaxcube.core.rounding import (
    BFLOAT16_MANTISSA,
    FLOAT16_MANTISSA,
    from_bits,
    keep_mantissa,
    magnitude_bits,
    nan_unless,
    round_mantissa,
    round_to,
)
from jaxcube.kernels.product import product
from jaxcube.kernels.quantizers import codes, rows, scales
from jaxcube.kernels.quantizers.rows import Method
from jaxcube.kernels.quantizers.scales import Formula

Product = Callable[[Array, Array, DTypeLike], Array]

_LEAST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Arithmetic:
    """The variant of the formulas that a device uses, and the width of the codes."""

    dtype: DTypeLike
    float16_range: bool = False  # Y overflows and underflows as float16 does
    divides_by_scale: bool = False  # the chip's kernel for tokens of one row
    bits: int = 4

    @property
    def quantizer(self) -> Quantizer:
        return as_quantizer(f"int{self.bits}")

    @property
    def top(self) -> float:
        """The largest code."""
        return self.quantizer.element.top

    @property
    def formula(self) -> Formula:
        return Formula() if self.divides_by_scale else Formula("quotient", divides=False)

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
    scale, _, factor = scales.linear(largest, None, clip_ratio, how.quantizer.element, how.formula)
    # A CPU would not keep a subnormal scale through any later step, so no device does.
    scale = jnp.where(scale < _LEAST_NORMAL, 0, scale)
    return scale, jnp.where(jnp.isfinite(factor), factor, 0)


def normalised(y: Array, factor: Array, how: Arithmetic) -> Array:
    """`y` in units of the scale. It means nothing where `factor` is 0."""
    factor = jnp.where(factor == 0, 1, factor) if how.divides_by_scale else factor
    return how.round_z(scales.apply(how.round_y(y), factor, how.formula))


def packed_codes(y: Array, factor: Array, how: Arithmetic) -> Array:
    """The int4 codes of `y`, flattened and packed."""
    encoded = codes.encode(normalised(y, factor, how), how.quantizer)
    return unfused(lambda codes, keep: jnp.where(keep, pack(codes.ravel()), 0), encoded, factor > 0)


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


def quantize_mx(y: Array, dtype: DTypeLike, dst_type_max: float) -> tuple[Array, Array]:
    """Packed FP4 codes `[size / 2]` and scale bytes `[ceil(size / 64), 2]` of one token."""
    how = Method(as_quantizer("mxfp4"), Formula(dst_type_max=dst_type_max))
    values, scale, _ = rows.quantize(_for_mx(y, dtype).reshape(1, -1), jnp.float32(1), how)
    return values[0], scale.reshape(-1, 2)


def fake_quantize_as(y: Array, dtype: DTypeLike, clip_ratio: Array, how: Method) -> Array:
    """Any quantizer on transformed tokens. MXFP4 with its defaults is that of `quantize_mx`."""
    if how.quantizer == as_quantizer("mxfp4"):
        how = Method(how.quantizer, Formula(dst_type_max=0))
    flat = merge_last(_for_mx(y, dtype) if how.quantizer.is_mx else y)
    return rows.fake(flat, clip_ratio, None, how).reshape(y.shape)


def _for_mx(y: Array, dtype: DTypeLike) -> Array:
    return y if dtype == jnp.float32 else keep_mantissa(y, BFLOAT16_MANTISSA)


def _levels(y: Array, clip_ratio: Array, how: Arithmetic) -> tuple[Array, Array, Array]:
    scale, factor = token_scaling(largest_magnitude(y), clip_ratio, how)
    z = jnp.where(factor > 0, normalised(y, factor, how), 0)
    return scale, z, codes.levels(z, how.quantizer)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def fake_quantize(y: Array, clip_ratio: Array, how: Arithmetic) -> Array:
    """Codes times scale. Only the rounding is straight-through: the scale has its gradient."""
    scale, _, levels = _levels(y, clip_ratio, how)
    return levels * scale


@fake_quantize.defjvp
def _fake_quantize_jvp(
    how: Arithmetic, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    _, z, levels = _levels(*lax.stop_gradient(primals), how)
    tangent = rows.straight_through(primals, tangents, z, levels, how.quantizer, None)
    return fake_quantize(*primals, how), tangent
