"""The cube's products: plain, W4A8 and W4A4."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arrays import as_array
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import ceil_div, integer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.ops._arguments import FLOATS, as_packed, one_of, resident, with_dtype
from jaxcube.ops._quantized import Quantized, as_quantized, token_scales
from jaxcube.ops._sharding import gathered, merged, over_products
from jaxcube.tiling import CubeTiling, check

_INT4, _INT8, _UINT8, _INT32 = map(np.dtype, (jnp.int4, jnp.int8, jnp.uint8, jnp.int32))
_HF32_BITS = 11  # as on the 910B; the model of another chip puts in its own
_Product = Callable[..., Array]  # Device.matmul, or its like


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    hf32: bool = False,
    tiling: CubeTiling | None = None,
    device: Device | str | None = None,
) -> Array:
    """`(a @ b + bias) * scale`, summed in float32 or int32. Float products are differentiable.

    Integer sums are exact while they fit int32, which int8 data always does up to K = 131071.

    Args:
        a: `[..., M, K]` in float32, float16, bfloat16, int8 or `jnp.int4`. Batch axes broadcast.
        b: `[..., K, N]`, in the dtype of `a`.
        bias: `[N]`; integers for an integer product, floats for a float one.
        scale: one float32 number, or one per column.
        offset: likewise, for 8-bit results, which are
            `clip(rint(clip(sum * scale, -256, 255)) + offset)`.
        transpose_a: `a` is stored as `[..., K, M]`.
        transpose_b: `b` is stored as `[..., N, K]`.
        out_dtype: by default that of float inputs; for integers int32, or float16 with a scale;
            and int8 with an offset.
        hf32: round float32 inputs to HF32 first: 11 mantissa bits, or 10 on the 950.
        tiling: the schedule for `Ascend` to run, in place of the planner's. Other devices only
            check that it covers the result.
        device: a device or its name.
    """
    if not isinstance(tiling, CubeTiling | None):
        raise TypeError(f"tiling must be a CubeTiling, got {type(tiling).__name__}")
    bias, scale, offset = _real("bias", bias), _real("scale", scale), _real("offset", offset)
    out = None if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    options = (bool(transpose_a), bool(transpose_b), out, bool(hf32), tiling, resolve(device))
    return _matmul(as_array("a", a), as_array("b", b), bias, scale, offset, *options)


@partial(jax.jit, static_argnums=range(5, 11))
def _matmul(
    a: Array,
    b: Array,
    bias: Array | None,
    scale: Array | None,
    offset: Array | None,
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: np.dtype | None,
    hf32: bool,
    tiling: CubeTiling | None,
    device: Device,
) -> Array:
    a, b = (with_dtype(k, v, (*FLOATS, _INT8, _INT4)) for k, v in {"a": a, "b": b}.items())
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")
    if hf32 and a.dtype != jnp.float32:
        raise TypeError(f"hf32 rounds float32 inputs, but a and b are {a.dtype}")
    (m, k), (b_k, n) = _extents("a", a, transpose_a), _extents("b", b, transpose_b)
    if k != b_k:
        raise ValueError(f"the inner sizes differ: a {a.shape} has {k} and b {b.shape} has {b_k}")
    whole = a.dtype not in FLOATS
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.integer) != whole:
        kind = "integers" if whole else "floats"
        raise TypeError(f"bias must hold {kind} for {a.dtype} inputs, got {bias.dtype}")
    if bias is not None:
        bias = bias.astype(jnp.int32) if whole else with_dtype("bias", bias, FLOATS)
        bias = jnp.broadcast_to(_per_column("bias", bias, n), (1, n))
    columns = Columns(bias, _factors("scale", scale, n), offset=_factors("offset", offset, n))
    out_dtype = _result_dtype(a.dtype, out_dtype, scale is not None, offset is not None)
    call = Matmul(m, n, k, a.dtype, out_dtype, transpose_a, transpose_b)
    call = dataclasses.replace(call, hf32_bits=_HF32_BITS if hf32 else None, tiling=tiling)
    if tiling is not None:
        _check_coverage(tiling, call)
    if a.dtype == _INT4:
        a, b = a.astype(jnp.int8), b.astype(jnp.int8)
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a.shape} and b {b.shape} must broadcast") from None
    open_rows = jax.export.is_symbolic_dim(m) and b.ndim == 2
    return over_products(_stacked if open_rows else _batched, device, a, b, columns, call)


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
    arrays = as_array("a", a), as_packed("packed_b", packed_b), _real("scale", scale)
    options = (bool(transpose_a), bool(transpose_b), _float_dtype(out_dtype), resolve(device))
    return _w4a8_matmul(*arrays, None if n is None else integer("n", n, 0, 2**31 - 1), *options)


@partial(jax.jit, static_argnums=range(3, 8))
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
    m, k = _extents("a", with_dtype("a", a, (_INT8,)), transpose_a)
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
    call = Matmul(m, n, k, _INT8, out_dtype, transpose_a, transpose_b, packed_b=True)
    return over_products(_stacked, device, a, b, Columns(scale=_factors("scale", scale, n)), call)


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
        bias: `[out]`. Floats are added last; integers are added to the sum, ahead of the scales.
        out_dtype: float32, float16 or bfloat16.
        device: a device or its name.

    Returns:
        `[..., out]`. An M of 1 stays as an axis, since it reads as a batch of flat tokens too.
    """
    operands = as_quantized("x", x), as_quantized("w", w), _real("bias", bias)
    return _quant_matmul(*operands, _float_dtype(out_dtype), resolve(device))


@partial(jax.jit, static_argnums=(3, 4))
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
        early = _per_column("bias", bias.astype(jnp.int32), n)
        columns = columns._replace(bias=jnp.broadcast_to(early, (1, n)))
    else:
        columns = columns._replace(scaled_bias=_factors("bias", bias, n))
    a, row_scale = jnp.atleast_2d(packing.unpack(x_bytes), x_scale[..., None])
    call = Matmul(a.shape[-2], n, k, _INT4, out_dtype, transpose_b=True, packed_b=True)
    y = over_products(_stacked, device, a, w_bytes, columns._replace(row_scale=row_scale), call)
    return y if x_scale.ndim else y[0]


def _int4_rows(name: str, quantized: Quantized) -> tuple[Array, Array]:
    """Bytes with one axis beyond those of the scales, and the scales."""
    values, scale = quantized
    if scale.dtype == jnp.float8_e8m0fnu:
        raise TypeError(f"{name} must be int4, from flat_quant; got FP4, from flat_quant_mx")
    scale = token_scales(f"{name}.scale", scale, values)
    values = packing.to_bytes(gathered(values, scale.ndim + 1))
    return values.reshape(*scale.shape, math.prod(values.shape[scale.ndim :])), scale


def _stacked(product: _Product, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
    """One product, for the rows of all the matrices in `a`."""

    def run(rows: tuple[Array, Array | None]) -> Array:
        a, row_scale = rows
        stack = dataclasses.replace(call, m=len(a))
        return product(
            a.T if call.transpose_a else a, b, columns._replace(row_scale=row_scale), stack
        )

    return merged(run, a.ndim - 1, (a.mT if call.transpose_a else a, columns.row_scale))


def _batched(product: _Product, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
    one = partial(product, columns=columns, call=call)
    return jnp.vectorize(one, signature="(a,b),(c,d)->(m,n)")(*_same_rank(a, b))


def _same_rank(a: Array, b: Array) -> tuple[Array, ...]:
    return tuple(x.reshape((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape) for x in (a, b))


def _real(name: str, value: Any) -> Any:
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


def _extents(name: str, a: Array, transposed: bool) -> tuple[int, int]:
    if a.ndim < 2:
        raise ValueError(f"{name} must be a matrix or a batch of them, got shape {a.shape}")
    return (a.shape[-1], a.shape[-2]) if transposed else (a.shape[-2], a.shape[-1])


def _per_column(name: str, values: Array, n: int) -> Array:
    if values.shape not in ((), (1,), (1, 1), (n,), (1, n)):
        raise ValueError(f"{name} must be one number or one per column, [{n}]; got {values.shape}")
    return values.reshape(1, values.size)


def _factors(name: str, values: Array | None, n: int) -> Array | None:
    return None if values is None else _per_column(name, values.astype(jnp.float32), n)


def _float_dtype(out_dtype: DTypeLike) -> np.dtype:
    if (dtype := parse_dtype(out_dtype, "out_dtype")) not in FLOATS:
        raise TypeError(f"out_dtype must be {one_of(FLOATS)}, got {dtype}")
    return dtype


def _result_dtype(inputs: np.dtype, asked: np.dtype | None, scaled: bool, offset: bool) -> np.dtype:
    """The first of the accepted types is the default."""
    accepted: tuple[np.dtype, ...]
    if offset:
        accepted, case = (_INT8, _UINT8), "an offset"
    elif inputs in FLOATS:
        accepted, case = tuple(dict.fromkeys((inputs, *FLOATS, _INT8, _UINT8))), f"{inputs} inputs"
    else:
        accepted = (_INT32,) * (not scaled) + (*FLOATS, _INT8, _UINT8)
        case = "a scale" if scaled else f"{inputs} inputs"
    if asked is not None and asked not in accepted:
        raise TypeError(f"out_dtype must be {one_of(accepted)} with {case}, got {asked}")
    return accepted[0] if asked is None else asked


def _check_coverage(t: CubeTiling, call: Matmul) -> None:
    """The rules that hold on any device: the record describes these matrices, and all of them."""
    m, n, k = call.shape
    strides_agree = t.n == n and (t.m == m if call.transpose_a else t.ka == k)
    if not strides_agree or (call.transpose_b and t.kb != k) or t.m < m or min(t.ka, t.kb) < k:
        raise ValueError(
            f"tiling does not cover the result: it is for A[{t.m}, {t.ka}] and B[{t.kb}, {t.n}], "
            f"but the operands are [{m}, {k}] and [{k}, {n}]"
        )
    broken = check(t, shape=(m, n, k), caller_loops=False)
    if uncovered := [str(violation) for violation in broken if violation.rule in ("P", "C2")]:
        raise ValueError(
            f"tiling does not cover the result, one share a core: {'; '.join(uncovered)}"
        )
