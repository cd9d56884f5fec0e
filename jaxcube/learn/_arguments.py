"""Checks on what users pass in, and the settings that offline work runs under."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.devices import default_device


def floats(name: str, value: Any) -> Array:
    """`value` as a float16, bfloat16 or float32 array. Float64 counts as float32."""
    array = value if isinstance(value, Array) else np.asarray(value)
    if array.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        raise TypeError(f"{name} must be float16, bfloat16 or float32, got {array.dtype}")
    return jnp.asarray(array, jnp.float32 if array.dtype == jnp.float64 else array.dtype)


def finite(name: str, value: Any) -> Array:
    array = floats(name, value)
    if not np.isfinite(values := np.asarray(array)).all():
        index = [int(i) for i in np.argwhere(~np.isfinite(values))[0]]
        raise ValueError(
            f"{name} must be finite, with no NaN or infinity; got {values[*index]} at {index}"
        )
    return array


def tokens(name: str, value: Any, width: int | None = None) -> Array:
    """Finite activations `[..., width]` as a matrix."""
    x = finite(name, value)
    if x.ndim == 0 or x.shape[-1] == 0 or width not in (None, x.shape[-1]):
        raise ValueError(f"{name} must be [tokens, {width or 'in'}], got shape {x.shape}")
    return x.reshape(-1, x.shape[-1])


def weight(name: str, value: Any, width: int) -> Array:
    """A finite weight `[out, width]` in float32."""
    w = finite(name, value)
    if w.ndim != 2 or w.shape[1] != width or not len(w):
        raise ValueError(f"{name} must be [out, {width}] to match the input, got shape {w.shape}")
    return w.astype(jnp.float32)


def ties(value: Any, width: int) -> np.ndarray:
    """For each channel, the number of the output that it comes from."""
    sources = np.asarray(value)
    if sources.shape != (width,) or sources.dtype.kind not in "iu":
        raise ValueError(f"ties must be {width} integers, got {sources.dtype} {sources.shape}")
    if sources.min() < 0 or sources.max() >= width:
        raise ValueError(
            f"ties must be from 0 to {width - 1}, got {sources.min()} to {sources.max()}"
        )
    return sources.astype(np.int32)


def count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Full float32 for statistics and weights, which no chip's operator would accept."""
    with default_device("xla"), jax.default_matmul_precision("highest"):
        yield
