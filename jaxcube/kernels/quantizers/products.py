"""Products of quantized rows whose scales cannot wait until the whole sum is done.

The weights stay as they are stored, and a block of their rows is widened at a time. Each step runs
through the device's own product or elementwise schedule, so a model charges it to its buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.dtypes import INT4, INT8, INT32
from jaxcube.core.quantizer import FP8, Quantizer
from jaxcube.core.rounding import keep_mantissa, multiply, round_to
from jaxcube.core.scale_word import SCALE_MANTISSA
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.quantizers import rows
from jaxcube.kernels.quantizers.rows import Rows
from jaxcube.kernels.schedule import map_blocks, map_columns, repeat, row_count, take

_FLOAT32, _BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_FEW_ROWS = 128


@dataclass(frozen=True)
class QuantMatmul:
    """`x @ w.T` for `m` and `n` rows of `k` values, and which arithmetic applies."""

    m: int
    n: int
    k: int
    x: Quantizer | np.dtype  # the latter for float tokens
    w: Quantizer
    out_dtype: np.dtype
    # The 910B family's own ways: bfloat16 weights rounded once, and W4A8 as two int4 products.
    rounds_once: bool = False
    halves_x: bool = False
    offset_dtype: np.dtype = _FLOAT32  # of the weights, in an integer product

    @property
    def scales_last(self) -> bool:
        """Whether the codes can be multiplied as they are, with the scales applied to the sums."""
        each = (self.x, self.w)
        return all(isinstance(q, Quantizer) and q.symmetric and not q.block for q in each)

    @property
    def group(self) -> int:
        """How many values of a sum share their scales."""
        return self.w.block or getattr(self.x, "block", 0) or self.k

    @property
    def integer_dtype(self) -> np.dtype | None:
        """What the cube multiplies, if both operands are integers."""
        if not (isinstance(self.x, Quantizer) and self.x.is_integer):
            return None
        return INT4 if self.halves_x or self.x.name == self.w.name == "int4" else INT8


class Units(NamedTuple):
    """A device's schedules: for the cube, for the vector core, and for the way out."""

    matmul: Callable[[Array, Array, Matmul], Array]
    elementwise: Callable[[Callable[..., Array], dict[str, Array]], Array]
    write_out: Callable[[Array, Columns, Matmul], Array]


def product(
    x: Rows | Array, w: Rows, bias: Array | None, call: QuantMatmul, on: Units, block: int | None
) -> Array:
    """The result `[m, n]`, with about `block` widened elements at a time, or all of them."""
    run = _by_groups if call.integer_dtype else _of_floats

    def some_rows(x: Any) -> Array:
        tokens, m = _tokens(x, call), row_count(x)

        def some_columns(part: tuple[Rows, Array | None]) -> Array:
            w, bias = part
            total, columns = run(tokens, x, w, call, on)
            columns = columns._replace(scaled_bias=None if bias is None else bias[None])
            out = Matmul(m, len(w.values), call.k, _FLOAT32, call.out_dtype)
            return on.write_out(total, columns, out)

        if block is None:
            return some_columns((w, bias))
        if call.integer_dtype:  # one group is widened at a time, and the sums stay in the cache
            return map_columns(some_columns, (w, bias), block // max(m, call.group))
        return map_columns(some_columns, (w, bias), block * (4 if m > _FEW_ROWS else 1) // call.k)

    return some_rows(x) if block is None else map_blocks(some_rows, x, max(4 * block // call.k, 1))


def _tokens(x: Any, call: QuantMatmul) -> Array:
    """The tokens as the cube multiplies them."""
    if not isinstance(call.x, Quantizer):
        return x
    if call.integer_dtype:
        return rows.decoded(x.values, call.x, lambda levels: levels.astype(jnp.int8))
    if call.scales_last:
        return rows.decoded(x.values, call.x, lambda levels: levels.astype(_BFLOAT16))
    return rows.dequantize(x, call.x).astype(_float_dtype(call))


def _float_dtype(call: QuantMatmul) -> np.dtype:
    """Bfloat16 holds every FP8 and FP4 value, and those times any power of two."""
    if not isinstance(call.x, Quantizer):
        return call.x
    return _BFLOAT16 if call.w.is_mx or call.scales_last else _FLOAT32


def _of_floats(a: Array, x: Any, w: Rows, call: QuantMatmul, on: Units) -> tuple[Array, Columns]:
    dtype, n = _float_dtype(call), len(w.values)

    def weights(levels: Array, scale: Array, offset: Array | None) -> Array:
        if call.scales_last:
            return levels.astype(dtype)
        if dtype == _FLOAT32 or not call.w.is_integer:
            return rows.restored(levels, scale, offset).astype(dtype)
        if offset is not None:  # the operator holds the offset and the scale in the type of x
            levels -= round_to(rows.usable_offset(scale, offset), dtype)
            levels = levels if call.rounds_once else round_to(levels, dtype)
        return (levels * round_to(scale, dtype)).astype(dtype)

    def widen(codes: Array, scale: Array, offset: Array | None = None) -> Array:
        wide = rows.decoded(codes, call.w, weights, scale, offset)
        return wide.reshape(*codes.shape, call.w.per_byte)

    units = rows.in_units(w.values, call.w, call.w.per_byte)
    parts = {"codes": units, "scale": w.scale, "offset": w.offset}
    operands = {k: v.ravel().reshape(w.scale.size, -1) for k, v in parts.items() if v is not None}
    # The cube of the 950 reads FP8 and MX itself.
    on_cube = isinstance(call.x, Quantizer) and dtype == _BFLOAT16
    b = widen(**operands) if on_cube else on.elementwise(widen, operands)
    sums = Matmul(len(a), n, call.k, FP8 if on_cube else dtype, _FLOAT32, transpose_b=True)
    total = on.matmul(a, b.ravel().reshape(n, -1)[:, : call.k], sums)
    return total, Columns(scale=w.scale.T, row_scale=x.scale) if call.scales_last else Columns()


def _by_groups(a: Array, x: Rows, w: Rows, call: QuantMatmul, on: Units) -> tuple[Array, Columns]:
    """Exact integer sums for each group of K, which are scaled and added up in order."""
    assert call.integer_dtype is not None
    size, per_byte = call.group, call.w.per_byte
    sums = Matmul(
        len(a), len(w.values), size, call.integer_dtype, INT32, False, True, per_byte == 2
    )
    x_grouped = x.scale.shape[1] > 1

    def of_group(index: Array, scale: Array, offset: Array | None) -> tuple[Array, Array | None]:
        offset = None if offset is None else rows.usable_offset(scale, offset)
        return jax.tree.map(lambda a: take(a, index, 1, 1), (scale, offset))

    def operands(index: Array, a: Array) -> dict[str, Array]:
        a, b = (
            take(a, index * size, size, 1),
            take(w.values, index * size // per_byte, size // per_byte, 1),
        )
        b = b if per_byte == 2 else b.view(jnp.int8)
        (p, x_offset), (scale, offset) = of_group(index, *x[1:]), of_group(index, *w[1:])
        given = {"sums": on.matmul(a, b, sums), "scale": scale.T} | ({"p": p} if x_grouped else {})
        if offset is not None:
            given["offset"] = round_to(offset, call.offset_dtype).T
            given["x_sums"] = a.sum(1, dtype=jnp.int32)[:, None].astype(jnp.float32)
        if x_offset is not None:
            w_sums = rows.decoded(b, call.w, lambda levels: levels.astype(jnp.int32)).sum(
                1, "int32"
            )
            given |= {"x_offset": x_offset, "w_sums": w_sums[None].astype(jnp.float32)}
        return given

    def over_groups(add: Callable[..., Array], a: Array) -> Array:
        def step(index: Array, total: Array) -> Array:
            return on.elementwise(add, {"total": total} | operands(index, a))

        zero = jnp.zeros_like(
            jax.tree.reduce(lambda s, v: s + v[:1, :1].astype(_FLOAT32), (x, w), 0)
        )
        # With many rows, it pays to add several groups in one pass over the total.
        unroll = 8 if sums.m > _FEW_ROWS else 1
        return repeat(call.k // size, step, jnp.broadcast_to(zero, (sums.m, sums.n)), unroll)

    columns = Columns(row_scale=None if x_grouped else x.scale)
    if not call.halves_x:
        return over_groups(partial(_add_group, size), a), columns
    # x = 16 * high + low + 8, and a row of eights stands for the constant.
    halves = [over_groups(_add_in_float16, half) for half in (a >> 4, (a & 15) - 8)]
    eights = over_groups(_add_cut, jnp.full_like(a, 4)) * 2
    return halves[0] * 16 + halves[1] + eights, columns


def _add_group(size: int, total: Array, sums: Array, scale: Array, **more: Array) -> Array:
    """`total` plus one group's `sum((x - x_offset) * (w - offset))`, scaled."""
    term = sums.astype(jnp.float32)
    if "offset" in more:
        term -= multiply(more["x_sums"], more["offset"])
    if "x_offset" in more:
        centred = more["w_sums"] - (multiply(more["offset"], size) if "offset" in more else 0)
        term -= multiply(more["x_offset"], centred)
    term = multiply(term, scale)
    return total + (multiply(term, more["p"]) if "p" in more else term)


def _scaled_by_cube(sums: Array, scale: Array) -> Array:
    return multiply(sums.astype(jnp.float32), keep_mantissa(scale, SCALE_MANTISSA, True))


def _add_cut(total: Array, sums: Array, scale: Array) -> Array:
    return total + _scaled_by_cube(sums, scale)


def _add_in_float16(total: Array, sums: Array, scale: Array) -> Array:
    return round_to(total + round_to(_scaled_by_cube(sums, scale), jnp.float16), jnp.float16)
