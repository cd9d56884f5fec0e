"""What counts as an array argument."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ARRAYS = (np.ndarray, Array)


def is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, jax.core.Tracer)


def as_array(name: str, value: Any) -> Any:
    """A JAX or NumPy array as it is, and a number or a list as an array."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))  # a warm `jit` would misread it
    if isinstance(value, _ARRAYS):
        return value
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array
