"""Four-bit codes, two to a byte with the even index in the low nibble."""

from collections.abc import Callable
from functools import partial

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


def unpack(
    packed: Array, convert: Callable[..., Array] = lambda codes: codes, *more: Array
) -> Array:
    """The int4 values along the last axis of bytes or words, as int8.

    `convert(codes, *more)` joins the same pass, and sees them as `[..., bytes, 2]`.
    """

    def by_select(packed: Array, *more: Array) -> Array:
        is_low = lax.iota(jnp.int8, 2).reshape((1,) * packed.ndim + (2,)) == 0
        return convert(jnp.where(is_low, *split_nibbles(packed[..., None])), *more)

    def by_stack(packed: Array, *more: Array) -> Array:
        return convert(jnp.stack(split_nibbles(packed), -1), *more)

    # A GPU fuses the stack into a product. A CPU is ten times as fast with a select, kept apart.
    arrays = to_bytes(packed), *more
    on_cpu = partial(unfused, by_select)
    return _merge_last(lax.platform_dependent(*arrays, cpu=on_cpu, default=by_stack))


def to_bytes(packed: Array) -> Array:
    """Bytes or 32-bit words as uint8, along the last axis."""
    as_bytes = lax.bitcast_convert_type(packed, jnp.uint8)
    return as_bytes if as_bytes.ndim == packed.ndim else _merge_last(as_bytes)


def to_words(packed: Array) -> Array:
    """Bytes as little-endian int32 words, along the last axis."""
    fours = packed.reshape(*packed.shape[:-1], packed.shape[-1] // 4, 4)
    return lax.bitcast_convert_type(fours, jnp.int32)


def encode_fp4(x: Array) -> Array:
    """The E2M1 code nearest to each float32, ties to even; anything above 6 saturates."""
    size = jnp.abs(x)
    # The magnitudes step by 1/2 up to 2, by 1 up to 4, and then by 2.
    index = jnp.minimum(
        jnp.minimum(jnp.round(size * 2), jnp.round(size) + 2),
        jnp.minimum(jnp.round(size * 0.5) + 4, 7),
    )
    return index.astype(jnp.int32) | jnp.where(jnp.signbit(x), 8, 0).astype(jnp.int32)


def decode_fp4(codes: Array) -> Array:
    """The float32 values of E2M1 codes, which may be sign-extended."""
    index = (codes & 7).astype(jnp.float32)
    size = jnp.maximum(jnp.maximum(index * 0.5, index - 2), index * 2 - 8)
    return jnp.where((codes & 8) != 0, -size, size)


def _merge_last(a: Array) -> Array:
    return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])
