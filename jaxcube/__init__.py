"""The operators of Ascend NPUs as pure jitted JAX functions."""

import importlib
from types import ModuleType

from jaxcube import devices, tiling
from jaxcube.core.scale_word import pack_scale, unpack_scale
from jaxcube.devices import default_device
from jaxcube.ops import (
    Quantized,
    clamp,
    dequantize,
    fake_flat_quant,
    flat_quant,
    flat_quant_mx,
    from_batch_layout,
    from_format,
    matmul,
    pack_int4,
    philox,
    quant_matmul,
    to_batch_layout,
    to_format,
    unpack_int4,
    w4a8_matmul,
)

__all__ = [
    "Quantized",
    "clamp",
    "default_device",
    "dequantize",
    "devices",
    "fake_flat_quant",
    "flat_quant",
    "flat_quant_mx",
    "from_batch_layout",
    "from_format",
    "matmul",
    "pack_int4",
    "pack_scale",
    "philox",
    "quant_matmul",
    "tiling",
    "to_batch_layout",
    "to_format",
    "unpack_int4",
    "unpack_scale",
    "w4a8_matmul",
]


def __getattr__(name: str) -> ModuleType:
    """`jaxcube.golden` and `jaxcube.learn` load on first use; the ops need neither."""
    if name in ("golden", "learn"):
        return importlib.import_module(f"jaxcube.{name}")
    raise AttributeError(f"module 'jaxcube' has no attribute {name!r}")
