"""Golden files at any size for Ascend kernels, and the comparison of a kernel's results."""

from jaxcube.golden._clamp import clamp
from jaxcube.golden._compare import compare
from jaxcube.golden._flat_quant import flat_quant
from jaxcube.golden._manifest import Manifest
from jaxcube.golden._matmul import matmul
from jaxcube.golden._philox import philox
from jaxcube.golden._plot import plot
from jaxcube.golden._report import Report, Result
from jaxcube.golden._rules import RULES
from jaxcube.golden._w4a8 import w4a8
from jaxcube.golden._write import CHUNK_SIZE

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
