"""Moving a channel scale into whatever produces the channels, where it costs nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import FakeQuantLinear, Layer
from jaxcube.learn._transform import single
from jaxcube.ops import Quantized


def fold(previous: Any, layers: Any, *, ties: ArrayLike | None = None) -> tuple[Any, Any]:
    """`previous` with its outputs times the layers' channel scale, and the layers without it.

    Only steps that are linear in each channel may lie between the two, such as the product with a
    gate or with attention weights. `layers` must be everything that reads those outputs.

    Args:
        previous: a norm's gain `[in]`, a float weight `[in, ...]`, a layer of either kind, or a
            pytree of these, such as `(gain, bias)`.
        layers: one layer, or a pytree of layers with one channel scale.
        ties: for each channel, the output of `previous` that feeds it, as given to `calibrate`.
    """
    readers = jax.tree.leaves(layers, _is_layer)
    if not readers or not all(map(_is_layer, readers)):
        raise TypeError("layers must be a QuantLinear or a FakeQuantLinear, or a pytree of them")
    first = single(readers[0].transform, None)
    scales = [reader.transform.channel_scale for reader in readers]
    if not all(s is scales[0] or np.array_equal(s, scales[0]) for s in scales):
        raise ValueError("layers must share one channel scale: calibrate their weights in one call")
    if first.channel_scale is None:
        return previous, layers
    scale = _by_source(np.asarray(first.channel_scale, np.float32)[: first.width], ties)
    folded = jax.tree.map(lambda part: _scaled(part, scale), previous, is_leaf=_is_layer)
    return folded, jax.tree.map(_unscaled, layers, is_leaf=_is_layer)


def _is_layer(node: Any) -> bool:
    return isinstance(node, Layer)


def _by_source(scale: np.ndarray, ties: ArrayLike | None) -> np.ndarray:
    if ties is None:
        return scale
    sources = check.ties(ties, len(scale))
    shared = np.ones(sources.max() + 1, np.float32)
    shared[sources] = scale
    if not np.allclose(shared[sources], scale, rtol=1e-5, atol=0):
        raise ValueError("tied channels have different scales: give calibrate the same ties")
    return shared


def _scaled(part: Any, scale: np.ndarray) -> Any:
    if _is_layer(part):
        bias = None if part.bias is None else _scaled(part.bias, scale)
        if isinstance(part, FakeQuantLinear):
            return part.replace(weight=_scaled(part.weight, scale), bias=bias)
        values, row_scale = part.weight
        return part.replace(weight=Quantized(values, _scaled(row_scale, scale)), bias=bias)
    array = check.floats("previous", part)
    if array.shape[:1] != scale.shape:
        raise ValueError(
            f"previous must have {len(scale)} outputs on its first axis, got shape {array.shape}"
        )
    return _times(array, scale)


@jax.jit
def _times(array: Array, scale: Array) -> Array:
    wide = array.astype(jnp.float32) * scale.reshape(-1, *[1] * (array.ndim - 1))
    return wide.astype(array.dtype)


def _unscaled(layer: Any) -> Any:
    if isinstance(layer, FakeQuantLinear):
        weight = check.floats("weight", layer.weight).astype(jnp.float32)
        scale = jnp.asarray(layer.transform.channel_scale, jnp.float32)
        layer = layer.replace(weight=weight / scale[None, : weight.shape[1]])
    return layer.replace(transform=layer.transform.replace(channel_scale=None))
