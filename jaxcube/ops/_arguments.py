"""Checks that several ops make of their arguments."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcube.core.arguments import either
from jaxcube.core.arrays import as_array, is_traced
from jaxcube.core.dtypes import FLOATS, parse_dtype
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


def as_clip_ratio(clip_ratio: Any) -> Any:
    """The ratio as float32, so that a new value never compiles anew."""
    if type(clip_ratio) in (float, int) and 1e-30 < clip_ratio <= 1:
        return resident(np.float32(clip_ratio))
    ratio = as_array("clip_ratio", clip_ratio)
    if ratio.dtype.kind in "bc":
        raise TypeError(f"clip_ratio must be a real number in (0, 1], got {ratio.dtype}")
    if is_traced(ratio):
        return ratio
    values = np.asarray(ratio, np.float32, order="C")  # a vast broadcast fails here, at once
    if not (values.min(initial=1) > 0 and values.max(initial=1) <= 1):
        wrong = values[~((values > 0) & (values <= 1))]
        raise ValueError(f"clip_ratio must be in (0, 1], got {wrong[0]!s}")
    return ratio if ratio.dtype == values.dtype else values


def without_gradient(name: str, twin: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(
            f"{name} cannot be differentiated, since codes carry no gradient: use "
            f"{twin}, or pass its arguments through jax.lax.stop_gradient"
        )

    guarded = jax.custom_jvp(run)
    guarded.defjvp(refuse)
    return guarded


def split_clip_ratio(ratio: Array, lead: tuple[int, ...]) -> tuple[Array | None, Array | None]:
    """One float32 ratio for each token, or else one for all of them. The other is None."""
    if ratio.shape not in (lead, (*lead, 1), (), (1,)):
        raise ValueError(
            f"clip_ratio must be one number or one per token, shape {lead}; got shape {ratio.shape}"
        )
    ratio = ratio.astype(jnp.float32)
    return (None, ratio.reshape(())) if ratio.size == 1 else (ratio.reshape(lead), None)


def float_result(out_dtype: DTypeLike) -> np.dtype:
    if (dtype := parse_dtype(out_dtype, "out_dtype")) not in FLOATS:
        raise TypeError(f"out_dtype must be {either(FLOATS)}, got {dtype}")
    return dtype
