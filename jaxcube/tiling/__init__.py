"""Chips, tiling records, their legality and cost, and a planner. Nothing here needs JAX."""

from jaxcube.tiling._buffers import BufferUse
from jaxcube.tiling._check import buffer_use, check, require_legal, with_derived_sizes
from jaxcube.tiling._plan import plan
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._record import CubeTiling
from jaxcube.tiling._request import Bounds
from jaxcube.tiling._rules import Violation

__all__ = [
    "Bounds",
    "BufferUse",
    "CubeTiling",
    "PlatformInfo",
    "Violation",
    "buffer_use",
    "check",
    "plan",
    "require_legal",
    "with_derived_sizes",
]
