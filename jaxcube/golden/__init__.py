"""Golden files at any size for Ascend kernels, and the comparison of a kernel's results."""

from jaxcube.golden.comparing._compare import RULES, compare
from jaxcube.golden.comparing._plot import plot
from jaxcube.golden.comparing._report import Report, Result
from jaxcube.golden.files._manifest import Manifest
from jaxcube.golden.files._storage import CHUNK_SIZE
from jaxcube.golden.suite._folders import compare_cases
from jaxcube.golden.suite._summary import Outcome, Summary

# The writers load on first use: they need JAX, and comparing does not.
lazy from jaxcube.golden._loading import load_op
lazy from jaxcube.golden.builtin._clamp import clamp
lazy from jaxcube.golden.builtin._flat_quant import flat_quant
lazy from jaxcube.golden.builtin._matmul import matmul
lazy from jaxcube.golden.builtin._philox import philox
lazy from jaxcube.golden.builtin._quant_matmul import quant_matmul
lazy from jaxcube.golden.builtin._quantize import quantize
lazy from jaxcube.golden.builtin._w4a8 import w4a8
lazy from jaxcube.golden.declaring._function import op
lazy from jaxcube.golden.declaring._op import Op, Option
lazy from jaxcube.golden.declaring._tensors import In, Out
lazy from jaxcube.golden.suite._run_all import run_cases
lazy from jaxcube.golden.suite._write_all import write_cases

__all__ = [
    "CHUNK_SIZE",
    "RULES",
    "In",
    "Manifest",
    "Op",
    "Option",
    "Out",
    "Outcome",
    "Report",
    "Result",
    "Summary",
    "clamp",
    "compare",
    "compare_cases",
    "flat_quant",
    "load_op",
    "matmul",
    "op",
    "philox",
    "plot",
    "quant_matmul",
    "quantize",
    "run_cases",
    "w4a8",
    "write_cases",
]
