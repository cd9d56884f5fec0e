"""The cube's product of two plain matrices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core.arguments import either, flag
from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import FLOATS, INT4, INT8, INT32, UINT8, parse_dtype
from jaxcube.devices import Device, resolve
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.ops._arguments import (
    as_bias,
    as_real,
    column_factors,
    matrix_extents,
    per_column,
    with_dtype,
)
from jaxcube.ops._axes.products import batched, over_products, stacked
from jaxcube.tiling import CubeTiling, check

_HF32_BITS = 11  # as on the 910B; the model of another chip puts in its own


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

    Integer sums are exact. A K at which they could pass int32 is refused: 131072 or more for int8.

    Args:
        a: `[..., M, K]` in float32, float16, bfloat16, int8 or `jnp.int4`. Batch axes broadcast.
        b: `[..., K, N]`, in the dtype of `a`.
        bias: `[N]`; integers for an integer product, floats for a float one. Python numbers
            suit both. An integer bias starts the int32 sum, so it has to leave room for that sum.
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
    a, b = as_array("a", a), as_array("b", b)
    bias = as_bias(bias, whole=a.dtype in (INT8, INT4))
    scale, offset = as_real("scale", scale), as_real("offset", offset)
    out = None if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    options = (
        flag("transpose_a", transpose_a),
        flag("transpose_b", transpose_b),
        out,
        flag("hf32", hf32),
        tiling,
        resolve(device),
    )
    return _matmul(a, b, bias, scale, offset, *options)


@entry_point(static=range(5, 11))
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
    a, b = (with_dtype(k, v, (*FLOATS, INT8, INT4)) for k, v in {"a": a, "b": b}.items())
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")
    if hf32 and a.dtype != jnp.float32:
        raise TypeError(f"hf32 rounds float32 inputs, but a and b are {a.dtype}")
    (m, k), (b_k, n) = matrix_extents("a", a, transpose_a), matrix_extents("b", b, transpose_b)
    if k != b_k:
        raise ValueError(f"the inner sizes differ: a {a.shape} has {k} and b {b.shape} has {b_k}")
    whole = a.dtype not in FLOATS
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.integer) != whole:
        kind = "integers" if whole else "floats"
        raise TypeError(f"bias must hold {kind} for {a.dtype} inputs, got {bias.dtype}")
    if bias is not None:
        bias = bias.astype(jnp.int32) if whole else with_dtype("bias", bias, FLOATS)
        bias = jnp.broadcast_to(per_column("bias", bias, n), (1, n))
    scale, offset = column_factors("scale", scale, n), column_factors("offset", offset, n)
    columns = Columns(bias, scale, offset=offset)
    out_dtype = _result_dtype(a.dtype, out_dtype, scale is not None, offset is not None)
    call = Matmul(m, n, k, a.dtype, out_dtype, transpose_a, transpose_b)
    call = dataclasses.replace(call, hf32_bits=_HF32_BITS if hf32 else None, tiling=tiling)
    if tiling is not None:
        _check_coverage(tiling, call)
    if a.dtype == INT4:
        a, b = a.astype(jnp.int8), b.astype(jnp.int8)
    open_rows = jax.export.is_symbolic_dim(m) and b.ndim == 2
    return over_products(stacked if open_rows else batched, device, a, b, columns, call)


def _result_dtype(inputs: np.dtype, asked: np.dtype | None, scaled: bool, offset: bool) -> np.dtype:
    """The first of the accepted types is the default."""
    accepted: tuple[np.dtype, ...]
    if offset:
        accepted, case = (INT8, UINT8), "an offset"
    elif inputs in FLOATS:
        accepted, case = tuple(dict.fromkeys((inputs, *FLOATS, INT8, UINT8))), f"{inputs} inputs"
    else:
        accepted = (INT32,) * (not scaled) + (*FLOATS, INT8, UINT8)
        case = "a scale" if scaled else f"{inputs} inputs"
    if asked is not None and asked not in accepted:
        raise TypeError(f"out_dtype must be {either(accepted)} with {case}, got {asked}")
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
