"""Packed codes with their scales, and the ways in and out of that form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arguments import either
from jaxcube.core.arrays import as_array, entry_point, is_traced
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import ceil_div, integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels import mx
from jaxcube.ops._arguments import PACKED, as_packed
from jaxcube.ops._axes.mesh import gathered, over_leading


class Quantized(NamedTuple):
    """Packed 4-bit codes and their scales. The dtype of `scale` tells the two kinds apart.

    int4: `scale` is float32, one for each token, and its shape leads that of `values`.
    FP4: `values` is `[..., size/2]`, and `scale` is float8_e8m0fnu `[..., ceil(size/64), 2]`.
    """

    values: Array
    scale: Array


jax.export.register_namedtuple_serialization(Quantized, serialized_name="jaxcube.Quantized")


def as_quantized(name: str, quantized: Any) -> Quantized:
    if not isinstance(quantized, tuple | list) or len(quantized) != 2:
        raise TypeError(f"{name} must be a pair (values, scale), got {type(quantized).__name__}")
    values, scale = quantized
    return Quantized(as_packed(f"{name}.values", values), as_array(f"{name}.scale", scale))


def dequantize(quantized: Quantized, *, device: Device | str | None = None) -> Array:
    """Codes times their scales, in float32, with the shape of `values` once it is unpacked."""
    resolve(device)
    return _dequantize(*as_quantized("quantized", quantized))


@entry_point()
def _dequantize(values: Array, scale: Array) -> Array:
    values = packing.to_bytes(_to_last("values", values, -1))
    if scale.dtype == jnp.float8_e8m0fnu:
        expected = (*values.shape[:-1], ceil_div(values.shape[-1], mx.BLOCK), 2)
        if scale.shape != expected:
            raise ValueError(
                f"scale must have shape {expected} for FP4 values {values.shape}, got {scale.shape}"
            )
        return over_leading(lambda pair: mx.dequantize(*pair), values.ndim - 1, (values, scale))
    scale = token_scales("scale", scale, values)
    scale = scale.reshape(scale.shape + (1,) * (values.ndim + 1 - scale.ndim))
    return packing.unpack(values, lambda codes, scale: codes.astype(jnp.float32) * scale, scale)


def token_scales(name: str, scale: Array, values: Array) -> Array:
    """The int4 kind of `scale` as float32, once it is known to fit `values`."""
    if not jnp.issubdtype(scale.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating point, got {scale.dtype}")
    if scale.ndim == values.ndim and scale.shape[-1:] == (1,):  # as checkpoints keep it
        scale = scale[..., 0]
    if scale.ndim >= values.ndim or scale.shape != values.shape[: scale.ndim]:
        raise ValueError(
            f"{name} must have the leading axes of its values {values.shape}, got {scale.shape}"
        )
    return scale.astype(jnp.float32)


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
