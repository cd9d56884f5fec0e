"""One core's loops over its share of a product: tiles for L1, and base blocks for L0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.kernels.ascend.buffers import Buffers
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


class Operands(NamedTuple):
    """The matrices in global memory, padded so that no tile passes their ends."""

    a: Array
    b: Array
    transpose_b: bool
    bias: Array | None
    zero: Array  # of the accumulators' type
    dtype: DTypeLike  # that the chip stores


class Share(NamedTuple):
    """One core's part of the padded operands: where it starts, and its size."""

    row: Index
    column: Index
    depth: Index
    size: tuple[int, int, int]


def core_product(operands: Operands, share: Share, s: Blocks, buffers: Buffers) -> Array:
    """The accumulators of one share, with whatever its last tiles overhang."""
    a, b, transpose_b, bias, zero, dtype = operands
    m, n, k = share.size
    m_blocks, n_blocks, k_blocks = (
        ceil_div(m, s.base_m),
        ceil_div(n, s.base_n),
        ceil_div(k, s.base_k),
    )
    long_step, short_step = max(s.step_ka, s.step_kb), min(s.step_ka, s.step_kb)

    def cut_b(b: Array, depth: Index, column: Index, height: int, width: int) -> Array:
        if transpose_b:
            return cut(b, column, depth, width, height)
        return cut(b, depth, column, height, width)

    def load_a(tile: Array, first: Index) -> tuple[Array, Index]:
        height, width = s.step_m * s.base_m, s.step_ka * s.base_k
        loaded = cut(a, share.row + tile * height, share.depth + first * s.base_k, height, width)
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
        loaded = buffers.hold("L1", "bias", cut(bias, 0, share.column + column, 1, s.base_n))
        return total + buffers.hold("BT", "bias", loaded.astype(total.dtype))

    def one_tile(tile_m: Array, tile_n: Array, result: Array) -> Array:
        # An operand whose tile spans K is loaded once, and serves every block of the result.
        kept_a = load_a(tile_m, 0) if s.step_ka >= k_blocks else None
        kept_b = load_b(tile_n, 0) if s.step_kb >= k_blocks else None

        def one_block(i: Array, j: Array, result: Array) -> Array:
            def instruction(at: Index, held: tuple[Any, Any], total: Array) -> Array:
                (a_tile, a_first), (b_tile, b_first) = held
                left = cut(a_tile, i * s.base_m, (at - a_first) * s.base_k, s.base_m, s.base_k)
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
            return paste(result, total, row, column)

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


def cut(a: Array, row: Index, column: Index, height: int, width: int) -> Array:
    start = (jnp.int32(row), jnp.int32(column))
    return lax.dynamic_slice(a, start, (height, width), allow_negative_indices=False)


def paste(a: Array, block: Array, row: Index, column: Index) -> Array:
    start = (jnp.int32(row), jnp.int32(column))
    return lax.dynamic_update_slice(a, block, start, allow_negative_indices=False)
