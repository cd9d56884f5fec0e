"""Quantizing on a vector core, which reads each row for its extremes and then for its codes."""

import jax.numpy as jnp
from jax import Array

from jaxcube.core.integers import ceil_div
from jaxcube.core.packing import pack
from jaxcube.kernels.ascend.buffers import Buffers
from jaxcube.kernels.ascend.vector import Tiles, in_tiles
from jaxcube.kernels.quantizers import rows
from jaxcube.kernels.quantizers.rows import Method, Rows, Unit
from jaxcube.tiling import PlatformInfo

_PIECE = 128  # values of 16 bits that one vector instruction reads


def quantize(x: Array, clip_ratio: Array, how: Method, chip: PlatformInfo) -> Rows:
    units = rows.in_units(x, how.quantizer)
    count, size = units.shape[0] * units.shape[1], units.shape[2]
    piece = min(size, _PIECE)
    # Padding repeats the last value, which leaves the extremes as they are.
    pieces = jnp.pad(units.reshape(count, size), ((0, 0), (0, -size % piece)), "edge")
    pieces = pieces.reshape(count, ceil_div(size, piece), piece)

    def widened(tiles: Tiles, buffers: Buffers) -> Array:
        return buffers.hold("UB", "float32", tiles["x"].astype(jnp.float32))

    def extremes(tiles: Tiles, buffers: Buffers) -> Array:
        return rows.extremes(widened(tiles, buffers), how)

    def codes(tiles: Tiles, buffers: Buffers) -> Array:
        own = Unit(*map(tiles.get, Unit._fields))  # type: ignore[arg-type]
        encoded = rows.encode(widened(tiles, buffers), own, how)
        return pack(encoded) if how.quantizer.per_byte == 2 else encoded

    found = in_tiles(extremes, {"x": pieces}, (1, 1), chip).max(1)
    unit = rows.scaling(found.reshape(*units.shape[:2], -1), clip_ratio, how)
    parts = {k: a.reshape(count, 1, 1) for k, a in unit._asdict().items() if a is not None}
    del parts["scale"]  # which is only written out
    values = in_tiles(codes, {"x": pieces} | parts, (1, 1), chip).reshape(count, -1)
    per_byte = how.quantizer.per_byte
    values = values[:, : size // per_byte].ravel().reshape(len(x), -1)
    return rows.with_scales(values[:, : x.shape[1] // per_byte], unit)
