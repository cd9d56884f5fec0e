"""Quantizing along the last axis, the way back, and both at once with a gradient."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import FLOATS
from jaxcube.core.quantizer import Quantizer, as_quantizer
from jaxcube.devices import Device, resolve
from jaxcube.kernels.quantizers import rows
from jaxcube.ops._arguments import as_clip_ratio, split_clip_ratio, with_dtype, without_gradient
from jaxcube.ops._axes.mesh import over_leading, split_like
from jaxcube.ops._axes.tokens import over_tokens
from jaxcube.ops._quantized import Quantized, as_quantized, assembled, checked


def quantize(
    x: ArrayLike,
    quantizer: Quantizer | str,
    *,
    clip_ratio: ArrayLike = 1.0,
    device: Device | str | None = None,
) -> Quantized:
    """Quantize along the last axis, with the bits of DynamicQuant or DynamicMxQuant.

    Every step is float32. With Q the largest code and R the span of the codes, `Xla()` follows the
    950, for each row or group:

        symmetric     scale = max(abs(x)) * (1 / Q)          code = round(x / scale)
        asymmetric    scale = (max(x) - min(x)) * (1 / R)    code = round(x / scale + offset)
                      offset = Q - max(x) / scale
        MX            scale = 2^(floor(log2(max(abs(x)))) - floor(log2(Q)))

    Codes saturate. Symmetric rows that are zero, hold an infinity or hold a NaN get the scale 0,
    infinity or NaN, and codes 0. A constant asymmetric row gets the scale 0, an offset that is not
    finite, and codes 0. An MX block that is not finite gets the NaN scale and codes 0, and one so
    small that its scale byte is 0 gets signed zeros. Subnormal values and scales are kept.

    Args:
        x: `[..., K]` in float16, bfloat16 or float32. K is even for four bits.
        quantizer: a `Quantizer`, or a name: "int8", "int4", "fp8", "mxfp4" or "mxfp8".
        clip_ratio: in (0, 1]; one number, or one for each row. It multiplies the extremes before
            the scale is chosen. A traced ratio that is not positive gives a NaN scale.
        device: a device or its name.

    >>> q = quantize([7, 2.5, 3.5, -0.5], "int4")
    >>> dequantize(q).tolist()
    [7.0, 2.0, 4.0, 0.0]
    """
    quantizer = as_quantizer(quantizer)
    return _quantize(as_array("x", x), as_clip_ratio(clip_ratio), quantizer, resolve(device))


@entry_point(static=(2, 3))
def _quantize(x: Array, clip_ratio: Array, quantizer: Quantizer, device: Device) -> Quantized:
    x = _rows(x, quantizer)
    quantizer.check_packing(x.shape[-1])
    own, common = split_clip_ratio(clip_ratio, x.shape[:-1])

    def run(each_row: tuple[Array, Any], common: Any) -> rows.Rows:
        x, own = each_row
        how = rows.Method(quantizer, device.accept_quantize(x, quantizer))
        return device.quantize(x, common if own is None else own, how)

    guarded = without_gradient("quantize", "fake_quantize", run)
    result = over_tokens(guarded, x.ndim - 1, (x, own), common)
    return assembled(result._replace(values=split_like(result.values, x)), quantizer, x.shape[-1])


def dequantize(quantized: Quantized, *, device: Device | str | None = None) -> Array:
    """`(codes - offset) * scale` in float32, with the shape of `values` once it is unpacked.

    An asymmetric row of zeros comes back as zeros. Any other constant one has lost its value to
    the scale 0, and comes back as NaN. A CPU takes scales and results below 2^-126 as 0.
    """
    resolve(device)
    return _dequantize(as_quantized("quantized", quantized))


@entry_point()
def _dequantize(quantized: Quantized) -> Array:
    parts, quantizer = checked("", quantized), quantized.quantizer
    if quantizer.block:
        run = partial(rows.dequantize, quantizer=quantizer)
        return over_leading(run, parts.values.ndim - 1, parts)
    rank = parts.values.ndim
    spread = jax.tree.map(lambda a: a.reshape(a.shape + (1,) * (rank - a.ndim)), parts[1:])
    return rows.decoded(parts.values, quantizer, rows.restored, *spread)


def fake_quantize(
    x: ArrayLike,
    quantizer: Quantizer | str,
    *,
    clip_ratio: ArrayLike = 1.0,
    key: Array | None = None,
    device: Device | str | None = None,
) -> Array:
    """`dequantize(quantize(x))` to the bit, in the shape and dtype of `x`, with a gradient.

    The rounding is straight-through, and the clamp blocks the gradient where it acts. A float32
    scale and its offset are differentiated too, so `clip_ratio` can learn. An MX scale is a power
    of two, which moves only in jumps, so there the gradient of `clip_ratio` is 0.

    It also takes "int2" to "int7", and an odd K. A `key` of `jax.random` rounds each value up or
    down at random, with no bias unless it is clamped. The draw for an element depends only on the
    key and the element's position, so it is the same under any sharding.
    """
    words = None if key is None else _two_words(key)
    arrays = as_array("x", x), as_clip_ratio(clip_ratio), words
    return _fake_quantize(*arrays, as_quantizer(quantizer), resolve(device))


@entry_point(static=(3, 4))
def _fake_quantize(
    x: Array, clip_ratio: Array, key: Array | None, quantizer: Quantizer, device: Device
) -> Array:
    lead = _rows(x, quantizer).shape[:-1]
    index = None if key is None else lax.iota(jnp.uint32, math.prod(lead)).reshape(lead)

    def run(each_row: tuple[Any, ...], shared: tuple[Any, ...]) -> Array:
        (x, own, index), (common, key) = each_row, shared
        how = rows.Method(quantizer, device.accept_quantize(x, quantizer))
        return device.fake_quantize(x, common if own is None else own, key, index, how)

    # Without this, each platform's branch would keep its own copy of `x` for the backward pass.
    @jax.checkpoint
    def whole(x: Array, clip_ratio: Array) -> Array:
        own, common = split_clip_ratio(clip_ratio, lead)
        return over_tokens(run, len(lead), (x, own, index), (common, key))

    return split_like(whole(with_dtype("x", x, FLOATS), clip_ratio), x)


def _rows(x: Array, quantizer: Quantizer) -> Array:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., K] with K of 1 or more, got shape {x.shape}")
    quantizer.scale_shape(x.shape[-1])
    return with_dtype("x", x, FLOATS)


def _two_words(key: Any) -> Array:
    try:
        return jax.random.bits(key, (2,), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one key, as from jax.random.key(0): {error}") from None
