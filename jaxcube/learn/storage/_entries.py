"""Layers and arrays by name, checked on their way into a file and out of it."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import FakeQuantLinear, QuantLinear
from jaxcube.learn._transform import checked as checked_transform
from jaxcube.ops import Quantized

# Safetensors also writes 8-bit floats, but cannot read them back.
_STORED = {*map(np.dtype, "?bhiqBHIQefdF"), np.dtype(jnp.bfloat16)}


def split_entries(entries: Mapping[str, Any]) -> tuple[dict[str, QuantLinear], dict[str, Any]]:
    """The layers and the plain arrays among what a user asked to write."""
    if not isinstance(entries, Mapping):
        raise TypeError(f"layers must be a dict by name, got {type(entries).__name__}")
    layers, arrays = {}, {}
    for name, entry in entries.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"names must be strings other than __metadata__, got {name!r}")
        if isinstance(entry, QuantLinear):
            layers[name] = checked(name, entry)
        elif hasattr(entry, "dtype"):
            arrays[name] = array = check.array(name, entry)
            if array.dtype not in _STORED:
                raise TypeError(
                    f"{name} must hold booleans, integers of 8 bits or more, or floats of 16 bits "
                    f"or more; got {array.dtype}"
                )
        else:
            advice = ": pack it first" if isinstance(entry, FakeQuantLinear) else ""
            raise TypeError(
                f"{name} must be a QuantLinear or an array, got {type(entry).__name__}{advice}"
            )
    return layers, arrays


def add_parts(tensors: dict[str, Any], layer: str, parts: Mapping[str, Any]) -> None:
    for part, tensor in parts.items():
        if (name := f"{layer}.{part}") in tensors:
            raise ValueError(f"the name {name} is taken by both an array and the layer {layer}")
        if tensor is not None:
            tensors[name] = tensor


def take(tensors: dict[str, Any], name: str) -> Any:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks the tensor {name}")
    return tensors.pop(name)


def checked(name: str, layer: QuantLinear) -> QuantLinear:
    """The layer, if it can run. It may be a stack, as of experts."""
    try:
        return _checked(layer)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _checked(layer: QuantLinear) -> QuantLinear:
    transform, values = checked_transform(layer.transform, np.float32), layer.weight.values
    scale = check.finite("weight_scale", layer.weight.scale)
    bias = None if layer.bias is None else check.finite("bias", layer.bias)
    stack = transform.p1.shape[:-2]
    if scale.ndim != len(stack) + 1 or scale.shape[:-1] != stack:
        raise ValueError(f"weight_scale must have one number for each row, got {scale.shape}")
    expected = (*scale.shape, transform.size // 2)
    if values.dtype != np.uint8 or values.shape != expected or transform.size % 2:
        raise ValueError(
            f"weight must be uint8 {expected}, two codes a byte, to match its scales and "
            f"factors; got {values.dtype} {values.shape}"
        )
    if bias is not None and bias.shape != scale.shape:
        raise ValueError(f"bias must have shape {scale.shape}, got {bias.shape}")
    if (shape := np.shape(transform.clip_ratio)) not in ((), stack):
        raise ValueError(f"clip_ratio must be one ratio, got shape {shape}")
    return QuantLinear(transform, Quantized(values, scale), bias)  # type: ignore[arg-type]
