"""FlatQuant: a Kronecker transform of each token, then four bits."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import FLOATS
from jaxcube.core.integers import integer
from jaxcube.core.quantizer import Quantizer, as_quantizer
from jaxcube.devices import Device, resolve
from jaxcube.ops._arguments import (
    as_clip_ratio,
    split_clip_ratio,
    with_dtype,
    without_gradient,
)
from jaxcube.ops._axes.mesh import split_like
from jaxcube.ops._axes.tokens import over_tokens
from jaxcube.ops._groups import tokens_to_process
from jaxcube.ops._quantized import Quantized


def flat_quant(
    x: ArrayLike,
    p1: ArrayLike,
    p2: ArrayLike,
    *,
    clip_ratio: ArrayLike = 1.0,
    group_list: Any = None,
    group_list_type: int = 0,
    device: Device | str | None = None,
) -> Quantized:
    """Transform each token by `p1 @ token @ p2`, and quantize it to int4 with a scale of its own.

    With T the dtype of `x`, c the clip ratio and float32 sums (float32 input is never narrowed):

        U = T(x @ p2)    Y = f16(p1 @ U)    a = max(abs(Y))    scale = (a * c) / 7
        code = clamp(rint(f16(Y * ((7 / c) / a))), -8, 7)

    A zero token gives scale 0 and codes 0. A token with NaN or infinity gives a non-finite scale
    and codes 0.

    Args:
        x: `[..., M, N]` or `[..., M*N]`, in float16, bfloat16 or float32; the last axis is even.
        p1: `[M, M]`. Neither factor is transposed.
        p2: `[N, N]`.
        clip_ratio: in (0, 1]; one number, or one per token. A traced ratio above 1 is used as it
            is, and one that is not positive gives a NaN scale.
        group_list: integers whose total is the number of leading tokens to process. The others get
            scale 0 and codes 0. A traced total above the number of tokens processes them all.
        group_list_type: 0 for running totals `[G]`, 1 for sizes `[G]`, 2 for (id, size) `[G, 2]`.
        device: a device or its name; by default that of `default_device`, or else `Xla()`.

    Returns:
        `values`, uint8 in the shape of `x` with the last axis halved, and `scale`, float32 `[...]`.

    >>> token = np.float16([[7, 2.5, 3.5, -0.5], [-7, 1.5, 0, -2.5]])
    >>> values, scale = flat_quant(token, np.eye(2), np.eye(4))
    >>> values.tobytes().hex(" "), float(scale)
    ('27 04 29 e0', 1.0)
    """
    x, p1, p2 = as_array("x", x), as_array("p1", p1), as_array("p2", p2)
    device, count = resolve(device), None
    if group_list is not None:
        tokens = math.prod(_leading_axes(x, p1, p2))
        count = tokens_to_process(group_list, group_list_type, tokens, device)
    return _flat_quant(x, p1, p2, as_clip_ratio(clip_ratio), count, device)


@entry_point(static=5)
def _flat_quant(
    x: Array, p1: Array, p2: Array, clip_ratio: Array, count: Array | None, device: Device
) -> Quantized:
    lead = _leading_axes(x, p1, p2)
    _check_even(x)
    active = None if count is None else lax.iota(jnp.int32, math.prod(lead)).reshape(lead) < count

    def run(x: Array, p1: Array, p2: Array, ratio: Array, active: Array | None) -> Any:
        device.accept_flat_quant(x, p1, p2, 4)
        values, scale = device.flat_quant(x, p1, p2, ratio, active)
        return values.reshape(len(x), *packed_shape), scale

    packed_shape = (*x.shape[len(lead) : -1], x.shape[-1] // 2)
    values, scale = _per_token(
        without_gradient("flat_quant", "fake_flat_quant", run), x, p1, p2, clip_ratio, active
    )
    return Quantized(split_like(values, x), scale)


def flat_quant_mx(
    x: ArrayLike,
    p1: ArrayLike,
    p2: ArrayLike | None,
    *,
    dst_type_max: float = 0,
    device: Device | str | None = None,
) -> Quantized:
    """Transform as `flat_quant` does, then quantize to FP4 (E2M1) with E8M0 block scales.

    Y is rounded to bfloat16, even for float16 input, and each token is cut into blocks of 32. A
    block with NaN or infinity gets the NaN scale and codes 0.

    Args:
        x: `[..., M, N]`, N even.
        p1: `[M, M]`.
        p2: `[N, N]`, or None to leave the right product out.
        dst_type_max: 0 rounds each scale down, so that the largest values saturate. A number from
            6 to 12 rounds it up, so that no value of the block exceeds that number once scaled.
        device: a device or its name.

    Returns:
        `values`, uint8 `[..., M*N/2]`, and `scale`, float8_e8m0fnu `[..., ceil(M*N/64), 2]`.
    """
    if not isinstance(dst_type_max, numbers.Real):
        raise TypeError(f"dst_type_max must be a number known at call time, got {dst_type_max!r}")
    if not (dst_type_max == 0 or 6 <= float(dst_type_max) <= 12):
        raise ValueError(f"dst_type_max must be 0 or from 6 to 12, got {dst_type_max}")
    right = None if p2 is None or np.shape(p2) == (0, 0) else as_array("p2", p2)
    x, p1 = as_array("x", x), as_array("p1", p1)
    return _flat_quant_mx(x, p1, right, float(dst_type_max), resolve(device))


@entry_point(static=(3, 4))
def _flat_quant_mx(
    x: Array, p1: Array, p2: Array | None, dst_type_max: float, device: Device
) -> Quantized:
    m = _size("p1", p1)
    n = _size("p2", p2) if p2 is not None else x.shape[-1] if x.ndim else "N"
    if x.shape[-2:] != (m, n) or n == 0:
        raise ValueError(f"x must be [..., {m}, {n}] to match the factors, got shape {x.shape}")
    _check_even(x)

    def run(x: Array, factors: tuple[Array, Array | None]) -> tuple[Array, Array]:
        device.accept_flat_quant_mx(x, *factors)
        return device.flat_quant_mx(x, *factors, dst_type_max)

    x, p1 = with_dtype("x", x, FLOATS), with_dtype("p1", p1, FLOATS)
    factors = p1, None if p2 is None else with_dtype("p2", p2, FLOATS)
    values, scale = over_tokens(
        without_gradient("flat_quant_mx", "fake_flat_quant", run), x.ndim - 2, x, factors
    )
    return Quantized(values, lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu))


def fake_flat_quant(
    x: ArrayLike,
    p1: ArrayLike,
    p2: ArrayLike,
    *,
    clip_ratio: ArrayLike = 1.0,
    bits: int | None = 4,
    quantizer: Quantizer | str | None = None,
    device: Device | str | None = None,
) -> Array:
    """`dequantize(flat_quant(...))` in the shape and dtype of `x`, with a gradient.

    The rounding is straight-through, the clamp blocks the gradient where it acts, and the scale is
    differentiated too, so `x`, `p1`, `p2` and `clip_ratio` all get gradients, in both modes. The
    backward pass keeps only the arguments.

    `bits` is 2 to 8, for codes up to `2**(bits - 1) - 1`, or None for the transform alone. The
    other arguments are those of `flat_quant`, except that the last axis may be odd.

    A `quantizer` takes the place of `bits`, and is applied to each transformed token as
    `fake_quantize` would. "mxfp4" gives `dequantize(flat_quant_mx(...))`.
    """
    if quantizer is not None and bits != 4:
        raise ValueError(f"give bits or quantizer, not both; got bits={bits} and {quantizer}")
    bits = None if bits is None else integer("bits", bits, 2, 8)
    x, p1, p2 = as_array("x", x), as_array("p1", p1), as_array("p2", p2)
    tail = bits if quantizer is None else _as_bits(as_quantizer(quantizer))
    return _fake_flat_quant(x, p1, p2, as_clip_ratio(clip_ratio), tail, resolve(device))


def _as_bits(quantizer: Quantizer) -> Quantizer | int:
    """Plain integers are FlatQuant's own kind of codes, with its own formulas."""
    is_plain = quantizer.is_integer and quantizer == as_quantizer(quantizer.name)
    return quantizer.element.bits if is_plain else quantizer


@entry_point(static=(4, 5))
def _fake_flat_quant(
    x: Array, p1: Array, p2: Array, clip_ratio: Array, bits: int | Quantizer | None, device: Device
) -> Array:
    def run(x: Array, p1: Array, p2: Array, ratio: Array, _: None) -> Array:
        if isinstance(bits, Quantizer) and bits.is_mx:
            device.accept_flat_quant_mx(x, p1, p2)
        else:
            device.accept_flat_quant(x, p1, p2, bits if isinstance(bits, int) else 4)
        if isinstance(bits, Quantizer):
            bits.scale_shape(len(p1) * len(p2))
            device.accept_quantize(x.reshape(len(x), len(p1) * len(p2)), bits)
        return device.fake_flat_quant(x, p1, p2, ratio, bits).reshape(len(x), *token_shape)

    token_shape = x.shape[len(_leading_axes(x, p1, p2)) :]
    # Without this, each platform's branch would keep its own copy of `x` for the backward pass.
    return split_like(jax.checkpoint(partial(_per_token, run))(x, p1, p2, clip_ratio, None), x)


def _per_token(
    run: Callable[..., Any], x: Array, p1: Array, p2: Array, ratio: Array, active: Array | None
) -> Any:
    """`run` on the same arguments, checked, and with `x` as `[tokens, M, N]`."""
    lead = _leading_axes(x, p1, p2)
    x, p1, p2 = (with_dtype(k, a, FLOATS) for k, a in {"x": x, "p1": p1, "p2": p2}.items())
    own, common = split_clip_ratio(ratio, lead)

    def launch(tokens: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        (x, own, active), (p1, p2, common) = tokens, shared
        x = x.reshape(len(x), len(p1), len(p2))
        return run(x, p1, p2, common if own is None else own, active)

    return over_tokens(launch, len(lead), (x, own, active), (p1, p2, common))


def _leading_axes(x: Any, p1: Any, p2: Any) -> tuple[int, ...]:
    m, n = _size("p1", p1), _size("p2", p2)
    if x.shape[-2:] == (m, n):
        return x.shape[:-2]
    if x.shape[-1:] == (m * n,):
        return x.shape[:-1]
    raise ValueError(
        f"x must be [..., {m}, {n}] or [..., {m * n}] to match p1 {p1.shape} and p2 {p2.shape}, "
        f"got shape {x.shape}"
    )


def _size(name: str, factor: Any) -> int:
    if len(shape := factor.shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(f"{name} must be a square matrix, 1 x 1 or more, got shape {shape}")
    return shape[0]


def _check_even(x: Array) -> None:
    if x.shape[-1] % 2:
        raise ValueError(f"the last axis of x must be even to pack two codes a byte, got {x.shape}")
