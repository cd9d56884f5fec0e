"""FlatQuant over many tokens, in blocks that suit a cache. `x` is `[tokens, M, N]`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.packing import pad_to_multiple
from jaxcube.kernels import mx
from jaxcube.kernels.flat_quant import Arithmetic, fake_quantize, quantize, transform
from jaxcube.kernels.schedule import auto_shards, map_blocks

_VECTOR = 8  # float32 elements


def per_token(clip_ratio: Array) -> Array | None:
    """`clip_ratio` if a loop has to slice it. One ratio for all is never spread to an array."""
    return clip_ratio if clip_ratio.ndim else None


def flat_quant(
    x: Array,
    p1: Array,
    p2: Array,
    clip_ratio: Array,
    active: Array | None,
    how: Arithmetic,
    block: int,
) -> tuple[Array, Array]:
    def one_token(x: Array, own_ratio: Array | None, active: Array | None) -> tuple[Array, Array]:
        ratio = clip_ratio if own_ratio is None else own_ratio
        return quantize(_transform(x, p1, p2), ratio, active, how)

    return _map_tokens(one_token, (x, per_token(clip_ratio), active), block)


def flat_quant_mx(
    x: Array, p1: Array, p2: Array | None, dst_type_max: float, block: int
) -> tuple[Array, Array]:
    def one_token(x: Array) -> tuple[Array, Array]:
        return mx.quantize(_transform(x, p1, p2), x.dtype, dst_type_max)

    return _map_tokens(one_token, (x,), block)


def fake_flat_quant(
    x: Array, p1: Array, p2: Array, clip_ratio: Array, how: Arithmetic | None, block: int
) -> Array:
    """With no arithmetic, the transform alone."""
    # Gradients are summed over blocks in the type that the factors enter the loop with.
    p1, p2 = p1.astype(jnp.float32), p2.astype(jnp.float32)

    @jax.checkpoint  # the backward pass recomputes a block, so that only `x` is kept
    def one_token(token: tuple[Array, Array]) -> Array:
        x, ratio = token
        y = _transform(x, p1, p2)
        return (y if how is None else fake_quantize(y, ratio, how)).astype(x.dtype)

    tokens = (x, jnp.broadcast_to(clip_ratio, len(x)))
    if len(x) <= block:
        return jax.vmap(one_token)(tokens)
    # A loop that slices `x` by hand would add a full-size gradient at every step. `lax.map` joins
    # a ragged last block with a copy, so a block that divides the tokens is worth a search.
    lanes = math.gcd(len(x), auto_shards(x))
    length, block = len(x) // lanes, max(block // lanes, 1)
    divisors = (size for size in range(block, block // 4, -1) if length % size == 0)
    walk = partial(lax.map, one_token, batch_size=next(divisors, block))
    if lanes == 1:
        return walk(tokens)
    # A lane for each shard, as in `map_blocks`: a loop along a sharded axis would gather it.
    in_lanes = jax.tree.map(lambda a: a.reshape(lanes, length, *a.shape[1:]), tokens)
    return jax.vmap(walk)(in_lanes).reshape(x.shape)


def _transform(x: Array, p1: Array, p2: Array | None) -> Array:
    # Rows of U that end in the middle of a vector are rounded and moved one element at a time.
    padded = None if p2 is None else pad_to_multiple(p2, _VECTOR)
    return transform(x, p1, padded, x.dtype)[:, : x.shape[1]]


def _map_tokens(one_token: Callable[..., Any], tokens: tuple[Any, ...], block: int) -> Any:
    return map_blocks(lambda some: jax.vmap(one_token)(*some), tokens, block, jax.device_count())
