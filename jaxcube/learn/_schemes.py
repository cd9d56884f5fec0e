"""The ways to quantize a linear that vllm-ascend serves. Both operands get the same quantizer."""

from typing import NamedTuple

from jaxcube.core.arguments import one_of
from jaxcube.core.quantizer import Quantizer


class Scheme(NamedTuple):
    name: str
    quantizer: Quantizer
    served_as: str  # the loader's name for it

    @property
    def bits(self) -> int:
        return self.quantizer.element.bits

    @property
    def has_factors(self) -> bool:
        return self.bits == 4


W4A4 = Scheme("w4a4", Quantizer("int4"), "W4A4_FLATQUANT_DYNAMIC")
MXFP4 = Scheme("mxfp4", Quantizer("mxfp4"), "W4A4_MXFP4_FLATQUANT")
W8A8 = Scheme("w8a8", Quantizer("int8"), "W8A8_DYNAMIC")
SCHEMES = {scheme.name: scheme for scheme in (W4A4, MXFP4, W8A8)}


def as_scheme(name: str) -> Scheme:
    return SCHEMES[one_of("scheme", name, SCHEMES)]


def mx_quantizer(bits: int) -> Quantizer:
    if bits not in (4, 8):
        raise ValueError(f"the MX formats have 4 or 8 bits, got {bits}")
    return Quantizer(f"mxfp{bits}")
