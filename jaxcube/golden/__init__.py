"""Golden files at any size for Ascend kernels, and the comparison of a kernel's results."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcube.golden._compare import RULES, compare
from jaxcube.golden._manifest import Manifest
from jaxcube.golden._plot import plot
from jaxcube.golden._report import Report, Result
from jaxcube.golden._storage import CHUNK_SIZE

if TYPE_CHECKING:
    from jaxcube.golden._clamp import clamp
    from jaxcube.golden._flat_quant import flat_quant
    from jaxcube.golden._matmul import matmul
    from jaxcube.golden._philox import philox
    from jaxcube.golden._w4a8 import w4a8

__all__ = [
    "CHUNK_SIZE",
    "RULES",
    "Manifest",
    "Report",
    "Result",
    "clamp",
    "compare",
    "flat_quant",
    "matmul",
    "philox",
    "plot",
    "w4a8",
]


def __getattr__(name: str) -> Any:
    """The writers load on first use: they need JAX, and comparing does not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._{name}"), name)


def __dir__() -> list[str]:
    return __all__
