"""Checks on what users pass in, and the settings that offline work runs under."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxcube.core.arrays import as_array, is_traced
from jaxcube.core.dtypes import FLOATS, parse_dtype
from jaxcube.core.integers import integer
from jaxcube.devices import default_device


def on_host(tree: Any) -> Any:
    """The arrays in NumPy. It waits first: reading a result that has failed can hang for ever."""
    return jax.tree.map(np.asarray, jax.block_until_ready(tree))


def floats(name: str, value: Any) -> Any:
    """`value` as a float16, bfloat16 or float32 array. Float64 counts as float32."""
    value = as_array(name, value)
    return value if value.dtype in FLOATS else value.astype(float_dtype(value.dtype, name))


def float_dtype(dtype: Any, name: str = "dtype") -> np.dtype:
    dtype = dtype if isinstance(dtype, np.dtype) else parse_dtype(dtype, name)
    if dtype not in FLOATS and dtype != np.float64:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, got {dtype}")
    return dtype if dtype in FLOATS else np.dtype(np.float32)


def finite(name: str, value: Any) -> np.ndarray:
    """Finite floats on the host, where cutting and padding them compiles nothing."""
    if is_traced(value):
        raise TypeError(f"{name} is traced, but its values are needed: call this outside jit")
    values = on_host(floats(name, value))
    if not np.isfinite(values).all():
        index = [int(i) for i in np.argwhere(~np.isfinite(values))[0]]
        raise ValueError(
            f"{name} must be finite, with no NaN or infinity; got {values[*index]} at {index}"
        )
    return values


def tokens(name: str, value: Any, width: int | None = None) -> np.ndarray:
    """Finite activations `[..., width]` as a matrix."""
    x = finite(name, value)
    if x.ndim == 0 or x.shape[-1] == 0 or width not in (None, x.shape[-1]):
        raise ValueError(f"{name} must be [..., {width or 'in'}], got shape {x.shape}")
    return x.reshape(-1, x.shape[-1])


def weight(name: str, value: Any, width: int) -> np.ndarray:
    """A finite weight `[out, width]`."""
    w = finite(name, value)
    weight_shape(name, w.shape, width)
    return w


def weight_shape(name: str, shape: tuple[int, ...], width: int) -> None:
    if len(shape) != 2 or shape[1] != width or not shape[0]:
        advice = "; transpose a weight that is [in, out]" if shape[:-1] == (width,) else ""
        raise ValueError(
            f"{name} must be [out, {width}] to match the input, got shape {shape}{advice}"
        )


def ties(value: Any, width: int) -> np.ndarray:
    """For each channel, the number of the output that it comes from."""
    sources = on_host(as_array("ties", value))
    if sources.shape != (width,) or sources.dtype.kind not in "iu":
        raise ValueError(f"ties must be {width} integers, got {sources.dtype} {sources.shape}")
    for source in sources.min(), sources.max():
        integer("ties", source, 0)
    return sources.astype(np.int32)


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Full float32 for statistics and weights, which no chip's operator would accept."""
    with default_device("xla"), jax.default_matmul_precision("highest"):
        yield
