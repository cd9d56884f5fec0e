"""The cube's product of int8 tokens and packed int4 weights, with one scale for the result."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arguments import flag
from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import INT8
from jaxcube.core.integers import ceil_div, integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.ops._arguments import (
    as_packed,
    as_real,
    column_factors,
    float_result,
    matrix_extents,
    with_dtype,
)
from jaxcube.ops._axes.mesh import gathered
from jaxcube.ops._axes.products import over_products, stacked


def w4a8_matmul(
    a: ArrayLike,
    packed_b: ArrayLike,
    scale: ArrayLike,
    *,
    n: int | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike = jnp.float16,
    device: Device | str | None = None,
) -> Array:
    """`(a @ b) * scale` for int8 `a` and packed int4 `b`, summed exactly in int32.

    K must be below 2**21, since a longer sum could pass int32.

    Args:
        a: int8 `[..., M, K]`.
        packed_b: `[K, ceil(N/2)]` bytes, or words; each stored row is padded on its own.
        scale: one float32 number, or one per column.
        n: needed where N is odd and `packed_b` is not transposed, or is flat, as read from a file.
        transpose_a: `a` is stored as `[..., K, M]`.
        transpose_b: `packed_b` is `[N, ceil(K/2)]`.
        out_dtype: float16, bfloat16 or float32.
        device: a device or its name.
    """
    arrays = as_array("a", a), as_packed("packed_b", packed_b), as_real("scale", scale)
    options = (
        flag("transpose_a", transpose_a),
        flag("transpose_b", transpose_b),
        float_result(out_dtype),
        resolve(device),
    )
    return _w4a8_matmul(*arrays, None if n is None else integer("n", n, 0), *options)


@entry_point(static=range(3, 8))
def _w4a8_matmul(
    a: Array,
    b: Array,
    scale: Array,
    n: int | None,
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: np.dtype,
    device: Device,
) -> Array:
    m, k = matrix_extents("a", with_dtype("a", a, (INT8,)), transpose_a)
    per_word = 2 * b.dtype.itemsize
    if n is None:
        if b.ndim != 2:
            raise ValueError(f"packed_b must be a matrix, or flat with n given; got {b.shape}")
        n = len(b) if transpose_b else b.shape[1] * per_word
    rows, length = (n, k) if transpose_b else (k, n)
    expected = (rows, ceil_div(length, per_word))
    if b.shape not in (expected, (math.prod(expected),)):
        raise ValueError(
            f"packed_b must have shape {expected} to hold K = {k} by N = {n} in {b.dtype}"
            f"{', transposed' * transpose_b}; got shape {b.shape}"
        )
    b = gathered(b, -1) if b.ndim == 1 or length % per_word else b
    b = packing.to_bytes(b.reshape(expected))[:, : ceil_div(length, 2)]
    call = Matmul(m, n, k, INT8, out_dtype, transpose_a, transpose_b, packed_b=True)
    columns = Columns(scale=column_factors("scale", scale, n))
    return over_products(stacked, device, a, b, columns, call)
