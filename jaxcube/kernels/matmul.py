"""The arithmetic of a matmul: sums in the accumulator, then the way out of it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.packing import pad_to_multiple, split_nibbles, unpack
from jaxcube.core.rounding import keep_mantissa, multiply
from jaxcube.core.scale_word import OFFSET_RANGE, SCALE_MANTISSA
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import block_filler, repeat
from jaxcube.tiling import CubeTiling


@dataclass(frozen=True)
class Matmul:
    """A product of `[m, k]` and `[k, n]`, how they are stored, and the variant of the arithmetic."""

    m: int
    n: int
    k: int
    dtype: np.dtype  # what the cube multiplies
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    packed_b: bool = False  # B is bytes of int4, paired along its stored rows
    hf32_bits: int | None = None
    cuts_scale: bool = False
    tiling: CubeTiling | None = None


class Columns(NamedTuple):
    """What acts on the sums, in this order. Each is `[1, n]` or `[1, 1]`, but for `row_scale`."""

    bias: Array | None = None  # the accumulator's first value
    scale: Array | None = None
    row_scale: Array | None = None  # [m, 1]
    scaled_bias: Array | None = None
    offset: Array | None = None  # for 8-bit results


def operands(a: Array, b: Array, call: Matmul) -> tuple[Array, Array]:
    """A as `[m, k]` and B as `[k, n]`, with the values that the cube sees."""
    if call.packed_b:
        b = unpack(b)[:, : call.k if call.transpose_b else call.n]
    if call.hf32_bits is not None:
        a, b = keep_mantissa(a, call.hf32_bits), keep_mantissa(b, call.hf32_bits)
    return a.T if call.transpose_a else a, b.T if call.transpose_b else b


def sums(a: Array, b: Array, bias: Array | None, call: Matmul, block: int) -> Array:
    """The accumulators. A packed B is expanded about `block` columns at a time."""
    if call.packed_b and b.size:
        total = _packed_product(a.T if call.transpose_a else a, b, call, block)
    else:
        total = product(*operands(a, b, call), call.dtype)
    return total if bias is None else total + bias.astype(total.dtype)


def _packed_product(a: Array, b: Array, call: Matmul, block: int) -> Array:
    """Multiply by the low and the high nibbles apart: interleaving them would cost more."""
    if call.transpose_b:
        a = pad_to_multiple(a, 2)
        even, odd = a[:, 0::2], a[:, 1::2]

    def some_columns(stored: Array) -> Array:
        low, high = split_nibbles(stored)
        if call.transpose_b:
            return product(even, low.T, call.dtype) + product(odd, high.T, call.dtype)
        return jnp.stack([product(a, low, call.dtype), product(a, high, call.dtype)], axis=-1)

    axis = 0 if call.transpose_b else 1
    steps = -(-call.n // block)
    width = -(-b.shape[axis] // steps)
    fill, blank = block_filler(some_columns, b, width, axis, result_axis=1)
    total = repeat(steps, lambda i, done: fill(i * width, done), blank)
    return total.reshape(call.m, np.prod(total.shape[1:]))[:, : call.n]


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
