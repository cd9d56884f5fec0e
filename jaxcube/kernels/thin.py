"""Products with few rows or few columns, on a CPU.

A packed or 16-bit operand has to be expanded, and there that costs more than the product. So the
large one is expanded a block at a time, which stays in the cache.
"""

import jax.numpy as jnp
from jax import Array

from jaxcube.core.integers import ceil_div
from jaxcube.kernels import matmul
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.schedule import Index, auto_shards, block_filler, repeat, take

_FEW = 128  # rows or columns, and the least height of a block
_BLOCK = 2**20  # stored elements


def suits(a: Array, b: Array, call: Matmul) -> bool:
    if auto_shards(a) > 1 or auto_shards(b) > 1:
        return False
    if call.packed_b:
        return call.m <= _FEW and b.size > _BLOCK
    return a.dtype.itemsize == 2 and min(call.m, call.n) <= _FEW and max(a.size, b.size) > _BLOCK


def sums(a: Array, b: Array, bias: Array | None, call: Matmul) -> Array:
    def in_blocks(a: Array, b: Array, bias: Array | None) -> Array:
        return matmul.with_bias(_walk(a, b, call), bias)

    return matmul.scheduled(in_blocks, call)(a, b, bias)


def _walk(a: Array, b: Array, call: Matmul) -> Array:
    """Along the stored rows of the larger operand."""

    def product(a: Array, b: Array) -> Array:
        return matmul.sums(a, b, None, call)

    in_b = call.packed_b or b.size >= a.size
    large = b if in_b else a
    steps = ceil_div(len(large), max(_BLOCK // large.shape[1], _FEW))
    height = ceil_div(len(large), steps)
    if call.transpose_b if in_b else not call.transpose_a:  # its rows give separate results
        some = (lambda rows: product(a, rows)) if in_b else (lambda rows: product(rows, b))
        fill, blank = block_filler(some, large, height, result_axis=int(in_b))
        return repeat(steps, lambda i, done: fill(i * height, done), blank)

    def part(start: Index, depth: int) -> Array:
        some_a = take(a, start, depth, int(not call.transpose_a))
        return product(some_a, take(b, start, depth, int(call.transpose_b)))

    whole, rest = divmod(call.k, height)
    first = part(0, rest) if rest else jnp.zeros_like(part(0, height))
    return repeat(whole, lambda i, total: total + part(rest + i * height, height), first)
