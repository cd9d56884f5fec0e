"""Chips, tiling records, their legality and cost, and a planner. Nothing here needs JAX."""

from jaxcube.tiling._buffers import BufferUse
from jaxcube.tiling._check import buffer_use, check, require_legal, with_derived_sizes
from jaxcube.tiling._estimate import Estimate, estimate
from jaxcube.tiling._file import as_document, load, save
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._record import CubeTiling
from jaxcube.tiling._rules import Violation
from jaxcube.tiling.planner import Bounds, plan
from jaxcube.tiling.vendor._enums import (
    CubeFormat,
    DataType,
    DequantType,
    MatrixMadType,
    MatrixTraverse,
    SocVersion,
    TilingPolicy,
    TPosition,
)
from jaxcube.tiling.vendor._tilers import BatchMatmulTiling, MatmulApiTiling, MultiCoreMatmulTiling

__all__ = [
    "BatchMatmulTiling",
    "Bounds",
    "BufferUse",
    "CubeFormat",
    "CubeTiling",
    "DataType",
    "DequantType",
    "Estimate",
    "MatmulApiTiling",
    "MatrixMadType",
    "MatrixTraverse",
    "MultiCoreMatmulTiling",
    "PlatformInfo",
    "SocVersion",
    "TPosition",
    "TilingPolicy",
    "Violation",
    "as_document",
    "buffer_use",
    "check",
    "estimate",
    "load",
    "plan",
    "require_legal",
    "save",
    "with_derived_sizes",
]
