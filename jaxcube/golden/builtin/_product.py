"""What the matmul and the W4A8 case share: operands, and a product in blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.core.scale_word import SCALE_MANTISSA, pack_scale, unpack_scale
from jaxcube.devices import Ascend, Xla
from jaxcube.golden._arguments import real, whole
from jaxcube.golden.files._storage import Layout, RawFile
from jaxcube.golden.writing._case import Files, Input, even_step, padded, remarks
from jaxcube.golden.writing.data._random import limits
from jaxcube.kernels.matmul import Columns, Matmul

_MAX_K = 2**24 - 1  # a block spans all of K
_WIDER = 4  # operand elements to a byte of the chunk size: a product is fast only in large blocks


def checked_sizes(m: int, n: int, k: int) -> tuple[int, int, int]:
    return whole("m", m, 1, 2**31 - 1), whole("n", n, 1, 2**31 - 1), whole("k", k, 1, _MAX_K)


@dataclasses.dataclass(frozen=True)
class Operand:
    """A or B: `outer` rows or columns of the result, each from `k` values."""

    name: str
    path: str
    dtype: np.dtype
    outer: int
    k: int
    k_first: bool

    def layout(self, outer: int | None = None) -> Layout:
        shape = (outer or self.outer, self.k)
        return Layout(self.dtype, shape[::-1] if self.k_first else shape)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.layout().stored_shape, self.layout().unit)

    def read(self, file: RawFile, start: int, size: int) -> np.ndarray:
        """The stored block for `size` rows or columns of the result, from an even `start`."""
        stop, (_, pitch) = min(start + size, self.outer), file.layout.stored_shape
        if not self.k_first:
            block = file.read_block(range(start, stop), range(pitch))
        else:
            per_unit = 1 + file.layout.packed
            block = file.read_block(
                range(self.k), range(start // per_unit, ceil_div(stop, per_unit))
            )
        return padded(block, self.layout(size).stored_shape)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The result in blocks of `rows` by `columns`."""

    a: Operand
    b: Operand
    chunk_size: int

    @property
    def columns(self) -> int:
        return _piece(self.b.outer, _WIDER * self.chunk_size // self.b.k)

    @property
    def rows(self) -> int:
        return _piece(self.a.outer, _WIDER * self.chunk_size // max(self.a.k, 2 * self.columns))

    @property
    def count(self) -> int:
        return ceil_div(self.a.outer, self.rows) * ceil_div(self.b.outer, self.columns)

    def step(
        self,
        goldens: Sequence[str],
        product: Callable[..., Sequence[Any]],
        biases: Sequence[Input] = (),
    ) -> Callable[[Files, int], None]:
        """The step that stores `product(a, b)`, or `product(a, b, bias)`, of one block."""
        a, b, rows, columns = self.a, self.b, self.rows, self.columns

        def step(files: Files, number: int) -> None:
            down, across = divmod(number, ceil_div(b.outer, columns))
            row, column = down * rows, across * columns
            operands = [a.read(files[a.path], row, rows), b.read(files[b.path], column, columns)]
            for bias in biases:
                part = files[bias.path].read(column, min(column + columns, b.outer))
                operands.append(padded(part, (columns,)))
            for path, block in zip(goldens, product(*operands), strict=True):
                inside = np.asarray(block)[: a.outer - row, : b.outer - column]
                files[path].write_block(row, column, inside)

        return step


def _piece(total: int, most: int) -> int:
    """All, or an even number, so that every block starts on a whole byte."""
    return total if total <= most else 2 * even_step(ceil_div(total, 2), most // 2)


@dataclasses.dataclass(frozen=True)
class VectorScaling(Xla):
    """A kernel that scales its sums on the vector core, which uses every bit of the scale."""

    def accept_matmul(self, call: Matmul, columns: Columns) -> Matmul:
        return dataclasses.replace(super().accept_matmul(call, columns), cuts_scale=False)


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
