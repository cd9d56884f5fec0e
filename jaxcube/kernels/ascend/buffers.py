"""The account of on-chip memory that a schedule keeps while it is traced."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcube.core.dtypes import bit_width
from jaxcube.core.errors import BufferOverflowError
from jaxcube.core.integers import ceil_div
from jaxcube.tiling import PlatformInfo


class Buffers:
    """Bytes by buffer and role. Tiles that take turns in one role cost as much as the largest."""

    def __init__(self) -> None:
        self.roles: dict[str, dict[str, int]] = defaultdict(dict)

    def hold(
        self, buffer: str, role: str, tile: Array, dtype: DTypeLike | None = None, slots: int = 1
    ) -> Array:
        """Charge `slots` copies of `tile`, which the chip stores as `dtype`, and return it."""
        bits = bit_width(np.dtype(dtype)) if dtype else 8 * tile.dtype.itemsize
        size = ceil_div(tile.size * bits, 8) * slots
        if size > self.roles[buffer].get(role, 0):
            self.roles[buffer][role] = size
        return tile

    def used(self, buffer: str) -> int:
        return sum(self.roles[buffer].values())


def capacities(platform: PlatformInfo) -> dict[str, int]:
    """The physical bytes of each buffer of one core."""
    return {
        "L1": platform.l1_size,
        "L0A": platform.l0a_size,
        "L0B": platform.l0b_size,
        "L0C": platform.l0c_size,
        "UB": platform.ub_size,
        "BT": platform.bt_size,
    }


@contextlib.contextmanager
def budget(platform: PlatformInfo) -> Iterator[Buffers]:
    """An empty account, which must fit the chip when the block ends."""
    buffers = Buffers()
    yield buffers
    for buffer, available in capacities(platform).items():
        # The oldest chips have no bias table, and load the bias straight into L0C.
        if buffers.used(buffer) > available and (buffer != "BT" or available):
            detail = ", ".join(f"{role} {size}" for role, size in buffers.roles[buffer].items())
            raise BufferOverflowError(buffer, buffers.used(buffer), available, detail)
