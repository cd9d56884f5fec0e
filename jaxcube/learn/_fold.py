"""Moving a channel scale into whatever produces the channels, where it costs nothing."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.arrays import entry_point
from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import FakeQuantLinear, Layer, QuantLinear
from jaxcube.learn._transform import single, with_clip_in_range


def fold(
    previous: Any, layers: Any, *, ties: ArrayLike | None = None, gain_offset: float = 0.0
) -> tuple[Any, Any]:
    """`previous` with its outputs times the layers' channel scale, and the layers without it.

    Only steps that are linear in each channel may lie between the two, such as the product with a
    gate or with attention weights. `layers` must be everything that reads those outputs.

    Args:
        previous: a norm's gain `[in]`, a float weight `[in, ...]`, a layer of either kind, or a
            pytree of these, such as `(gain, bias)`.
        layers: one layer, or a pytree of layers with one channel scale.
        ties: for each channel, the output of `previous` that feeds it, as given to `calibrate`.
            Other outputs stay as they are, such as the gate's rows of a fused `gate_up_proj`.
        gain_offset: 1 for a norm that multiplies by `1 + gain`, as Gemma's does. `previous` must
            then be a gain or a `(gain, bias)` pair. The new gain is float32, because 16 bits
            cannot hold a small multiplier as its difference from 1.
    """
    if not isinstance(gain_offset, numbers.Real) or not math.isfinite(gain_offset):
        raise ValueError(f"gain_offset must be a finite number, got {gain_offset!r}")
    readers = jax.tree.leaves(layers, _is_layer)
    if not readers or not all(map(_is_layer, readers)):
        raise TypeError("layers must be a QuantLinear or a FakeQuantLinear, or a pytree of them")
    first = single(with_clip_in_range(readers[0].transform), None)
    scales = [jax.block_until_ready(reader.transform.channel_scale) for reader in readers]
    if not all(s is scales[0] or np.array_equal(s, scales[0]) for s in scales):
        raise ValueError("layers must share one channel scale: calibrate their weights in one call")
    if first.channel_scale is None:
        return previous, layers
    scale = check.finite("channel_scale", first.channel_scale)[: first.width].astype(np.float32)
    sources = None if ties is None else check.ties(ties, first.width)

    def scaled(part: Any) -> Any:
        if isinstance(part, FakeQuantLinear):
            return part.replace(weight=scaled(part.weight), bias=jax.tree.map(scaled, part.bias))
        if isinstance(part, QuantLinear):
            if part.weight.quantizer.is_mx:
                raise ValueError(
                    "an mxfp4 layer cannot take a channel scale, since its own scales are powers "
                    "of two: fold into its float weight, and calibrate that afterwards"
                )
            weight = part.weight._replace(scale=scaled(part.weight.scale))
            return part.replace(weight=weight, bias=jax.tree.map(scaled, part.bias))
        array = check.floats("previous", part)
        result = _times(array, _by_output(scale, sources, array.shape))
        if array.dtype == np.float16:
            check.finite("previous times the channel scale, in float16,", result)
        return result

    def offset(gain: Any) -> Array:
        if _is_layer(gain) or isinstance(gain, Mapping) or np.ndim(gain) != 1:
            raise ValueError("with gain_offset, previous must be a gain or a (gain, bias) pair")
        shift = np.float32(gain_offset)
        return scaled(check.finite("previous", gain).astype(np.float32) + shift) - shift

    if not gain_offset:
        folded = jax.tree.map(scaled, previous, is_leaf=_is_layer)
    elif isinstance(previous, tuple | list) and len(previous) == 2:
        parts = offset(previous[0]), jax.tree.map(scaled, previous[1])
        folded = jax.tree.structure(previous).unflatten(jax.tree.leaves(parts))
    else:
        folded = offset(previous)
    return folded, jax.tree.map(_unscaled, layers, is_leaf=_is_layer)


def _is_layer(node: Any) -> bool:
    return isinstance(node, Layer)


def _by_output(scale: np.ndarray, sources: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """The scale of each output of an array of that shape, which is 1 where it feeds no channel."""
    outputs = shape[0] if shape else 0
    if sources is None:
        if outputs == len(scale):
            return scale
        raise ValueError(
            f"previous must have {len(scale)} outputs on its first axis, got shape {shape}; "
            "pass ties= if only some of them feed the layers, or one feeds several channels"
        )
    if sources.max() >= outputs:
        raise ValueError(f"ties name output {sources.max()}, but previous has shape {shape}")
    shared = np.ones(outputs, np.float32)
    shared[sources] = scale
    if not np.allclose(shared[sources], scale, rtol=1e-5, atol=0):
        raise ValueError("tied channels have different scales: give calibrate the same ties")
    return shared


@entry_point()
def _times(array: Array, scale: Array) -> Array:
    wide = array.astype(jnp.float32) * scale.reshape(-1, *[1] * (array.ndim - 1))
    return wide.astype(array.dtype)


def _unscaled(layer: Any) -> Any:
    if isinstance(layer, FakeQuantLinear):
        weight = jnp.array(check.floats("weight", layer.weight), jnp.float32)
        scale = jnp.array(check.floats("channel_scale", layer.transform.channel_scale), jnp.float32)
        layer = layer.replace(weight=weight / scale[None, : weight.shape[1]])
    return layer.replace(transform=layer.transform.replace(channel_scale=None))
