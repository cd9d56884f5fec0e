"""A product as the cube runs it: shares for the cores, tiles for L1, and base blocks for L0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.core.packing import pad_to_multiple
from jaxcube.core.rounding import round_to
from jaxcube.kernels import matmul
from jaxcube.kernels.buffers import Buffers
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import Index, repeat
from jaxcube.tiling import CubeTiling


@dataclass(frozen=True)
class Blocks:
    """One core's schedule. By default the caller keeps both operands in L1, and accounts for it."""

    base_m: int
    base_n: int
    base_k: int
    l0_slots: tuple[int, int, int] = (2, 2, 2)  # of A, B and C
    l1_slots: tuple[int, int] = (0, 0)
    step_m: int = 1
    step_n: int = 1
    step_ka: int = 1
    step_kb: int = 1
    n_first: bool = False

    @classmethod
    def of(cls, t: CubeTiling) -> Self:
        return cls(
            *(t.base_m, t.base_n, t.base_k),
            (t.db_l0a, t.db_l0b, t.db_l0c),
            (t.depth_a1 // (t.step_m * t.step_ka), t.depth_b1 // (t.step_n * t.step_kb)),
            *(t.step_m, t.step_n, t.step_ka, t.step_kb),
            n_first=t.iterate_order == 1,
        )

    def reach(self, m: int, n: int, k: int) -> tuple[int, int, int]:
        """How far along each axis the tiles of a share of this size extend."""
        long, short = max(self.step_ka, self.step_kb), min(self.step_ka, self.step_kb)
        # A short tile may start anywhere in the last long one.
        depth = round_up(k, long * self.base_k) + -long % short * self.base_k
        return round_up(m, self.step_m * self.base_m), round_up(n, self.step_n * self.base_n), depth


class _Share(NamedTuple):
    """One core's part of the padded operands: where it starts, and its size."""

    row: Index
    column: Index
    depth: Index
    size: tuple[int, int, int]


def sums(a: Array, b: Array, bias: Array | None, call: Matmul, buffers: Buffers) -> Array:
    """The accumulators, by the loops of `call.tiling`."""
    t = call.tiling
    assert t is not None
    share = tuple(map(min, (t.single_core_m, t.single_core_n, t.single_core_k), call.shape))

    def tiled(a: Array, b: Array, bias: Array | None) -> Array:
        a, b = matmul.operands(a, b, call)
        return tiled_product(a, b, call.dtype, Blocks.of(t), buffers, bias, share, call.transpose_b)

    return matmul.scheduled(tiled, call)(a, b, bias)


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
        a, b = round_to(a, dtype), round_to(b, dtype)
    # A tile may overhang into the next share of M or N, whose results it drops, but not of K.
    a = pad_to_multiple(_spread(a, 1, share_k, reach_k), (down - 1) * share_m + reach_m, 0)
    b = pad_to_multiple(
        _spread(b, k_axis, share_k, reach_k), (across - 1) * share_n + reach_n, n_axis
    )
    bias = None if bias is None else pad_to_multiple(bias, b.shape[n_axis])
    # Zeros of the accumulators' type, which under shard_map vary wherever an operand does.
    corner = product(a[:1, :1], b[:1, :1], a.dtype)
    zero = jnp.zeros_like(corner if bias is None else corner + bias[:, :1].astype(corner.dtype))

    def one_core(core: Array, total: Array) -> Array:
        row, column = core % down * share_m, core // down % across * share_n
        own = _Share(row, column, core // (down * across) * reach_k, (share_m, share_n, share_k))
        part = _core_product(a, b, transpose_b, bias, zero, dtype, own, blocks, buffers)
        part = part[:share_m, :share_n]
        if deep > 1:
            part += _cut(total, row, column, share_m, share_n)
        return _paste(total, part, row, column)

    blank = jnp.broadcast_to(zero, (down * share_m, across * share_n))
    return repeat(down * across * deep, one_core, blank)[:m, :n]


def _core_product(
    a: Array,
    b: Array,
    transpose_b: bool,
    bias: Array | None,
    zero: Array,
    dtype: DTypeLike,
    share: _Share,
    s: Blocks,
    buffers: Buffers,
) -> Array:
    m, n, k = share.size
    m_blocks, n_blocks, k_blocks = (
        ceil_div(m, s.base_m),
        ceil_div(n, s.base_n),
        ceil_div(k, s.base_k),
    )
    long_step, short_step = max(s.step_ka, s.step_kb), min(s.step_ka, s.step_kb)

    def cut_b(b: Array, depth: Index, column: Index, height: int, width: int) -> Array:
        if transpose_b:
            return _cut(b, column, depth, width, height)
        return _cut(b, depth, column, height, width)

    def load_a(tile: Array, first: Index) -> tuple[Array, Index]:
        height, width = s.step_m * s.base_m, s.step_ka * s.base_k
        loaded = _cut(a, share.row + tile * height, share.depth + first * s.base_k, height, width)
        return buffers.hold("L1", "A", loaded, dtype, s.l1_slots[0]), first

    def load_b(tile: Array, first: Index) -> tuple[Array, Index]:
        height, width = s.step_kb * s.base_k, s.step_n * s.base_n
        loaded = cut_b(
            b, share.depth + first * s.base_k, share.column + tile * width, height, width
        )
        return buffers.hold("L1", "B", loaded, dtype, s.l1_slots[1]), first

    def first_value(column: Array) -> Array:
        total = jnp.broadcast_to(zero, (s.base_m, s.base_n))
        if bias is None:
            return total
        loaded = buffers.hold("L1", "bias", _cut(bias, 0, share.column + column, 1, s.base_n))
        return total + buffers.hold("BT", "bias", loaded.astype(total.dtype))

    def one_tile(tile_m: Array, tile_n: Array, result: Array) -> Array:
        # An operand whose tile spans K is loaded once, and serves every block of the result.
        kept_a = load_a(tile_m, 0) if s.step_ka >= k_blocks else None
        kept_b = load_b(tile_n, 0) if s.step_kb >= k_blocks else None

        def one_block(i: Array, j: Array, result: Array) -> Array:
            def instruction(at: Index, held: tuple[Any, Any], total: Array) -> Array:
                (a_tile, a_first), (b_tile, b_first) = held
                left = _cut(a_tile, i * s.base_m, (at - a_first) * s.base_k, s.base_m, s.base_k)
                right = cut_b(b_tile, (at - b_first) * s.base_k, j * s.base_n, s.base_k, s.base_n)
                buffers.hold("L0A", "A", left, dtype, s.l0_slots[0])
                buffers.hold("L0B", "B", right, dtype, s.l0_slots[1])
                total += product(left, right, left.dtype, transpose_b)
                return buffers.hold("L0C", "C", total, slots=s.l0_slots[2])

            def long_tile(first: Index, end: Index, total: Array) -> Array:
                long_a = kept_a or (load_a(tile_m, first) if s.step_ka == long_step else None)
                long_b = kept_b or (load_b(tile_n, first) if s.step_kb == long_step else None)

                def short_tile(first: Index, end: Index, total: Array) -> Array:
                    held = long_a or load_a(tile_m, first), long_b or load_b(tile_n, first)
                    return _steps(first, end, 1, lambda at, _, c: instruction(at, held, c), total)

                return _steps(first, end, short_step, short_tile, total)

            row, column = (tile_m * s.step_m + i) * s.base_m, (tile_n * s.step_n + j) * s.base_n
            total = _steps(0, k_blocks, long_step, long_tile, first_value(column))
            return _paste(result, total, row, column)

        down = 1 if s.step_m == 1 else jnp.minimum(s.step_m, m_blocks - tile_m * s.step_m)
        across = 1 if s.step_n == 1 else jnp.minimum(s.step_n, n_blocks - tile_n * s.step_n)
        return _sweep(down, across, not s.n_first, one_block, result)

    blank = jnp.broadcast_to(zero, s.reach(m, n, k)[:2])
    return _sweep(
        ceil_div(m_blocks, s.step_m), ceil_div(n_blocks, s.step_n), s.n_first, one_tile, blank
    )


def _sweep(
    down: Index, across: Index, by_rows: bool, visit: Callable[..., Array], state: Array
) -> Array:
    """`visit(i, j, state)` over a grid."""
    if by_rows:
        return repeat(down, lambda i, x: repeat(across, lambda j, x: visit(i, j, x), x), state)
    return repeat(across, lambda j, x: repeat(down, lambda i, x: visit(i, j, x), x), state)


def _steps(first: Index, end: Index, step: int, visit: Callable[..., Array], state: Array) -> Array:
    """`visit(start, stop, state)` for each piece of `step` from `first` to `end`."""
    count = ceil_div(end - first, step)
    if isinstance(count, int) and count == 1:
        return visit(first, end, state)

    def piece(i: Array, state: Array) -> Array:
        start = first + i * step
        return visit(start, jnp.minimum(start + step, end), state)

    return repeat(count, piece, state)


def _spread(a: Array, axis: int, piece: int, size: int) -> Array:
    """`a` with each `piece` along `axis` grown to `size`."""
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    pieces = pad_to_multiple(a, piece, axis).reshape(*before, -1, piece, *after)
    return pad_to_multiple(pieces, size, axis + 1).reshape(*before, -1, *after)


def _cut(a: Array, row: Index, column: Index, height: int, width: int) -> Array:
    start = (jnp.int32(row), jnp.int32(column))
    return lax.dynamic_slice(a, start, (height, width), allow_negative_indices=False)


def _paste(a: Array, block: Array, row: Index, column: Index) -> Array:
    start = (jnp.int32(row), jnp.int32(column))
    return lax.dynamic_update_slice(a, block, start, allow_negative_indices=False)
