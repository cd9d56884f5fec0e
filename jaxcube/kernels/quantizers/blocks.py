"""The quantizers over many rows, in blocks that suit a cache. `x` is `[rows, width]`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.kernels import philox
from jaxcube.kernels.quantizers import rows
from jaxcube.kernels.quantizers.rows import Method, Rows
from jaxcube.kernels.schedule import differentiable_blocks, map_blocks, per_row


def quantize(x: Array, clip_ratio: Array, how: Method, block: int) -> Rows:
    def some_rows(some: tuple[Array, Array | None]) -> Rows:
        x, own_ratio = some
        return rows.quantize(x, clip_ratio if own_ratio is None else own_ratio, how)

    return map_blocks(some_rows, (x, per_row(clip_ratio)), block, jax.device_count())


def fake_quantize(
    x: Array, clip_ratio: Array, key: Array | None, index: Array | None, how: Method, block: int
) -> Array:
    """With two words of `key`, each row draws its own Philox stream, chosen by its `index`."""
    stream = philox.Stream(1, x.shape[1], x.shape[1], 10, np.dtype(np.float32))

    def noise(key: Array, index: Array) -> Array:
        counter = jnp.pad(index[None], (3, 0))
        return philox.generate(key, counter, stream, stream.columns)[0]

    def some_rows(key: Array | None, some: tuple[Any, ...]) -> Array:
        x, ratio, index = some
        drawn = None if key is None else jax.vmap(noise, (None, 0))(key, index)
        return rows.fake(x, ratio, drawn, how)

    each_row = x, jnp.broadcast_to(clip_ratio, len(x)), index
    return differentiable_blocks(some_rows, key, each_row, block)
