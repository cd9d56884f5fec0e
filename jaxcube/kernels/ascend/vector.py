"""Elementwise work as a vector core runs it: through UB, in tiles as large as will fit."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxcube.core.dtypes import c0
from jaxcube.core.integers import FRACTAL, ceil_div
from jaxcube.core.packing import unpack
from jaxcube.core.padding import pad_to
from jaxcube.kernels import matmul
from jaxcube.kernels.ascend.buffers import Buffers, budget
from jaxcube.kernels.schedule import block_filler, repeat, with_gradient_of
from jaxcube.tiling import PlatformInfo

Tiles = dict[str, Array]
Work = Callable[[Tiles, Buffers], Array]  # charges what it holds between its input and its result


def elementwise(compute: Callable[..., Array], operands: Tiles, chip: PlatformInfo) -> Array:
    """`compute(**operands)`, which broadcast. Those of one shape are walked as one long row."""
    first = next(iter(operands.values()))
    is_flat = all(a.shape in ((), first.shape) for a in operands.values())

    def tiled(operands: Tiles) -> Array:
        if is_flat:
            operands = {k: a.ravel() if a.shape == first.shape else a for k, a in operands.items()}
        grain = (1,) * (0 if is_flat else first.ndim - 1) + (c0(first.dtype),)
        result = in_tiles(lambda tiles, _: compute(**tiles), operands, grain, chip)
        return result.reshape(first.shape + result.shape[len(grain) :])

    return with_gradient_of(lambda operands: compute(**operands), tiled)(operands)


def widen_int4(packed: Array, chip: PlatformInfo) -> Array:
    """Bytes of int4 as int8 for the cube. The vector core converts by way of float16."""

    def work(tiles: Tiles, buffers: Buffers) -> Array:
        codes = unpack(tiles["int4"]).reshape(-1, 2)
        return buffers.hold("UB", "float16", codes.astype(jnp.float16)).astype(codes.dtype)

    fractal = FRACTAL * c0(packed.dtype) // 2  # bytes that widen to one
    codes = in_tiles(work, {"int4": pad_to(packed.ravel(), fractal)}, (fractal,), chip)
    return codes.ravel()[: 2 * packed.size].reshape(len(packed), -1)


def write_out(
    sums: Array, columns: matmul.Columns, call: matmul.Matmul, chip: PlatformInfo
) -> Array:
    """`matmul.write_out` on the accumulators, which the cube hands over in whole fractals."""

    def work(tiles: Tiles, buffers: Buffers) -> Array:
        wide = buffers.hold("UB", "float32", tiles["sums"].astype(jnp.float32))
        return matmul.write_out(wide, matmul.Columns(*map(tiles.get, columns._fields)), call)

    def tiled(sums: Array, columns: matmul.Columns) -> Array:
        given = {"sums": sums} | columns._replace(bias=None)._asdict()
        operands = {name: a for name, a in given.items() if a is not None}
        for axis in (0, 1):
            spanning = {k: a for k, a in operands.items() if a.shape[axis] == sums.shape[axis]}
            operands |= {name: pad_to(a, FRACTAL, axis) for name, a in spanning.items()}
        return in_tiles(work, operands, (FRACTAL, FRACTAL), chip)[: call.m, : call.n]

    return with_gradient_of(partial(matmul.write_out, call=call), tiled)(sums, columns)


def in_tiles(work: Work, operands: Tiles, grain: tuple[int, ...], chip: PlatformInfo) -> Array:
    """`work` over operands that broadcast together, in tiles made of whole `grain`s.

    The account of one grain decides how many make a tile, so the size follows the charges.
    """
    shape = _shape(operands)

    def one_tile(buffers: Buffers, tiles: Tiles) -> Array:
        for name, tile in tiles.items():
            buffers.hold("UB", name, tile, slots=2 if tile.ndim else 0)  # a scalar is a register
        return buffers.hold("UB", "result", work(tiles, buffers), slots=2)

    grains = {name: a[tuple(map(slice, grain[: a.ndim]))] for name, a in operands.items()}
    jax.eval_shape(partial(one_tile, trial := Buffers()), grains)
    room, tile = max(chip.usable_ub_size // trial.used("UB"), 1), list(grain)
    for axis in reversed(range(len(grain))):
        count = min(room, ceil_div(shape[axis], grain[axis]))
        room, tile[axis] = room // count, count * grain[axis]
    with budget(chip) as buffers:
        return _walk(partial(one_tile, buffers), operands, tile, 0)


def _walk(compute: Callable[[Tiles], Array], operands: Tiles, tile: list[int], axis: int) -> Array:
    if axis == len(tile):
        return compute(operands)
    length, size = _shape(operands)[axis], tile[axis]
    cut = {name: a for name, a in operands.items() if a.ndim and a.shape[axis] == length}

    def rest(part: Tiles) -> Array:
        return _walk(compute, operands | part, tile, axis + 1)

    fill, blank = block_filler(rest, cut, size, axis)
    # XLA copies an array of odd length ten times as fast as it zeroes one.
    start = next((a for a in cut.values() if jax.typeof(a) == jax.typeof(blank)), blank)
    return repeat(ceil_div(length, size), lambda i, done: fill(i * size, done), start)


def _shape(operands: Tiles) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(a.shape for a in operands.values()))
