"""A product as the cube runs it: shares for the cores, tiles for L1, and base blocks for L0."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.packing import pad_to_multiple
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


def sums(a: Array, b: Array, bias: Array | None, call: Matmul, buffers: Buffers) -> Array:
    """The accumulators, by the loops of `call.tiling`. Tangents need no tiles, and skip them."""

    @jax.custom_jvp
    def tiled(a: Array, b: Array, bias: Array | None) -> Array:
        assert call.tiling is not None
        return _chip_product(*matmul.operands(a, b, call), call.dtype, bias, call.tiling, buffers)

    @tiled.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        _, tangent = jax.jvp(partial(matmul.sums, call=call, block=call.n), primals, tangents)
        return tiled(*primals), tangent

    return tiled(a, b, bias)


def _chip_product(
    a: Array, b: Array, dtype: DTypeLike, bias: Array | None, t: CubeTiling, buffers: Buffers
) -> Array:
    """Core by core. Shares of K are added up, as atomic adds do."""
    (m, k), n = a.shape, b.shape[1]
    share_m, share_n = min(t.single_core_m, m), min(t.single_core_n, n)
    share_k = min(t.single_core_k, k)
    a, b = _pad(a, share_m, share_k), _pad(b, share_k, share_n)
    bias = None if bias is None else _pad(bias, 1, share_n)
    down, across = len(a) // share_m, b.shape[1] // share_n

    def one_core(core: Array, total: Array) -> Array:
        row, column = core % down * share_m, core // down % across * share_n
        depth = core // (down * across) * share_k
        part = core_product(
            _cut(a, row, depth, share_m, share_k),
            _cut(b, depth, column, share_k, share_n),
            dtype,
            Blocks.of(t),
            buffers,
            None if bias is None else _cut(bias, 0, column, 1, share_n),
        )
        return _paste(total, _cut(total, row, column, share_m, share_n) + part, row, column)

    blank = _zeros(a, b, dtype, bias, (len(a), b.shape[1]))
    return repeat(t.used_core_num, one_core, blank)[:m, :n]


def core_product(
    a: Array, b: Array, dtype: DTypeLike, s: Blocks, buffers: Buffers, bias: Array | None = None
) -> Array:
    """The accumulators of one core's `a @ b`. Ragged edges are filled with zeros."""
    (m, k), n = a.shape, b.shape[1]
    m_blocks, n_blocks, k_blocks = -(-m // s.base_m), -(-n // s.base_n), -(-k // s.base_k)
    long_step, short_step = max(s.step_ka, s.step_kb), min(s.step_ka, s.step_kb)
    # A short tile may start anywhere in the last long one, and a slice must not be moved back.
    depth = (-(-k_blocks // long_step) * long_step + -long_step % short_step) * s.base_k
    a, b = _pad(a, s.step_m * s.base_m, depth), _pad(b, depth, s.step_n * s.base_n)
    bias = None if bias is None else _pad(bias, 1, s.step_n * s.base_n)

    def load_a(tile: Array, first: Index) -> tuple[Array, Index]:
        height, width = s.step_m * s.base_m, s.step_ka * s.base_k
        loaded = _cut(a, tile * height, first * s.base_k, height, width)
        return buffers.hold("L1", "A", loaded, dtype, s.l1_slots[0]), first

    def load_b(tile: Array, first: Index) -> tuple[Array, Index]:
        height, width = s.step_kb * s.base_k, s.step_n * s.base_n
        loaded = _cut(b, first * s.base_k, tile * width, height, width)
        return buffers.hold("L1", "B", loaded, dtype, s.l1_slots[1]), first

    def one_tile(tile_m: Array, tile_n: Array, result: Array) -> Array:
        # An operand whose tile spans K is loaded once, and serves every block of the result.
        kept_a = load_a(tile_m, 0) if s.step_ka >= k_blocks else None
        kept_b = load_b(tile_n, 0) if s.step_kb >= k_blocks else None

        def one_block(i: Array, j: Array, result: Array) -> Array:
            def instruction(at: Index, held: tuple[Any, Any], total: Array) -> Array:
                (a_tile, a_first), (b_tile, b_first) = held
                left = _cut(a_tile, i * s.base_m, (at - a_first) * s.base_k, s.base_m, s.base_k)
                right = _cut(b_tile, (at - b_first) * s.base_k, j * s.base_n, s.base_k, s.base_n)
                buffers.hold("L0A", "A", left, dtype, s.l0_slots[0])
                buffers.hold("L0B", "B", right, dtype, s.l0_slots[1])
                total += product(left, right, dtype)
                return buffers.hold("L0C", "C", total, slots=s.l0_slots[2])

            def long_tile(first: Index, end: Index, total: Array) -> Array:
                long_a = kept_a or (load_a(tile_m, first) if s.step_ka == long_step else None)
                long_b = kept_b or (load_b(tile_n, first) if s.step_kb == long_step else None)

                def short_tile(first: Index, end: Index, total: Array) -> Array:
                    held = long_a or load_a(tile_m, first), long_b or load_b(tile_n, first)
                    return _steps(first, end, 1, lambda at, _, c: instruction(at, held, c), total)

                return _steps(first, end, short_step, short_tile, total)

            row, column = (tile_m * s.step_m + i) * s.base_m, (tile_n * s.step_n + j) * s.base_n
            total = jnp.zeros_like(result, shape=(s.base_m, s.base_n))
            if bias is not None:
                start = buffers.hold("L1", "bias", _cut(bias, 0, column, 1, s.base_n))
                total += buffers.hold("BT", "bias", start.astype(total.dtype))
            return _paste(result, _steps(0, k_blocks, long_step, long_tile, total), row, column)

        down = _least(s.step_m, m_blocks - tile_m * s.step_m)
        across = _least(s.step_n, n_blocks - tile_n * s.step_n)
        return _sweep(down, across, not s.n_first, one_block, result)

    blank = _zeros(a, b, dtype, bias, (len(a), b.shape[1]))
    down, across = -(-m_blocks // s.step_m), -(-n_blocks // s.step_n)
    return _sweep(down, across, s.n_first, one_tile, blank)[:m, :n]


def _sweep(
    down: Index, across: Index, by_rows: bool, visit: Callable[..., Array], state: Array
) -> Array:
    """`visit(i, j, state)` over a grid."""
    if by_rows:
        return repeat(down, lambda i, x: repeat(across, lambda j, x: visit(i, j, x), x), state)
    return repeat(across, lambda j, x: repeat(down, lambda i, x: visit(i, j, x), x), state)


def _steps(first: Index, end: Index, step: int, visit: Callable[..., Array], state: Array) -> Array:
    """`visit(start, stop, state)` for each piece of `step` from `first` to `end`."""

    def piece(i: Array, state: Array) -> Array:
        start = first + i * step
        return visit(start, jnp.minimum(start + step, end), state)

    return repeat((end - first + step - 1) // step, piece, state)


def _least(step: int, remaining: Array) -> Index:
    return 1 if step == 1 else jnp.minimum(step, remaining)


def _zeros(a: Array, b: Array, dtype: DTypeLike, bias: Array | None, shape: Any) -> Array:
    """Accumulators that vary, under shard_map, wherever an operand does."""
    like = product(a[:1, :1], b[:1, :1], dtype)
    return jnp.zeros_like(like if bias is None else like + bias.astype(like.dtype), shape=shape)


def _pad(a: Array, rows: int, columns: int) -> Array:
    return pad_to_multiple(pad_to_multiple(a, rows, 0), columns, 1)


def _cut(a: Array, row: Index, column: Index, height: int, width: int) -> Array:
    return lax.dynamic_slice(a, (jnp.int32(row), jnp.int32(column)), (height, width))


def _paste(a: Array, block: Array, row: Index, column: Index) -> Array:
    return lax.dynamic_update_slice(a, block, (jnp.int32(row), jnp.int32(column)))
