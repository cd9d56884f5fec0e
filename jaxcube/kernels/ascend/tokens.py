"""FlatQuant as the chip runs it: core by core, a few tokens at a time, through its buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcube.core.integers import FRACTAL, round_up
from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.quantizer import MX_BLOCK
from jaxcube.core.rounding import narrow
from jaxcube.kernels import flat_quant as token
from jaxcube.kernels.ascend.buffers import Buffers
from jaxcube.kernels.ascend.cube import tiled_product
from jaxcube.kernels.ascend.cube_core import Blocks
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import Index, block_filler, map_blocks, per_row, repeat

_VECTOR_ELEMENTS = 16384  # that a vector core takes at a time


@dataclass(frozen=True)
class Schedule:
    """Who takes which tokens, and in what tiles."""

    cores: int
    group: int  # tokens in one step
    # For a core and the number of tokens to process: its steps, and the first token of a step.
    share: Callable[[Index, Index], tuple[Index, Callable[[Index], Index]]]
    right: Blocks
    left: Blocks | None  # None where the vector core applies a 1 x 1 factor
    l1_slots: int  # of x and U beside the factors; 0 where the products bring their own tiles


def flat_quant(
    x: Array,
    p1: Array,
    p2: Array,
    clip_ratio: Array,
    active: Array | None,
    how: token.Arithmetic,
    schedule: Schedule,
    buffers: Buffers,
) -> tuple[Array, Array]:
    n = x.shape[2]
    rows = FRACTAL * (_VECTOR_ELEMENTS // FRACTAL // round_up(n, FRACTAL))
    together = min(schedule.group, len(x), rows) if schedule.left is None else 1

    def one_token(y: Array, own_ratio: Array | None, active: Array | None) -> tuple[Array, Array]:
        def codes(y: Array) -> Array:
            piece = narrow(y, jnp.float16)
            (packed,) = _through_ub(
                buffers, piece, lambda y: (token.packed_codes(y, factor, how),), together
            )
            return packed.reshape(len(y), -1)

        # A token that is taller than UB takes is read twice: for its maximum, then for its codes.
        largest = map_blocks(jax.vmap(lambda row: token.largest_magnitude(row[None])), y, rows)
        ratio = clip_ratio if own_ratio is None else own_ratio
        scaling = token.token_scaling(token.largest_magnitude(largest[None]), ratio, how)
        scale, factor = token.skip_unless(active, *scaling)
        return map_blocks(codes, y, rows), buffers.hold("UB", "scale", scale, slots=together)

    def one_step(tokens: tuple[Any, ...]) -> tuple[Array, Array]:
        y = _transform(tokens[0], p1, p2, schedule, buffers)
        return map_blocks(lambda some: jax.vmap(one_token)(*some), (y, *tokens[1:]), together)

    count = len(x) if active is None else active.sum(dtype=jnp.int32)
    return _over_cores(one_step, (x, per_row(clip_ratio), active), count, schedule)


def flat_quant_mx(
    x: Array, p1: Array, p2: Array | None, dst_type_max: float, schedule: Schedule, buffers: Buffers
) -> tuple[Array, Array]:
    pair = 2 * MX_BLOCK

    def some_blocks(y: Array) -> tuple[Array, Array]:
        quantize = partial(token.quantize_mx, dtype=x.dtype, dst_type_max=dst_type_max)
        values, scales = _through_ub(buffers, narrow(y, jnp.bfloat16), quantize)
        return values.reshape(len(y), MX_BLOCK), buffers.hold("UB", "scale", scales)

    def one_token(y: Array) -> tuple[Array, Array]:
        pairs = pad_to_multiple(y.reshape(-1), pair).reshape(-1, pair)
        values, scales = map_blocks(some_blocks, pairs, _VECTOR_ELEMENTS // pair)
        return values.reshape(-1)[: y.size // 2], scales

    def one_step(x: Array) -> tuple[Array, Array]:
        return map_blocks(jax.vmap(one_token), _transform(x, p1, p2, schedule, buffers), 1)

    return _over_cores(one_step, x, len(x), schedule)


def _over_cores(one_step: Callable[[Any], Any], tokens: Any, count: Index, s: Schedule) -> Any:
    fill, blank = block_filler(one_step, tokens, s.group)

    def one_core(core: Array, results: Any) -> Any:
        steps, first_token = s.share(core, count)
        return repeat(steps, lambda step, results: fill(first_token(step), results), results)

    return repeat(s.cores, one_core, blank)


def _transform(x: Array, p1: Array, p2: Array | None, s: Schedule, buffers: Buffers) -> Array:
    _, m, n = x.shape

    def in_l1(role: str, a: Array, axes: tuple[int, ...], slots: int) -> Array:
        for axis in axes:
            a = pad_to_multiple(a, FRACTAL, axis)
        return buffers.hold("L1", role, a, x.dtype, slots if s.l1_slots else 0)

    def right(stack: Array, p2: Array, dtype: DTypeLike) -> Array:
        u = tiled_product(stack, p2, dtype, s.right, buffers)
        return in_l1("U", u, (), s.l1_slots)

    def left(p1: Array, beside: Array, dtype: DTypeLike) -> Array:
        if s.left is None:
            return product(p1, beside, dtype)
        return tiled_product(in_l1("p1", p1, (0, 1), 1), beside, dtype, s.left, buffers)

    p2 = None if p2 is None else in_l1("p2", p2, (0, 1), 1)
    tiles = in_l1("x", x, (2,) if s.left is None else (1, 2), s.l1_slots)
    return token.transform(tiles, p1, p2, x.dtype, right, left)[:, :m, :n]


def _through_ub(
    buffers: Buffers, y: Array, quantize: Callable[[Array], tuple[Array, ...]], tokens: int = 1
) -> tuple[Array, ...]:
    """`quantize` on a 16-bit piece of Y. What comes in and what goes out are double buffers."""
    buffers.hold("UB", "Y", y, slots=2 * tokens)
    buffers.hold("UB", "Z", y, slots=tokens)  # Y in units of the scale, in the same type
    codes, *more = quantize(buffers.hold("UB", "product", y.astype(jnp.float32), slots=tokens))
    return buffers.hold("UB", "codes", codes, slots=2 * tokens), *more
