"""The public functions: validate once, ask the device, call it. `jaxcube` offers `__all__`."""

from jaxcube.core.quantizer import Quantizer
from jaxcube.core.scale_word import pack_scale, unpack_scale
from jaxcube.devices import default_device
from jaxcube.ops._clamp import clamp
from jaxcube.ops._flat_quant import fake_flat_quant, flat_quant, flat_quant_mx
from jaxcube.ops._formats import from_batch_layout, from_format, to_batch_layout, to_format
from jaxcube.ops._groups import tokens_to_process as tokens_to_process
from jaxcube.ops._matmul import matmul
from jaxcube.ops._packing import pack_int4, unpack_int4
from jaxcube.ops._philox import philox
from jaxcube.ops._quant_matmul import quant_matmul
from jaxcube.ops._quantize import dequantize, fake_quantize, quantize
from jaxcube.ops._quantized import Quantized
from jaxcube.ops._w4a8 import w4a8_matmul

__all__ = [
    "Quantized",
    "Quantizer",
    "clamp",
    "default_device",
    "dequantize",
    "fake_flat_quant",
    "fake_quantize",
    "flat_quant",
    "flat_quant_mx",
    "from_batch_layout",
    "from_format",
    "matmul",
    "pack_int4",
    "pack_scale",
    "philox",
    "quant_matmul",
    "quantize",
    "to_batch_layout",
    "to_format",
    "unpack_int4",
    "unpack_scale",
    "w4a8_matmul",
]
