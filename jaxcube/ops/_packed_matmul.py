"""The cube's products with packed int4 weights: W4A8 and W4A4."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arguments import either, flag
from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import FLOATS, INT4, INT8, parse_dtype
from jaxcube.core.integers import ceil_div, integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.ops._arguments import (
    as_bias,
    as_packed,
    as_real,
    column_factors,
    matrix_extents,
    per_column,
    with_dtype,
)
from jaxcube.ops._axes.mesh import gathered
from jaxcube.ops._axes.products import over_products, stacked
from jaxcube.ops._quantized import Quantized, as_quantized, token_scales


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
        _float_dtype(out_dtype),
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


def quant_matmul(
    x: Quantized,
    w: Quantized,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike = jnp.float32,
    device: Device | str | None = None,
) -> Array:
    """`dequantize(x) @ dequantize(w).T + bias`, through an exact int4 product.

    The result is `(f32(sum) * w.scale) * x.scale + bias`, each step rounded to float32.

    Args:
        x: tokens as `flat_quant` returns them: values `[..., in/2]` or `[..., M, N/2]`.
        w: likewise, with one scale for each of its `out` rows.
        bias: `[out]`. Floats and Python numbers are added last. An array of integers is added to
            the sum, ahead of the scales.
        out_dtype: float32, float16 or bfloat16.
        device: a device or its name.

    Returns:
        `[..., out]`. An M of 1 stays as an axis, since it reads as a batch of flat tokens too.
    """
    operands = as_quantized("x", x), as_quantized("w", w), as_bias(bias, whole=False)
    return _quant_matmul(*operands, _float_dtype(out_dtype), resolve(device))


@entry_point(static=(3, 4))
def _quant_matmul(
    x: Quantized, w: Quantized, bias: Array | None, out_dtype: np.dtype, device: Device
) -> Array:
    (x_bytes, x_scale), (w_bytes, w_scale) = _int4_rows("x", x), _int4_rows("w", w)
    if w_scale.ndim == 0 and w.values.shape[:-1] == (1,):
        w_bytes, w_scale = w_bytes[None], w_scale[None]
    if w_scale.ndim != 1:
        raise ValueError(f"w must have one scale for each row, [out]; got shape {w_scale.shape}")
    if x.values.shape[x_scale.ndim : -1] == (1,):  # M = 1, which may be the caller's own axis
        x_bytes, x_scale = x_bytes[..., None, :], x_scale[..., None]
    n, k, x_k = len(w_bytes), 2 * w_bytes.shape[-1], 2 * x_bytes.shape[-1]
    if x_k != k:
        raise ValueError(f"the inner sizes differ: x has {x_k} values a token, and w has {k} a row")
    columns = Columns(scale=w_scale[None])
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.integer):
        early = per_column("bias", bias.astype(jnp.int32), n)
        columns = columns._replace(bias=jnp.broadcast_to(early, (1, n)))
    else:
        columns = columns._replace(scaled_bias=column_factors("bias", bias, n))
    a, row_scale = jnp.atleast_2d(packing.unpack(x_bytes), x_scale[..., None])
    call = Matmul(a.shape[-2], n, k, INT4, out_dtype, transpose_b=True, packed_b=True)
    y = over_products(stacked, device, a, w_bytes, columns._replace(row_scale=row_scale), call)
    return y if x_scale.ndim else y[0]


def _int4_rows(name: str, quantized: Quantized) -> tuple[Array, Array]:
    """Bytes with one axis beyond those of the scales, and the scales."""
    values, scale = quantized
    if scale.dtype == jnp.float8_e8m0fnu:
        raise TypeError(f"{name} must be int4, from flat_quant; got FP4, from flat_quant_mx")
    scale = token_scales(f"{name}.scale", scale, values)
    values = packing.to_bytes(gathered(values, scale.ndim + 1))
    return values.reshape(*scale.shape, math.prod(values.shape[scale.ndim :])), scale


def _float_dtype(out_dtype: DTypeLike) -> np.dtype:
    if (dtype := parse_dtype(out_dtype, "out_dtype")) not in FLOATS:
        raise TypeError(f"out_dtype must be {either(FLOATS)}, got {dtype}")
    return dtype
