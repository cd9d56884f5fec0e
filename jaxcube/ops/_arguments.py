"""Checks that several ops make of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.arrays import as_array

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))
PACKED = tuple(map(np.dtype, (jnp.uint8, jnp.int8, jnp.int32, jnp.uint32)))


def resident(scalar: np.ndarray | np.generic) -> Any:
    """`scalar` on a device, for a cache to keep: sending it anew is a fifth of a small call."""
    with jax.ensure_compile_time_eval():
        array = jax.device_put(scalar)
    return scalar if array.committed else array  # a mesh that is set now may not be later


def with_dtype(name: str, array: Array, accepted: tuple[np.dtype, ...]) -> Array:
    """`array`, if its dtype is accepted. Float64 counts as float32, as it does with x64 off."""
    if array.dtype == jnp.float64:
        array = array.astype(jnp.float32)
    if array.dtype not in accepted:
        raise TypeError(f"{name} must be {one_of(accepted)}, got {array.dtype}")
    return array


def as_packed(name: str, value: Any) -> Any:
    """Checked ahead of `jit`, which would pass int64 off as int32 words."""
    array = as_array(name, value)
    if array.dtype not in PACKED:
        raise TypeError(f"{name} must be packed int4 in {one_of(PACKED)}, got {array.dtype}")
    return array


def one_of(choices: Any) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
