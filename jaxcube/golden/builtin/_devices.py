"""Devices that keep a chip's refusals, but make one of its choices differently."""

import dataclasses

from jax import Array

from jaxcube.devices import Xla
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.matmul import Columns, Matmul


@dataclasses.dataclass(frozen=True)
class VectorScaling(Xla):
    """A kernel that scales its sums on the vector core, which uses every bit of the scale."""

    def accept_matmul(self, call: Matmul, columns: Columns) -> Matmul:
        return dataclasses.replace(super().accept_matmul(call, columns), cuts_scale=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedTokens(Xla):
    """FlatQuant on padded tokens, with the arithmetic that the chip chose for their true shape."""

    arithmetic: Arithmetic

    def accept_flat_quant(self, x: Array, p1: Array, p2: Array, bits: int) -> Arithmetic:
        return self.arithmetic
