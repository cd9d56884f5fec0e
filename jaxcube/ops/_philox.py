"""Philox4x32 random words."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.arguments import either
from jaxcube.core.arrays import entry_point, is_traced
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.philox import Stream
from jaxcube.ops._arguments import as_shape, check_result, resident
from jaxcube.ops._axes.mesh import over_leading

_DTYPES = tuple(map(np.dtype, ("uint32", "int32", "float32")))
_WORD = np.dtype("uint32")
_MAX_WORDS = 2**31 - 1


def philox(
    key: Any,
    counter: Any,
    shape: int | Sequence[int],
    *,
    stride: int | None = None,
    rounds: int = 10,
    dtype: DTypeLike = jnp.uint32,
    device: Device | str | None = None,
) -> Array:
    """Words of the Philox4x32 stream: word `i` is word `i % 4` of the block at `counter + i // 4`.

    So any slice can be computed on its own: the words from `4 * j` on are those of `counter + j`.

    Args:
        key: two uint32 words, lowest first, or one integer below 2**64.
        counter: four words or one integer below 2**128; it carries through all, and wraps. Both may
            be traced. Traced words are read as unsigned, and a traced scalar fills the lowest.
            Without x64, `jit` cuts a 64-bit argument to its low half before this function sees
            it, so pass a traced key or counter as uint32 words.
        shape: of the result, with fewer than 2**31 words in all.
        stride: the distance in the stream, in words, between rows of `shape`. The result is dense.
        rounds: 10, or 7, which is the default of Ascend C.
        dtype: uint32; int32 for the same bits; or float32, the low 23 bits scaled to [0, 1).
        device: a device or its name.

    >>> [hex(word) for word in philox(0, 0, 3).tolist()]
    ['0x6627e8d5', '0xe169c58d', '0xbc57ac4c']
    """
    stride = None if stride is None else integer("stride", stride, 0, 2**32 - 1)
    key, counter = _words("key", key, 2), _words("counter", counter, 4)
    return _philox(key, counter, as_shape(shape), stride, rounds, dtype, resolve(device))


@entry_point(static=(2, 3, 4, 5, 6))
def _philox(
    key: Array,
    counter: Array,
    shape: tuple[int, ...],
    stride: int | None,
    rounds: int,
    dtype: DTypeLike,
    device: Device,
) -> Array:
    if rounds not in (7, 10):
        raise ValueError(f"rounds must be 7 or 10, got {rounds!r}")
    if (dtype := parse_dtype(dtype)) not in _DTYPES:
        raise TypeError(f"dtype must be {either(_DTYPES)}, got {dtype}")
    size, columns = math.prod(shape), shape[-1] if shape else 1
    if size > _MAX_WORDS:
        raise ValueError(f"shape {shape} has {size} words, and one call makes at most {_MAX_WORDS}")
    check_result(shape)
    stride = columns if stride is None else integer("stride", stride, columns, 2**32 - 1)
    if stride == columns or size <= columns:
        columns = stride = size
    stream = Stream(size // columns if size else 1, columns, stride, int(rounds), dtype)
    device.accept_philox(stream)
    key, counter = jnp.asarray(key), jnp.asarray(counter)  # with `jit` off, they may be NumPy's
    words = over_leading(lambda key, counter: device.philox(key, counter, stream), 0, key, counter)
    return words.ravel().reshape(shape)  # in two steps, which `vmap` can follow over a mesh


def _words(name: str, value: Any, count: int) -> Any:
    if getattr(value, "shape", None) == (count,) and value.dtype == _WORD:
        return value
    if not isinstance(value, int) and (is_traced(value) or isinstance(value, Array)):
        return _array_words(name, value, count)
    if isinstance(value, int) or np.ndim(value) == 0:
        number = integer(name, value, 0, 2 ** (32 * count) - 1)
        return resident(np.frombuffer(number.to_bytes(4 * count, "little"), "<u4"))
    _check_count(name, np.shape(value), count)
    return np.array([integer(f"each word of {name}", w, 0, 2**32 - 1) for w in value], np.uint32)


def _array_words(name: str, value: Any, count: int) -> Any:
    if isinstance(value, Sequence):
        words = [w if is_traced(w) else np.uint32(integer(name, w, 0, 2**32 - 1)) for w in value]
        value = jnp.stack([_unsigned(name, word) for word in words])
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} must hold integers, got a key of jax.random: pass its key_data")
    if not is_traced(value):
        return _words(name, np.asarray(value)[()], count)
    if value.ndim == 0:
        high = value >> 32 if value.dtype.itemsize == 8 else jnp.zeros_like(value)
        return jnp.pad(_unsigned(name, jnp.stack([value, high])), (0, count - 2))
    _check_count(name, value.shape, count)
    return _unsigned(name, value)


def _unsigned(name: str, words: Any) -> Array:
    if not jnp.issubdtype(words.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {words.dtype}")
    return lax.convert_element_type(words, jnp.uint32)


def _check_count(name: str, shape: tuple[int, ...], count: int) -> None:
    if shape != (count,):
        raise ValueError(f"{name} must be one integer or {count} uint32 words, got shape {shape}")
