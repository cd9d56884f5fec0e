"""Layers and arrays by name, checked on their way into a file and out of it."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcube.core.arrays import as_array
from jaxcube.core.quantizer import E8M0
from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import FakeQuantLinear, QuantLinear
from jaxcube.learn._schemes import SCHEMES, Scheme
from jaxcube.learn._transform import Transform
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
            arrays[name] = array = as_array(name, entry)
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
    scheme, stack = SCHEMES[transform.scheme], transform.stack
    quantizer, scale = scheme.quantizer, as_array("weight_scale", layer.weight.scale)
    if quantizer.is_mx != (scale.dtype == E8M0):
        raise ValueError(f"weight_scale of type {scale.dtype} does not suit {scheme.name}")
    widened = check.finite("weight_scale", scale.astype(np.float32) if quantizer.is_mx else scale)
    scale = scale if quantizer.is_mx else widened
    bias = None if layer.bias is None else check.finite("bias", layer.bias)
    rows, of_row = scale.shape[: len(stack) + 1], quantizer.scale_shape(transform.size)
    if len(rows) <= len(stack) or scale.shape != (*stack, rows[-1], *of_row):
        each = f"shape {of_row}" if of_row else "one number"
        raise ValueError(f"weight_scale must have {each} for each row, got {scale.shape}")
    count, left_over = divmod(transform.size, quantizer.per_byte)
    if values.dtype != quantizer.dtype or values.shape != (*rows, count) or left_over:
        raise ValueError(
            f"weight must be {quantizer.dtype} {(*rows, count)}"
            f"{', two codes a byte,' * (quantizer.per_byte == 2)} to match its scales and "
            f"factors; got {values.dtype} {values.shape}"
        )
    if bias is not None and bias.shape != rows:
        raise ValueError(f"bias must have shape {rows}, got {bias.shape}")
    if (shape := np.shape(transform.clip_ratio)) not in ((), stack):
        raise ValueError(f"clip_ratio must be one ratio, got shape {shape}")
    return QuantLinear(transform, Quantized(values, scale, None, quantizer), bias)  # type: ignore[arg-type]


def stored_scale(layer: QuantLinear) -> np.ndarray:
    """Safetensors cannot read 8-bit floats back, so MX scales are kept as their bytes."""
    scale = np.asarray(layer.weight.scale)
    return scale.view(np.uint8) if scale.dtype == E8M0 else scale


def restored(
    name: str, scheme: Scheme, transform: Transform, values: Any, scale: Any, bias: Any
) -> QuantLinear:
    """The checked layer of these tensors from a file."""
    if scheme.quantizer.is_mx and scale.dtype == np.uint8:
        scale = scale.view(E8M0)
    channels = None if scheme.has_factors or not values.ndim else values.shape[-1]
    transform = transform.replace(scheme=scheme.name, channels=channels)
    return checked(name, QuantLinear(transform, Quantized(values, scale), bias))
