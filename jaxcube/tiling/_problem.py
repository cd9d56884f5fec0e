"""What a tiling is for: the facts about a product that the record itself does not hold."""

import dataclasses
from typing import Any

import numpy as np

from jaxcube.core.dtypes import bit_width
from jaxcube.core.integers import FRACTAL
from jaxcube.tiling._chips import CUBE_RATES, HF32_RATE
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._record import CubeTiling

SECTOR = 32  # bytes of one row of a fractal, and the unit of every transfer


def c0(dtype: np.dtype) -> int:
    """Elements in one sector."""
    return 8 * SECTOR // bit_width(dtype)


@dataclasses.dataclass(frozen=True)
class Operand:
    """A or B. Its "free" axis is the one that survives the product: M for A, N for B."""

    name: str  # "A" or "B"
    dtype: np.dtype
    k_is_inner: bool
    format: str
    in_l1: bool

    @property
    def bits(self) -> int:
        return bit_width(self.dtype)

    @property
    def c0(self) -> int:
        return c0(self.dtype)

    @property
    def free_multiple(self) -> int:
        """What L1 pads a block's free axis to."""
        return FRACTAL if self.k_is_inner else max(FRACTAL, self.c0)

    @property
    def offset_multiple(self) -> int:
        """What the kernel rounds a block's offset in an L1 tile up to, along the free axis."""
        return FRACTAL if self.name == "A" and self.k_is_inner else max(FRACTAL, self.c0)

    @property
    def k_multiple(self) -> int:
        """What baseK must be a multiple of."""
        return self.c0 if self.k_is_inner else max(FRACTAL, self.c0)

    def as_stored(self, free: Any, k: Any) -> tuple[Any, Any]:
        """A pair of things about its two axes, as (that of the outer, that of the inner)."""
        return (free, k) if self.k_is_inner else (k, free)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The options of `plan`, `check` and `estimate`, validated; `describe` makes one."""

    platform: PlatformInfo
    cores: int
    a: Operand
    b: Operand
    out_dtype: np.dtype
    bias_dtype: np.dtype
    out_format: str
    out_in_ub: bool
    bias: bool
    per_column_scale: bool
    hf32: bool
    split_k: bool | None
    caller_loops: bool | None
    intrinsics_check: bool
    template: str
    shape: tuple[int, ...] | None

    @property
    def k_multiple(self) -> int:
        return max(self.a.k_multiple, self.b.k_multiple)

    @property
    def cube_rate(self) -> int:
        return HF32_RATE if self.hf32 else CUBE_RATES[self.platform.family][self.a.dtype.name]

    @property
    def out_c0(self) -> int:
        return c0(self.out_dtype)

    @property
    def launched_from_vector_cores(self) -> bool:
        return self.cores > self.platform.cube_cores

    def extents(self, tiling: CubeTiling) -> tuple[int, ...]:
        """The m, n and k to compute: `shape`, or else all that the record says is stored."""
        return self.shape or (tiling.m, tiling.n, min(tiling.ka, tiling.kb))
