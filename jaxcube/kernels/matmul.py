"""The arithmetic of a matmul: sums in the accumulator, then the way out of it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.integers import ceil_div
from jaxcube.core.packing import interleave, pad_to_multiple, split_nibbles, unpack
from jaxcube.core.rounding import keep_mantissa, multiply
from jaxcube.core.scale_word import OFFSET_RANGE, SCALE_MANTISSA
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import Index, block_filler, repeat
from jaxcube.tiling import CubeTiling


@dataclass(frozen=True)
class Matmul:
    """A product of `[m, k]` and `[k, n]`, how they are stored, and which arithmetic applies."""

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
    """The values that the cube sees: A as `[m, k]`, and B as it is stored."""
    if call.packed_b:
        b = unpack(b)[:, : call.k if call.transpose_b else call.n]
    if call.hf32_bits is not None:
        a, b = keep_mantissa(a, call.hf32_bits), keep_mantissa(b, call.hf32_bits)
    return a.T if call.transpose_a else a, b


def sums(a: Array, b: Array, bias: Array | None, call: Matmul, block: int | None = None) -> Array:
    """The accumulators. With `block`, a packed B is expanded that many stored rows at a time."""
    if block is None:
        total = product(*operands(a, b, call), call.dtype, call.transpose_b)
    else:
        # One row alone would take XLA's slow route for a vector.
        rows = pad_to_multiple(a.T if call.transpose_a else a, 2 if call.m == 1 else 1, 0)
        steps = ceil_div(len(b), block)
        walk = _over_columns if call.transpose_b else _over_k
        total = walk(rows, b, steps, ceil_div(len(b), steps))[: call.m, : call.n]
    return total if bias is None else total + bias.astype(total.dtype)


# Both walks multiply by the low and the high nibbles apart: for a few rows of A, interleaving B's
# nibbles would cost more than the product.


def _over_columns(a: Array, b: Array, steps: int, block: int) -> Array:
    a = pad_to_multiple(a, 2)
    even, odd = a[:, 0::2], a[:, 1::2]

    def some_columns(stored: Array) -> Array:
        low, high = split_nibbles(stored)
        return product(even, low, jnp.int8, True) + product(odd, high, jnp.int8, True)

    fill, blank = block_filler(some_columns, b, block, axis=0, result_axis=1)
    return repeat(steps, lambda i, done: fill(i * block, done), blank)


def _over_k(a: Array, b: Array, steps: int, block: int) -> Array:
    def part(i: Index) -> list[Array]:
        # The last block is moved back, and what it repeats must not count twice.
        start = jnp.minimum(i * block, len(b) - block)
        fresh = lax.iota(jnp.int32, block) >= i * block - start
        some_a = jnp.where(fresh[None], lax.dynamic_slice_in_dim(a, start, block, 1), 0)
        planes = split_nibbles(lax.dynamic_slice_in_dim(b, start, block))
        return [product(some_a, plane, jnp.int8) for plane in planes]

    blank = jax.tree.map(jnp.zeros_like, part(jnp.int32(0)))
    return interleave(*repeat(steps, lambda i, done: jax.tree.map(jnp.add, done, part(i)), blank))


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
