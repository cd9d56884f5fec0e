"""The default device."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxcube.devices._base import Device
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.philox import Stream


@dataclass(frozen=True)
class Xla(Device):
    """The CPU or GPU that holds the arrays, at full speed and with no budget.

    `like` lends it the refusals and the arithmetic of another device, but not its schedule.
    """

    like: Device | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.like, Device | None):
            raise TypeError(f"like must be a device such as Ascend('910B2'), got {self.like!r}")

    @property
    def _rules(self) -> Device:
        return self.like or Device()

    def accept_flat_quant(self, x: Array, p1: Array, p2: Array, bits: int) -> Arithmetic:
        return self._rules.accept_flat_quant(x, p1, p2, bits)

    def accept_flat_quant_mx(self, x: Array, p1: Array, p2: Array | None) -> None:
        self._rules.accept_flat_quant_mx(x, p1, p2)

    def accept_group_list(self, groups: int, total: Any) -> Any:
        return self._rules.accept_group_list(groups, total)

    def accept_matmul(self, call: Matmul, columns: Columns) -> Matmul:
        return self._rules.accept_matmul(call, columns)

    def accept_philox(self, stream: Stream) -> None:
        self._rules.accept_philox(stream)

    def accept_clamp(self, x: Array, low: Array | None, high: Array | None) -> None:
        self._rules.accept_clamp(x, low, high)
