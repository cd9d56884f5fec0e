"""Products with few rows or few columns, on a CPU.

A packed or 16-bit operand has to be expanded, and there that costs more than the product. So the
large one is expanded a block at a time, which stays in the cache.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from jaxcube.core.integers import even_piece
from jaxcube.core.packing import split_nibbles
from jaxcube.core.padding import pad_to_multiple
from jaxcube.kernels import matmul
from jaxcube.kernels.cpu.dots import needs_no_widening
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import (
    Index,
    auto_shards,
    map_blocks,
    map_columns,
    repeat,
    take,
    with_gradient_of,
)

_FEW = 128  # rows or columns, and the least height of a block
_BLOCK = 2**20  # stored elements


def suits(a: Array, b: Array, call: Matmul) -> bool:
    if max(auto_shards(a), auto_shards(b)) > 1 or any(map(is_symbolic_dim, call.shape)):
        return False
    if call.packed_b:
        return (call.m <= _FEW or call.transpose_b) and b.size > _BLOCK
    widened = a.dtype.itemsize == 2 and not needs_no_widening(a, b, call.k)
    return widened and min(call.m, call.n) <= _FEW and max(a.size, b.size) > _BLOCK


def sums(a: Array, b: Array, bias: Array | None, call: Matmul) -> Array:
    def in_blocks(a: Array, b: Array, bias: Array | None) -> Array:
        return matmul.with_bias(_walk(a, b, call), bias)

    return with_gradient_of(partial(matmul.sums, call=call), in_blocks)(a, b, bias)


def _walk(a: Array, b: Array, call: Matmul) -> Array:
    """Along the stored rows of the larger operand."""
    in_b = call.packed_b or b.size >= a.size
    large = b if in_b else a
    height = even_piece(len(large), max(_BLOCK // large.shape[1], _FEW))
    if in_b and call.transpose_b and call.m > _FEW:  # in blocks only to bound memory
        return map_columns(lambda rows: matmul.sums(a, rows, None, call), b, 4 * height)
    if in_b and call.transpose_b:  # its rows give separate columns
        # Transposed, so that XLA swaps the operands: it repacks the one on the right.
        return map_blocks(lambda rows: _product(call, a, rows).T, b, height).T
    if not in_b and not call.transpose_a:  # separate rows
        return map_blocks(lambda rows: _product(call, rows, b), a, height)

    def part(start: Index, depth: int) -> Array:
        some_a = take(a, start, depth, int(not call.transpose_a))
        return _product(call, some_a, take(b, start, depth, int(call.transpose_b)))

    whole, rest = divmod(call.k, height)
    first = part(0, rest) if rest else jnp.zeros_like(part(0, height))
    return repeat(whole, lambda i, total: total + part(rest + i * height, height), first)


def _product(call: Matmul, a: Array, b: Array) -> Array:
    if not (call.packed_b and call.transpose_b):
        return matmul.sums(a, b, None, call)
    # Bytes pair up along K, so A's even and odd columns spare B its interleaving.
    a = pad_to_multiple(a.T if call.transpose_a else a, 2)
    low, high = split_nibbles(b)
    return product(a[:, 0::2], low, call.dtype, True) + product(a[:, 1::2], high, call.dtype, True)
