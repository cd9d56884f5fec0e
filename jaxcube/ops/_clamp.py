"""Clamp, with the chip's treatment of NaN, signed zeros and subnormals."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.arguments import either
from jaxcube.core.arrays import as_array, entry_point, is_traced
from jaxcube.core.dtypes import FLOATS
from jaxcube.core.integers import integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.clamp import before
from jaxcube.ops._arguments import resident
from jaxcube.ops._axes.mesh import explicit_mesh, over_leading

_INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
_RANGES = {dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in _INTEGERS}
_DTYPES = dict.fromkeys([*_INTEGERS, *FLOATS, np.dtype("f8")])


def clamp(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    count: ArrayLike | None = None,
    device: Device | str | None = None,
) -> Array:
    """`minimum(maximum(x, min), max)`, so `max` wins where the bounds cross.

    The result has the bits of `x` or of a bound: NaN in either passes through, -0 is below +0, and
    subnormals are kept. The gradient is that of `jnp.clip`.

    Args:
        x: integers of 8 to 64 bits, or floats. 64-bit types need JAX's x64 mode.
        min: a number, or an array in the dtype of `x` that broadcasts to it; None for no bound. A
            traced integer outside the range of that dtype is cut to it.
        max: likewise.
        count: elements from this one on, in row-major order, are zero. A traced count is cut to
            the size of `x`.
        device: a device or its name.

    >>> clamp(np.float32([-0.0, np.nan, 7]), 0, 1).tolist()
    [0.0, nan, 1.0]
    """
    array = as_array("x", x) if hasattr(x, "dtype") else jnp.asarray(x)
    if (dtype := array.dtype) not in _DTYPES:
        raise TypeError(f"x must be {either(_DTYPES)}, got {dtype}")
    if dtype.itemsize == 8 and not jax.enable_x64.value:
        raise TypeError(
            f"x is {dtype}, which JAX would cut to 32 bits: cast it, or use jax.enable_x64()"
        )
    if count is not None:
        count = _checked_count(count, array.size)
    low, high = _bound("min", min, dtype), _bound("max", max, dtype)
    return _clamp(array, low, high, count, resolve(device))


def _checked_count(count: Any, size: int) -> Any:
    if size >= 2**32:
        raise ValueError(f"count needs an x of fewer than 2**32 elements, got {size}")
    if not is_traced(count):
        return resident(np.uint32(integer("count", count, 0, size)))
    if count.shape or not jnp.issubdtype(count.dtype, jnp.integer):
        raise TypeError(f"count must be one integer, got {count.dtype} of shape {count.shape}")
    return jnp.clip(count, 0, min(size, jnp.iinfo(count.dtype).max)).astype(jnp.uint32)


def _bound(name: str, bound: Any, dtype: np.dtype) -> Any:
    if isinstance(bound, (int, float, np.number)):
        return resident(_cast_number(name, bound, dtype))
    if bound is None:
        return None
    if typed := hasattr(bound, "dtype"):
        bound = as_array(name, bound)
        if bound.dtype == dtype:
            return bound
    if is_traced(bound) and getattr(bound, "shape", None) == ():
        if dtype.kind not in "iu":
            return bound.astype(dtype)
        if jnp.issubdtype(bound.dtype, jnp.integer):
            own, wanted = jnp.iinfo(bound.dtype), jnp.iinfo(dtype)
            return jnp.clip(bound, max(own.min, wanted.min), min(own.max, wanted.max)).astype(dtype)
    array = as_array(name, bound)
    if is_traced(array) or (array.ndim and typed):
        raise TypeError(f"{name} must be a number or have x's dtype, {dtype}; got {array.dtype}")
    return _cast(name, np.asarray(array), dtype)


def _cast_number(name: str, number: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        fits = -60000 < float(number) < 60000
    else:
        fits = type(number) is int and _RANGES[dtype][0] <= number <= _RANGES[dtype][1]
    if fits:  # the checks of `_cast` would be a third of a small call
        return np.array(number, dtype)
    vast = type(number) is int and abs(number) >= 2**64
    return _cast(name, np.asarray(number, float if vast else None), dtype)


def _cast(name: str, bound: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        cast = bound.astype(dtype)
    if dtype.kind in "iu" and cast.tolist() != bound.tolist():
        limits = np.iinfo(dtype)
        raise ValueError(
            f"{name} must be a whole number from {limits.min} to {limits.max} for x of {dtype}, "
            f"got {bound}"
        )
    return cast


@entry_point(static=4)
def _clamp(
    x: Array, low: Array | None, high: Array | None, count: Array | None, device: Device
) -> Array:
    arrays = x, _fitted("min", low, x), _fitted("max", high, x)
    if explicit_mesh(arrays) is None:
        return _run(device, *arrays, count)
    y = over_leading(lambda arrays: _run(device, *arrays, None), x.ndim, arrays)
    # `count` runs through the whole array, which no shard sees.
    return y if count is None else _run(Device(), y, None, None, count)


def _fitted(name: str, bound: Array | None, x: Array) -> Array | None:
    if bound is None or math.prod(bound.shape) == 1:
        return None if bound is None else bound.reshape(())
    shape = (1,) * (x.ndim - bound.ndim) + bound.shape
    if len(shape) > x.ndim or any(b not in (1, a) for a, b in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to x's shape {x.shape}, got shape {bound.shape}")
    return bound.reshape(shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(
    device: Device, x: Array, low: Array | None, high: Array | None, count: Array | None
) -> Array:
    device.accept_clamp(x, low, high)
    return device.clamp(x, low, high, count)


@_run.defjvp
def _run_jvp(device: Device, primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, tangent = jax.jvp(jnp.clip, primals[:3], tangents[:3])
    if (count := primals[3]) is not None:
        tangent = jnp.where(before(count, tangent.shape), tangent, 0)
    return _run(device, *primals), tangent
