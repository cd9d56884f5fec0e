"""The arithmetic of a matmul: sums in the accumulator, then the way out of it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.packing import unpack
from jaxcube.core.padding import pad_to
from jaxcube.core.quantizer import FP8
from jaxcube.core.rounding import keep_mantissa, multiply
from jaxcube.core.scale_word import OFFSET_RANGE, SCALE_MANTISSA
from jaxcube.kernels.product import product
from jaxcube.tiling import CubeTiling


@dataclass(frozen=True)
class Matmul:
    """A product of `[m, k]` and `[k, n]`, how they are stored, and which arithmetic applies."""

    m: int
    n: int
    k: int
    dtype: np.dtype  # what the cube multiplies; FP8 and MX values come in bfloat16
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    packed_b: bool = False  # B is bytes of int4, paired along its stored rows
    hf32_bits: int | None = None
    cuts_scale: bool = False
    tiling: CubeTiling | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k


class Columns(NamedTuple):
    """What acts on the sums, in this order. Each is `[1, n]` or `[1, 1]`, but for `row_scale`."""

    bias: Array | None = None  # the accumulator's first value
    scale: Array | None = None
    row_scale: Array | None = None  # [m, 1]
    scaled_bias: Array | None = None
    offset: Array | None = None  # for 8-bit results


def operands(a: Array, b: Array, call: Matmul) -> tuple[Array, Array]:
    """The values that the cube sees, as they are stored, padding and all."""
    if call.packed_b:
        b = unpack(b)
    if call.hf32_bits is not None:
        a, b = keep_mantissa(a, call.hf32_bits), keep_mantissa(b, call.hf32_bits)
    return a, b


def sums(a: Array, b: Array, bias: Array | None, call: Matmul) -> Array:
    """The accumulators, all at once."""
    a, b = operands(a, b, call)
    # Cutting a padding nibble off B would copy it, so zeros cancel it, or its column is dropped.
    a = pad_to(a, b.shape[call.transpose_b], int(not call.transpose_a))
    total = product(
        a, b, a.dtype if call.dtype == FP8 else call.dtype, call.transpose_b, call.transpose_a
    )
    return with_bias(total[:, : call.n], bias)


def with_bias(total: Array, bias: Array | None) -> Array:
    return total if bias is None else total + bias.astype(total.dtype)


def write_out(total: Array, columns: Columns, call: Matmul) -> Array:
    """Scale and convert. Every float32 step is rounded on its own, from left to right."""
    if call.out_dtype == jnp.int32:
        return total
    result, scale = total.astype(jnp.float32), columns.scale
    if scale is not None and call.cuts_scale:
        scale = keep_mantissa(scale, SCALE_MANTISSA, True)
    for factor in (scale, columns.row_scale):
        result = result if factor is None else multiply(result, factor)
    if columns.scaled_bias is not None:
        result += columns.scaled_bias
    if jnp.issubdtype(call.out_dtype, jnp.integer):
        result = _nine_bits(result) + (0 if columns.offset is None else _nine_bits(columns.offset))
        result = jnp.clip(result, np.iinfo(call.out_dtype).min, np.iinfo(call.out_dtype).max)
    return result.astype(call.out_dtype)


def _nine_bits(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, jnp.round(jnp.clip(x, *OFFSET_RANGE)))
