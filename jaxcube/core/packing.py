"""Four-bit codes, two to a byte with the even index in the low nibble."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.fusion import unfused
from jaxcube.core.padding import pad_to


def pack(codes: Array) -> Array:
    """Pack the last axis into uint8; an odd length gets a zero nibble."""
    codes = codes.astype(jnp.uint8)
    low, high = codes[..., 0::2], codes[..., 1::2]
    return (low & 15) | (pad_to(high, low.shape[-1]) << 4)


def split_nibbles(packed: Array) -> tuple[Array, Array]:
    """The low and the high int4 of every byte, as int8."""
    signed = lax.bitcast_convert_type(packed, jnp.int8)
    return signed << 4 >> 4, signed >> 4


def unpack(packed: Array, convert: Callable[..., Array] = lambda codes: codes, *more: Any) -> Array:
    """The int4 values along the last axis of bytes or words, as int8.

    `convert(codes, *more)` joins the same pass, and sees them as `[..., bytes, 2]`.
    """

    def by_select(packed: Array, *more: Any) -> Array:
        is_low = lax.iota(jnp.int8, 2).reshape((1,) * packed.ndim + (2,)) == 0
        return convert(jnp.where(is_low, *split_nibbles(packed[..., None])), *more)

    def by_stack(packed: Array, *more: Any) -> Array:
        return convert(jnp.stack(split_nibbles(packed), -1), *more)

    # A GPU fuses the stack into a product. A CPU is ten times as fast with a select, kept apart.
    arrays = to_bytes(packed), *more
    on_cpu = partial(unfused, by_select)
    return merge_last(lax.platform_dependent(*arrays, cpu=on_cpu, default=by_stack))


def to_bytes(packed: Array) -> Array:
    """Bytes or 32-bit words as uint8, along the last axis."""
    as_bytes = lax.bitcast_convert_type(packed, jnp.uint8)
    return as_bytes if as_bytes.ndim == packed.ndim else merge_last(as_bytes)


def to_words(packed: Array) -> Array:
    """Bytes as little-endian int32 words, along the last axis."""
    fours = packed.reshape(*packed.shape[:-1], packed.shape[-1] // 4, 4)
    return lax.bitcast_convert_type(fours, jnp.int32)


def merge_last(a: Array) -> Array:
    return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])
