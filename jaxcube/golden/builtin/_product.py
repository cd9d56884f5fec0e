"""What the matmul and the W4A8 case share: their operands, blocks and scale."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcube.core.scale_word import SCALE_MANTISSA, pack_scale, unpack_scale
from jaxcube.golden._arguments import (
    real,
    whole,
)
from jaxcube.golden.files._storage import Layout, limits
from jaxcube.golden.writing._blocks import even_step
from jaxcube.golden.writing._job import remarks
lazy from jaxcube.devices import Ascend, Xla
lazy from jaxcube.golden.builtin._devices import VectorScaling

_MAX_K = 2**24 - 1  # a block spans all of K
_WIDER = 4  # operand elements to a byte of the chunk size: a product is fast only in large blocks
_BUCKETS = (64, 256)


def checked_sizes(m: int, n: int, k: int) -> dict[str, int]:
    return {
        "m": whole("m", m, 1, 2**31 - 1),
        "n": whole("n", n, 1, 2**31 - 1),
        "k": whole("k", k, 1, _MAX_K),
    }


@dataclasses.dataclass(frozen=True)
class Operand:
    """A or B: `outer` rows or columns of the result, each from `k` values."""

    name: str
    dtype: np.dtype
    outer: int
    k: int
    k_first: bool

    @property
    def axes(self) -> tuple[str, ...]:
        return ("m" if self.name == "a" else "n", "k")[:: -1 if self.k_first else 1]

    @property
    def layout(self) -> Layout:
        """Of one matrix."""
        return Layout(self.dtype, (self.outer, self.k)[:: -1 if self.k_first else 1])


def product_steps(sizes: Mapping[str, int], chunk_size: int) -> dict[str, int]:
    m, n, k, room = sizes["m"], sizes["n"], sizes["k"], _WIDER * chunk_size
    columns = _piece(n, room // k)
    steps = {"m": _piece(m, room // max(k, 2 * columns)), "n": columns}
    if "batch" not in sizes:
        return steps
    return {
        "batch": even_step(sizes["batch"], room // 8 // max(m, n, k, _BUCKETS[0]) ** 2),
        **steps,
    }


def _piece(total: int, most: int) -> int:
    """All, or an even number, so that every block starts on a whole byte."""
    return total if total <= most else even_step(total, most, multiple=2)


def buckets(sizes: Mapping[str, int]) -> dict[str, int]:
    """A small product is padded to a cube of one of a few sizes, and shares its compilation."""
    longest = max(sizes[axis] for axis in "mnk")
    return next((dict.fromkeys("mnk", size) for size in _BUCKETS if size >= longest), {})


def scaling_device(chip: Ascend, scale: float | None, full_scale: bool) -> Xla:
    """The device that computes the golden. It is remarked on if it changes the scale."""
    if full_scale:
        return VectorScaling(like=chip)
    if scale is not None and (cut := unpack_scale(pack_scale(scale))[0]) != np.float32(scale):
        remarks.info(
            "The scale %s was cut to %s, as the cube keeps %d bits of its mantissa. For a kernel "
            "that scales on the vector core, pass --full-scale.",
            *(scale, float(cut), SCALE_MANTISSA),
        )
    return Xla(like=chip)


def checked_scale(scale: Any) -> float:
    if not 2**-126 <= abs(scale := real("scale", scale)) <= limits(np.dtype("f4"))[1]:
        raise ValueError(
            f"scale must be a finite float32 that is not zero or subnormal, got {scale}"
        )
    return scale
