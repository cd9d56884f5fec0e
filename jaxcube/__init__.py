"""The operators of Ascend NPUs as pure jitted JAX functions."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

# Tiling and comparing need no JAX, which is slow to import, so the ops load on first use. Beside
# JAX they load now: the default device joins the key of every `jit`, which would cost a retrace.
if TYPE_CHECKING or "jax" in sys.modules:
    from jaxcube import devices as devices
    from jaxcube import tiling as tiling
    from jaxcube.ops import *  # noqa: F403

_PACKAGES = ("devices", "golden", "learn", "models", "tiling")


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*importlib.import_module("jaxcube.ops").__all__, "devices", "tiling"]
    if not name.startswith("_"):
        if name.isidentifier() and importlib.util.find_spec(f"jaxcube.{name}"):
            return importlib.import_module(f"jaxcube.{name}")
        if name in ("pack_scale", "unpack_scale"):  # which need NumPy alone
            return getattr(importlib.import_module("jaxcube.core.scale_word"), name)
        if name in (ops := importlib.import_module("jaxcube.ops")).__all__:
            return globals().setdefault(name, getattr(ops, name))
    raise AttributeError(f"module 'jaxcube' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *_PACKAGES})
