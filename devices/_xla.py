"""The default device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxcube.devices._base import Device


@dataclass(frozen=True)
class Xla(Device):
    """The CPU or GPU that holds the arrays, at full speed and with no budget.

    `like` lends it the refusals and the arithmetic of another device, but not its schedule.
    """

    like: Device | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.like, Device | None):
            raise TypeError(f"like must be a device such as Ascend('910B2'), got {self.like!r}")


def _lent(default: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(default)
    def accept(self: Xla, *arguments: Any, **named: Any) -> Any:
        if self.like is None:
            return default(self, *arguments, **named)
        return getattr(self.like, default.__name__)(*arguments, **named)

    return accept


for _name, _default in vars(Device).items():
    if _name.startswith("accept_"):
        setattr(Xla, _name, _lent(_default))
