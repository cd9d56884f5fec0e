"""What counts as an array argument."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer


def is_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(is_traced, value))
    return isinstance(value, Tracer)


def as_array(name: str, value: Any) -> Any:
    """A JAX or NumPy array as it is, and a number or a list as an array."""
    if isinstance(value, np.ndarray):
        # A warm `jit` would misread the other byte order.
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    if isinstance(value, Array):
        return value
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array
