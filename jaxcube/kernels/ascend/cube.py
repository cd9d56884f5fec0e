"""A product as the cube runs it: cut into shares, which its cores take."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcube.core.integers import ceil_div
from jaxcube.core.padding import pad_to, pad_to_multiple
from jaxcube.core.quantizer import FP8
from jaxcube.core.rounding import round_to
from jaxcube.kernels import matmul
from jaxcube.kernels.ascend.buffers import Buffers
from jaxcube.kernels.ascend.cube_core import Blocks, Operands, Share, core_product, cut, paste
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import repeat


def sums(a: Array, b: Array, bias: Array | None, call: Matmul, buffers: Buffers) -> Array:
    """The accumulators, by the loops of `call.tiling`. Tangents need no tiles, and skip them."""
    t = call.tiling
    assert t is not None
    share = tuple(map(min, (t.single_core_m, t.single_core_n, t.single_core_k), call.shape))

    @jax.custom_jvp
    def tiled(a: Array, b: Array, bias: Array | None) -> Array:
        a, b = matmul.operands(a, b, call)
        a, b = a.T if call.transpose_a else a, b[:, : call.k if call.transpose_b else call.n]
        return tiled_product(a, b, call.dtype, Blocks.of(t), buffers, bias, share, call.transpose_b)

    @tiled.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return tiled(*primals), jax.jvp(partial(matmul.sums, call=call), primals, tangents)[1]

    return tiled(a, b, bias)


def tiled_product(
    a: Array,
    b: Array,
    dtype: DTypeLike,
    blocks: Blocks,
    buffers: Buffers,
    bias: Array | None = None,
    share: tuple[int, ...] | None = None,
    transpose_b: bool = False,
) -> Array:
    """The accumulators of `a @ b`, with one core for each `share` of (m, n, k).

    Ragged edges are filled with zeros, and shares of K are added up, as atomic adds do.
    """
    k_axis, n_axis = (1, 0) if transpose_b else (0, 1)
    (m, k), n = a.shape, b.shape[n_axis]
    share_m, share_n, share_k = share or (m, n, k)
    down, across, deep = ceil_div(m, share_m), ceil_div(n, share_n), ceil_div(k, share_k)
    reach_m, reach_n, reach_k = blocks.reach(share_m, share_n, share_k)
    if not jnp.issubdtype(dtype, jnp.integer):  # widened once, and not block by block
        a, b = (round_to(each, each.dtype if dtype == FP8 else dtype) for each in (a, b))
    # A tile may overhang into the next share of M or N, whose results it drops, but not of K.
    a, b = _spread(a, 1, share_k, reach_k), _spread(b, k_axis, share_k, reach_k)
    a = pad_to(a, (down - 1) * share_m + reach_m, 0)
    b = pad_to(b, (across - 1) * share_n + reach_n, n_axis)
    bias = None if bias is None else pad_to(bias, b.shape[n_axis])
    # Zeros of the accumulators' type, which under shard_map vary wherever an operand does.
    corner = product(a[:1, :1], b[:1, :1], a.dtype)
    zero = jnp.zeros_like(corner if bias is None else corner + bias[:, :1].astype(corner.dtype))
    operands = Operands(a, b, transpose_b, bias, zero, dtype)

    def one_core(core: Array, total: Array) -> Array:
        row, column = core % down * share_m, core // down % across * share_n
        own = Share(row, column, core // (down * across) * reach_k, (share_m, share_n, share_k))
        part = core_product(operands, own, blocks, buffers)[:share_m, :share_n]
        if deep > 1:
            part += cut(total, row, column, share_m, share_n)
        return paste(total, part, row, column)

    blank = jnp.broadcast_to(zero, (down * share_m, across * share_n))
    return repeat(down * across * deep, one_core, blank)[:m, :n]


def _spread(a: Array, axis: int, piece: int, size: int) -> Array:
    """`a` with each `piece` along `axis` grown to `size`."""
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    pieces = pad_to_multiple(a, piece, axis).reshape(*before, -1, piece, *after)
    return pad_to(pieces, size, axis + 1).reshape(*before, -1, *after)
