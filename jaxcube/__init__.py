"""The operators of Ascend NPUs as pure jitted JAX functions."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

# Tiling and comparing need no JAX, which is slow to import, so names load on first use. Beside JAX
# they load now: the default device joins the key of every `jit`, which would later cost a retrace.
if TYPE_CHECKING or "jax" in sys.modules:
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

_PACKAGES = ("devices", "golden", "learn", "tiling")
_HOMES = {
    "default_device": "devices",
    "pack_scale": "core.scale_word",
    "unpack_scale": "core.scale_word",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxcube.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'jaxcube' has no attribute {name!r}")
    home = importlib.import_module(f"jaxcube.{_HOMES.get(name, 'ops')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*__all__, *_PACKAGES})
