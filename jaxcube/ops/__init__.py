"""The public functions: validate once, resolve the device, call it."""

from jaxcube.ops._clamp import clamp
from jaxcube.ops._flat_quant import fake_flat_quant, flat_quant, flat_quant_mx
from jaxcube.ops._formats import from_batch_layout, from_format, to_batch_layout, to_format
from jaxcube.ops._groups import tokens_to_process
from jaxcube.ops._matmul import matmul
from jaxcube.ops._packed_matmul import quant_matmul, w4a8_matmul
from jaxcube.ops._philox import philox
from jaxcube.ops._quantized import Quantized, dequantize, pack_int4, unpack_int4

__all__ = [
    "Quantized",
    "clamp",
    "dequantize",
    "fake_flat_quant",
    "flat_quant",
    "flat_quant_mx",
    "from_batch_layout",
    "from_format",
    "matmul",
    "pack_int4",
    "philox",
    "quant_matmul",
    "to_batch_layout",
    "to_format",
    "tokens_to_process",
    "unpack_int4",
    "w4a8_matmul",
]
