"""Loops that walk an array a block of rows at a time.

`rows` is a pytree of arrays that share their first axis, and `compute` maps a block of such rows to
as many rows of results. A block that would pass the end is moved back to overlap the one before,
so no input is padded or copied.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcube.core.integers import ceil_div, even_piece

Rows = Any
Index = int | Array
Kernel = Callable[..., Any]


def repeat(count: Index, step: Callable[[Any, Any], Any], state: Any, unroll: int = 1) -> Any:
    """`lax.fori_loop` with an int32 counter, and no loop where one step is all."""
    if isinstance(count, int) and count == 1:
        return step(jnp.int32(0), state)
    with jax.enable_x64(False):
        return lax.fori_loop(0, count, step, state, unroll=unroll if unroll > 1 else None)


def with_gradient_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, until it is differentiated: then `plain`, which gives the same results."""
    run = jax.custom_jvp(fast)
    run.defjvp(partial(jax.jvp, plain))
    return run


def map_blocks(compute: Callable[[Any], Any], rows: Rows, block: int, devices: int = 1) -> Any:
    """`compute(rows)`, worked out about `block` rows at a time.

    The rows are viewed as one lane for each device, and each block takes a slice of every lane.
    Slicing a sharded axis would gather the whole array; this slices inside each shard.
    """
    count = row_count(rows)
    if count <= block:
        return compute(rows)
    lanes = math.gcd(count, devices)
    length = count // lanes
    height = even_piece(length, block // lanes)

    def merge(a: Array) -> Array:
        return a.reshape(a.shape[0] * a.shape[1], *a.shape[2:])

    def split(a: Array) -> Array:
        return a.reshape(lanes, a.shape[0] // lanes, *a.shape[1:])

    def compute_lanes(slices: Rows) -> Any:
        return jax.tree.map(split, compute(jax.tree.map(merge, slices)))

    step, blank = block_filler(compute_lanes, jax.tree.map(split, rows), height, 1)
    done = repeat(ceil_div(length, height), lambda i, done: step(i * height, done), blank)
    return jax.tree.map(merge, done)


def scan_blocks(compute: Callable[[Any], Array], rows: Rows, block: int) -> Array:
    """Like `map_blocks`, for one result, but cheap to differentiate.

    The gradient of a dynamic slice is a full-size array in every step, so this uses `lax.map`.
    """
    count = row_count(rows)
    if count <= block:
        return compute(rows)
    # Lanes would slow the gradient, so there are only as many as a mesh can split.
    lanes = math.gcd(count, auto_shards(jax.tree.leaves(rows)[0]))
    length, most = count // lanes, max(block // lanes, 1)
    # A ragged end is joined with a copy, so a height that divides the rows is worth a search.
    height = next((height for height in range(most, most // 8, -1) if length % height == 0), most)
    steps, rest = divmod(length, height)

    def one_lane(rows: Rows) -> Array:
        blocks = jax.tree.map(lambda a: a[rest:].reshape(steps, height, *a.shape[1:]), rows)
        results = lax.map(compute, blocks)
        results = results.reshape(steps * height, *results.shape[2:])
        if rest:
            return jnp.concatenate([compute(jax.tree.map(lambda a: a[:rest], rows)), results])
        return results

    if lanes == 1:
        return one_lane(rows)
    results = jax.vmap(one_lane)(jax.tree.map(lambda a: a.reshape(lanes, -1, *a.shape[1:]), rows))
    return results.reshape(count, *results.shape[2:])


def differentiable_blocks(
    compute: Callable[[Any, Any], Array], shared: Any, rows: Rows, block: int
) -> Array:
    """`compute(shared, rows)` by blocks. A backward pass recomputes each, and keeps only `rows`."""

    def for_gradients(shared: Any, rows: Rows) -> Array:
        return scan_blocks(jax.checkpoint(partial(compute, shared)), rows, block)

    def with_no_copy(shared: Any, rows: Rows) -> Array:
        return map_blocks(partial(compute, shared), rows, block, jax.device_count())

    run = (
        with_gradient_of(for_gradients, with_no_copy) if row_count(rows) > block else for_gradients
    )
    return run(shared, rows)


def map_columns(compute: Callable[[Any], Array], rows: Rows, block: int) -> Array:
    """Like `map_blocks`, where each of `rows` gives a column of the result."""
    count = row_count(rows)
    if count <= max(block, 1):
        return compute(rows)
    height = even_piece(count, block)
    fill, blank = block_filler(compute, rows, height, result_axis=1)
    return repeat(ceil_div(count, height), lambda i, done: fill(i * height, done), blank)


def per_row(option: Array) -> Array | None:
    """`option` if a loop has to slice it. One number for all rows is never spread to an array."""
    return option if option.ndim else None


def block_filler(
    compute: Callable[[Any], Any],
    rows: Rows,
    block: int,
    axis: int = 0,
    result_axis: int | None = None,
) -> tuple[Callable[[Index, Any], Any], Any]:
    """A function `fill(start, results)` that fills in one block, and all-zero results to begin."""
    count = jax.tree.leaves(rows)[0].shape[axis]
    block, along = min(block, count), axis if result_axis is None else result_axis
    compute = jax.jit(compute)  # traced once, though called twice

    def compute_at(start: Index) -> Any:
        return compute(jax.tree.map(lambda a: take(a, start, block, axis), rows))

    def fill(start: Index, results: Any) -> Any:
        def store(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, along)

        return jax.tree.map(store, results, compute_at(start))

    def blank(part: Array) -> Array:
        # Only the type of `part` is used, which says how it is sharded and where it varies.
        shape = [count if i == along else extent for i, extent in enumerate(part.shape)]
        return jnp.broadcast_to(jnp.zeros_like(part.max(along, keepdims=True, initial=0)), shape)

    return fill, jax.tree.map(blank, compute_at(jnp.int32(0)))


def auto_shards(a: Array) -> int:
    """Into how many parts XLA may have split `a` unseen. It gathers them to slice or flatten it."""
    mesh = jax.typeof(a).sharding.mesh
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def row_count(rows: Rows) -> int:
    return len(jax.tree.leaves(rows)[0])


def take(a: Array, start: Index, size: int, axis: int) -> Array:
    """A slice that a loop can afford."""
    if a.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(a, start, size, axis)
    # The CPU would widen the whole of a bfloat16 array ahead of the loop, so slice its bits.
    a, start = lax.optimization_barrier((a, start))
    bits = lax.dynamic_slice_in_dim(lax.bitcast_convert_type(a, jnp.uint16), start, size, axis)
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def batchable(kernel: Kernel, shared: int = 2) -> Kernel:
    """`kernel(x, *more)`, to which a batch of `vmap` is just more rows of `x`.

    Plain `vmap` would multiply each block by the size of the batch. That is still what happens if
    it maps one of the first `shared` of `more`. Each of the others is None, one number, or one
    number a row.
    """
    run = custom_vmap(kernel)

    @run.def_vmap
    def _(size: int, mapped: list[Any], x: Array, *more: Any) -> Any:
        sharded = any(any(jax.typeof(a).sharding.spec) for a in jax.tree.leaves((x, more)))
        empty_or_open = not isinstance(size, int) or size * x.size == 0
        if any(mapped[1 : 1 + shared]) or sharded or empty_or_open:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(kernel, axes)(x, *more)
        else:
            count, *shape = x.shape[mapped[0] :]

            def as_rows(a: Any, is_mapped: bool, row: tuple[int, ...] = ()) -> Any:
                if a is None or a.ndim == 0:
                    return a
                a = a.reshape(size if is_mapped else 1, -1, *row)
                return jnp.broadcast_to(a, (size, count, *row)).reshape(-1, *row)

            options = map(as_rows, more[shared:], mapped[1 + shared :])
            results = run(as_rows(x, mapped[0], tuple(shape)), *more[:shared], *options)
            results = jax.tree.map(lambda a: a.reshape(size, count, *a.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return run
