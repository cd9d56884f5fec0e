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
