"""Checks that several ops make of their arguments."""

import math
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.arguments import either
from jaxcube.core.arrays import as_array, is_traced
from jaxcube.core.integers import integer

PACKED = tuple(map(np.dtype, (jnp.uint8, jnp.int8, jnp.int32, jnp.uint32)))
_USES_TO_KEEP = 10
_MAX_AXES = 64  # as in NumPy


def resident(number: np.ndarray | np.generic) -> Any:
    """`number`, or a copy on the device once the same value keeps coming.

    Sending a number along doubles the cost of a small call, and making a copy costs ten such calls.
    """
    kept = _kept(number.tobytes(), number.dtype)
    kept.uses += 1
    if kept.uses == _USES_TO_KEEP:
        with jax.ensure_compile_time_eval():
            copy = jax.device_put(number)
        # A mesh or a `shard_map` that holds now may not hold later.
        kept.copy = None if is_traced(copy) or copy.committed else copy
    return number if kept.copy is None or kept.copy.is_deleted() else kept.copy


@lru_cache(maxsize=256)
def _kept(bits: bytes, dtype: np.dtype) -> SimpleNamespace:
    return SimpleNamespace(uses=0, copy=None)


def with_dtype(name: str, array: Array, accepted: tuple[np.dtype, ...]) -> Array:
    """`array`, if its dtype is accepted. Float64 counts as float32, as it does with x64 off."""
    if array.dtype == jnp.float64:
        array = array.astype(jnp.float32)
    if array.dtype not in accepted:
        raise TypeError(f"{name} must be {either(accepted)}, got {array.dtype}")
    return array


def as_packed(name: str, value: Any) -> Any:
    """Checked ahead of `jit`, which would pass int64 off as int32 words."""
    array = as_array(name, value)
    if array.dtype not in PACKED:
        raise TypeError(f"{name} must be packed int4 in {either(PACKED)}, got {array.dtype}")
    return array


def as_shape(shape: Any) -> tuple[int, ...]:
    extents = [shape] if type(shape) is int or not np.iterable(shape) else shape
    if len(extents := list(islice(extents, _MAX_AXES + 1))) > _MAX_AXES:
        raise ValueError(f"shape must have at most {_MAX_AXES} axes, got more")
    return tuple([integer("shape", extent, 0) for extent in extents])


def check_result(shape: tuple[Any, ...]) -> None:
    """Refuse a shape that no machine could hold. XLA multiplies the extents of empty arrays too."""
    if math.prod(max(extent, 1) for extent in shape if isinstance(extent, int)) >= 2**40:
        raise ValueError(f"a result must have fewer than 2**40 elements, got shape {shape}")


def matrix_extents(name: str, a: Array, transposed: bool) -> tuple[int, int]:
    if a.ndim < 2:
        raise ValueError(f"{name} must be a matrix or a batch of them, got shape {a.shape}")
    return (a.shape[-1], a.shape[-2]) if transposed else (a.shape[-2], a.shape[-1])


def as_bias(value: Any, whole: bool) -> Any:
    """A bias as an array. Python numbers become integers if it has to be `whole`, or else floats.

    So 1 and 1.0 mean the same, while an array keeps the meaning of its dtype.
    """
    if is_traced(value):
        bias = as_real("bias", value)
        plain = all(jax.typeof(number).weak_type for number in jax.tree.leaves(value))
        return bias.astype(jnp.float32) if plain and not whole else bias
    if value is None or hasattr(value, "dtype"):
        return as_real("bias", value)
    numbers = as_array("bias", value)
    if not whole and numbers.dtype.kind in "iu":
        value = numbers.astype(np.float32)
    elif whole and numbers.dtype.kind == "f" and (abs(numbers) <= 2**31).all():
        value = numbers if (numbers % 1).any() else numbers.astype(np.int64)
    return as_real("bias", value)


def as_real(name: str, value: Any) -> Any:
    """A bias, a scale or an offset as an array, with no integer that `jit` would wrap."""
    if value is None:
        return None
    if type(value) in (float, int) and abs(value) < 2**31:
        return resident(np.float32(value) if type(value) is float else np.int32(value))
    array = as_array(name, value)
    kind = array.dtype.kind
    if kind in "cb":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if not isinstance(array, np.ndarray):
        return array
    whole = kind in "iu"
    if name == "scale" and whole and (array.dtype == np.uint64 or (array >= 2**31).any()):
        raise TypeError("scale must hold numbers; read 64-bit words with unpack_scale")
    if name == "offset" and np.isnan(array).any():
        raise ValueError("offset must hold numbers, got nan")
    if whole and (wrapped := array[array != array.astype(np.int32)]).size:
        raise ValueError(f"{name} must fit int32, got {wrapped[0]}")
    return array


def per_column(name: str, values: Array, n: int) -> Array:
    if values.shape not in ((), (1,), (1, 1), (n,), (1, n)):
        raise ValueError(f"{name} must be one number or one per column, [{n}]; got {values.shape}")
    return values.reshape(1, values.size)


def column_factors(name: str, values: Array | None, n: int) -> Array | None:
    return None if values is None else per_column(name, values.astype(jnp.float32), n)
