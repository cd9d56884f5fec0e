"""Packing int4 values into bytes or words, and unpacking them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arguments import either
from jaxcube.core.arrays import as_array, entry_point, is_traced
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import integer
from jaxcube.devices import Device, resolve
from jaxcube.ops._arguments import PACKED, as_packed
from jaxcube.ops._axes.mesh import gathered


def pack_int4(
    a: ArrayLike,
    *,
    axis: int = -1,
    dtype: DTypeLike = jnp.uint8,
    device: Device | str | None = None,
) -> Array:
    """Pack integers from -8 to 7 along `axis`: two to a byte, or eight to an int32 word.

    The even index takes the low nibble. With bytes, an odd length gets a zero nibble; with words,
    the length must be a multiple of 8. A traced value out of range keeps its low four bits.

    >>> pack_int4([[1, -2, 3], [-8, 7, -1]]).tobytes().hex(" ")
    'e1 03 78 0f'
    """
    resolve(device)
    codes = as_array("a", a)
    packed, outside = _pack_int4(codes, axis, parse_dtype(dtype))
    # `jit` may have cut 64-bit values to 32, and so hidden one that is outside.
    if codes.dtype.itemsize == 8 or is_traced(outside) or np.asarray(outside):
        _check_codes(codes)
    return packed


def _check_codes(codes: Any) -> None:
    if is_traced(codes):
        return
    least, most = (int(end(np.asarray(codes), initial=0)) for end in (np.min, np.max))
    if least < -8 or most > 7:
        raise ValueError(f"a must hold int4 values, -8 to 7; got {least if least < -8 else most}")


def _any_outside(codes: Array) -> Array:
    """Whether a value is below -8 or above 7."""
    if codes.dtype != jnp.int8:  # the only integers that XLA reduces quickly
        codes = jnp.clip(codes, max(jnp.iinfo(codes.dtype).min, -9), 8).astype(jnp.int8)
    return (codes.min(initial=0) < -8) | (codes.max(initial=0) > 7)


@entry_point(static=(1, 2))
def _pack_int4(codes: Array, axis: int, word: np.dtype) -> tuple[Array, Array]:
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(f"a must hold integers, got {codes.dtype}")
    if word not in PACKED:
        raise TypeError(f"dtype must be {either(PACKED)}, got {word}")
    if codes.dtype in (jnp.int4, jnp.uint4):
        codes = codes.astype(jnp.int8)
    rows = gathered(_to_last("a", codes, axis), -1, unless_multiple_of=2 * word.itemsize)
    packed = packing.pack(rows)
    if word.itemsize == 4:
        if rows.shape[-1] % 8:
            raise ValueError(
                f"a must have a multiple of 8 values along axis {axis} to fill {word} words, got "
                f"{rows.shape[-1]}; bytes take any length"
            )
        packed = packing.to_words(packed)
    packed = jnp.moveaxis(jax.lax.bitcast_convert_type(packed, word), -1, axis)
    return packed, _any_outside(codes)


def unpack_int4(
    packed: ArrayLike,
    *,
    axis: int = -1,
    size: int | None = None,
    device: Device | str | None = None,
) -> Array:
    """The int8 values in bytes or 32-bit words along `axis`; `size` drops the padding.

    >>> unpack_int4(np.uint8([0xE1, 0x03]), size=3).tolist()
    [1, -2, 3]
    """
    resolve(device)
    return _unpack_int4(as_packed("packed", packed), axis, size)


@entry_point(static=(1, 2))
def _unpack_int4(packed: Array, axis: int, size: int | None) -> Array:
    codes = packing.unpack(_to_last("packed", packed, axis))
    if size is not None:
        length = codes.shape[-1]
        least = max(length - 2 * packed.dtype.itemsize + 1, 0)
        size = integer("size", size, least, length)
        codes = codes if size == length else gathered(codes, -1)[..., :size]
    return jnp.moveaxis(codes, -1, axis)


def _to_last(name: str, a: Array, axis: int) -> Array:
    if a.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    return jnp.moveaxis(a, integer("axis", axis, -a.ndim, a.ndim - 1), -1)
