"""The product of tokens and quantized weights, for every pair of kinds that fit."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core import packing
from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import FLOATS
from jaxcube.core.quantizer import Quantizer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.quantizers.products import QuantMatmul
from jaxcube.kernels.quantizers.rows import Rows
from jaxcube.ops._arguments import as_bias, float_result, per_column, with_dtype
from jaxcube.ops._axes.mesh import by_shards, choose_splits, explicit_mesh, gathered
from jaxcube.ops._axes.products import check_sizes, over_products, stacked
from jaxcube.ops._axes.tokens import merged
from jaxcube.ops._quantized import Quantized, as_quantized, checked


def quant_matmul(
    x: Quantized | ArrayLike,
    w: Quantized,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike = jnp.float32,
    device: Device | str | None = None,
) -> Array:
    """`dequantize(x) @ dequantize(w).T + bias`, without ever widening all of the weights.

    Integers go with integers, FP8 with FP8 and MX with MX, and float tokens with any weights. Each
    step is rounded to float32, and NaN and infinity spread as in IEEE arithmetic.

        one scale a row    (sum * w.scale) * x.scale + bias, where integer sums are exact
        integer groups     each group's exact sum is scaled, and those are added up in order
        MX                 the dequantized values are multiplied, and summed in float32
        float tokens       integer weights become T(T(code - T(offset)) * T(scale)), in their type T

    Args:
        x: tokens from `quantize`, `flat_quant` or `flat_quant_mx`, or floats `[..., in]`.
        w: `out` rows of as many values. If both operands have groups, they are of one size.
        bias: `[out]`. Floats and Python numbers are added last. An array of integers is added to
            the sum, ahead of the scales, so it needs symmetric integers with one scale a row.
        out_dtype: float32, float16 or bfloat16.
        device: a device or its name.

    Returns:
        `[..., out]`. An M of 1 from `flat_quant` stays as an axis, since it reads as a batch too.
    """
    tokens = as_quantized("x", x) if isinstance(x, tuple) or _is_pair(x) else as_array("x", x)
    operands = tokens, as_quantized("w", w), as_bias(bias, whole=False)
    return _quant_matmul(*operands, float_result(out_dtype), resolve(device))


def _is_pair(x: Any) -> bool:
    """Whether a list is `[values, scale]`, and not rows of floats."""
    return isinstance(x, list) and len(x) == 2 and np.shape(x[0]) != np.shape(x[1])


@entry_point(static=(3, 4))
def _quant_matmul(
    x: Quantized | Array, w: Quantized, bias: Array | None, out_dtype: np.dtype, device: Device
) -> Array:
    weights, k = _flat_rows("w.", w)
    if weights.values.ndim == 1 and w.values.shape[:-1] == (1,):
        weights = jax.tree.map(lambda a: a[None], weights)
    if weights.values.ndim != 2:
        raise ValueError(f"w must have one scale for each row, [out]; got shape {w.scale.shape}")
    tokens, kind = _tokens(x, k)
    _check_pair(kind, w.quantizer)
    n, lead = len(weights.values), jax.tree.leaves(tokens)[0].shape[:-1]
    bias = None if bias is None else jnp.broadcast_to(per_column("bias", bias, n), (1, n))
    call = QuantMatmul(math.prod(lead), n, k, kind, w.quantizer, out_dtype)
    on_cube = call.scales_last and call.integer_dtype is not None
    if on_cube and not device.accept_quant_matmul(call).halves_x:
        return _whole_sums(tokens, weights, bias, call, device)
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.integer):
        pair = f"{kind} by {w.quantizer}{' on this device' * on_cube}"
        raise TypeError(f"bias must hold floats for {pair}, got {bias.dtype}")
    return _scaled_sums(tokens, weights, bias, call, device)


def _tokens(x: Quantized | Array, k: int) -> tuple[Any, Any]:
    """The tokens as rows, and their quantizer or their float type."""
    tokens: Any
    if isinstance(x, Quantized):
        (tokens, width), kind = _flat_rows("x.", x), x.quantizer
        if x.values.shape[tokens.values.ndim - 1 : -1] == (1,):  # M = 1 may be the caller's axis
            tokens = jax.tree.map(lambda a: a[..., None, :], tokens)
    else:
        tokens = with_dtype("x", x, FLOATS)
        width, kind = tokens.shape[-1] if tokens.ndim else 0, tokens.dtype
    if width != k:
        raise ValueError(
            f"the inner sizes differ: x has {width} values a token, and w has {k} a row"
        )
    return tokens, kind


def _flat_rows(name: str, quantized: Quantized) -> tuple[Rows, int]:
    """Rows with one axis of bytes, and how many values each holds."""
    rows = checked(name, quantized)
    lead = rows.scale.shape[:-1]
    size = math.prod(rows.values.shape[len(lead) :])
    values = gathered(rows.values, len(lead) + 1).reshape(*lead, size)
    return rows._replace(values=values), size * quantized.quantizer.per_byte


def _check_pair(x: Quantizer | np.dtype, w: Quantizer) -> None:
    if not isinstance(x, Quantizer):
        return
    if (x.is_integer, x.is_mx) != (w.is_integer, w.is_mx):
        raise TypeError(
            f"x is {x} and w is {w}, which cannot be multiplied: integers go with integers, fp8 "
            "with fp8, MX with MX, and float tokens with any weights"
        )
    if x.block and w.block and x.block != w.block:
        raise ValueError(f"x has groups of {x.block} and w of {w.block}, and they must be alike")
    if x.block % w.per_byte:
        raise ValueError(f"x must have an even group to meet packed weights, got {x.block}")


def _whole_sums(x: Rows, w: Rows, bias: Any, call: QuantMatmul, device: Device) -> Array:
    """One integer product, with the scales applied on its way out."""
    assert isinstance(call.x, Quantizer) and call.integer_dtype is not None
    columns = Columns(scale=w.scale.T)
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.integer):
        columns = columns._replace(bias=bias.astype(jnp.int32))
    elif bias is not None:
        columns = columns._replace(scaled_bias=bias.astype(jnp.float32))
    codes = packing.unpack(x.values) if call.x.per_byte == 2 else x.values.view(jnp.int8)
    a, row_scale = jnp.atleast_2d(codes, x.scale)
    packed = call.w.per_byte == 2
    b = w.values if packed else w.values.view(jnp.int8)
    cube = Matmul(
        a.shape[-2], call.n, call.k, call.integer_dtype, call.out_dtype, False, True, packed
    )
    y = over_products(stacked, device, a, b, columns._replace(row_scale=row_scale), cube)
    return y if codes.ndim > 1 else y[0]


def _scaled_sums(x: Any, w: Rows, bias: Any, call: QuantMatmul, device: Device) -> Array:
    """Shards hold whole rows of both operands, so that no sum depends on the sharding."""
    shape = jax.tree.leaves(x)[0].shape[:-1]
    lead, bias = range(len(shape)), None if bias is None else bias[0].astype(jnp.float32)
    sums = Matmul(1, call.n, call.group, call.integer_dtype or call.out_dtype, call.out_dtype)
    check_sizes(shape, dataclasses.replace(sums, packed_b=call.w.per_byte == 2))

    def run(x: Any, weights: tuple[Rows, Any]) -> Array:
        def some(x: Any) -> Array:
            own = dataclasses.replace(call, m=len(jax.tree.leaves(x)[0]), n=len(weights[0].values))
            return device.scaled_matmul(x, *weights, device.accept_quant_matmul(own))

        return merged(some, len(lead), x, jax.vmap)

    if (mesh := explicit_mesh((x, w, bias))) is None:
        return run(x, (w, bias))
    operands: Any = [(x, lead), ((w, bias), "n")]
    return by_shards(run, mesh, choose_splits(mesh, (*lead, "n"), operands), operands, (*lead, "n"))
