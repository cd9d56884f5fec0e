"""Where an op runs: each device accepts or refuses a call, and chooses its schedule."""

from jaxcube.core.errors import BufferOverflowError, UnsupportedError
from jaxcube.devices._ascend import Ascend
from jaxcube.devices._base import Device
from jaxcube.devices._flat_quant_host import FlatQuantPlan
from jaxcube.devices._hopper import Hopper
from jaxcube.devices._limits import MAX_TOKENS
from jaxcube.devices._registry import backends, default_device, resolve
from jaxcube.devices._xla import Xla
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.philox import Stream
from jaxcube.kernels.quantizers.products import QuantMatmul
from jaxcube.kernels.quantizers.rows import Method, Rows
from jaxcube.kernels.quantizers.scales import Formula
from jaxcube.tiling import PlatformInfo

__all__ = [
    "MAX_TOKENS",
    "Arithmetic",
    "Ascend",
    "BufferOverflowError",
    "Columns",
    "Device",
    "FlatQuantPlan",
    "Formula",
    "Hopper",
    "Matmul",
    "Method",
    "PlatformInfo",
    "QuantMatmul",
    "Rows",
    "Stream",
    "UnsupportedError",
    "Xla",
    "backends",
    "default_device",
    "resolve",
]
