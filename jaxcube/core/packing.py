"""Four-bit codes, two to a byte with the even index in the low nibble."""

import jax.numpy as jnp
from jax import Array, lax


def pad_to_multiple(a: Array, multiple: int, axis: int = -1) -> Array:
    """`a` with zeros after its end along `axis`."""
    widths = [(0, 0, 0)] * a.ndim
    widths[axis] = (0, -a.shape[axis] % multiple, 0)
    return lax.pad(a, jnp.zeros((), a.dtype), widths) if widths[axis][1] else a


def join_nibbles(low: Array, high: Array) -> Array:
    """Bytes from the low four bits of two integer arrays."""
    return ((low & 15) | (high << 4)).astype(jnp.uint8)


def split_nibbles(packed: Array) -> tuple[Array, Array]:
    """The low and the high int4 of every byte, as int8."""
    signed = lax.bitcast_convert_type(packed, jnp.int8)
    return (signed << 4) >> 4, signed >> 4


def pack(codes: Array) -> Array:
    """Pack the last axis into uint8; an odd length gets a zero nibble."""

    def by_pairs(codes: Array) -> Array:
        pairs = lax.bitcast_convert_type(_split_last(codes, 2), jnp.uint16)
        return join_nibbles(pairs, pairs >> 8)

    def by_strides(codes: Array) -> Array:
        # A GPU would store the codes before it could read them as pairs.
        return join_nibbles(codes[..., 0::2], codes[..., 1::2])

    codes = pad_to_multiple(codes.astype(jnp.uint8), 2)
    return lax.platform_dependent(codes, cpu=by_pairs, default=by_strides)


def unpack(packed: Array) -> Array:
    """The int4 values along the last axis of bytes or words, as int8."""
    return interleave(*split_nibbles(to_bytes(packed)))


def interleave(even: Array, odd: Array) -> Array:
    return _merge_last(jnp.stack([even, odd], axis=-1))


def to_bytes(packed: Array) -> Array:
    """Bytes or 32-bit words as uint8, along the last axis."""
    as_bytes = lax.bitcast_convert_type(packed, jnp.uint8)
    return as_bytes if as_bytes.ndim == packed.ndim else _merge_last(as_bytes)


def to_words(packed: Array) -> Array:
    """Bytes as little-endian int32 words, along the last axis."""
    return lax.bitcast_convert_type(_split_last(packed, 4), jnp.int32)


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


def _split_last(a: Array, group: int) -> Array:
    return a.reshape(*a.shape[:-1], a.shape[-1] // group, group)


def _merge_last(a: Array) -> Array:
    return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])
