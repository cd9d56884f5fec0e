"""What the matmul and the W4A8 case share: operands, and a product in blocks."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.golden._arguments import whole
from jaxcube.golden._case import Files, Input, even_step, padded
from jaxcube.golden._edges import Plant, by_row, special_values, sprinkle, tiny_values
from jaxcube.golden._inputs import Inputs
from jaxcube.golden._random import Distribution, choice, limits, uniform
from jaxcube.golden._storage import Layout, RawFile, is_float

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


def operand_inputs(
    supply: Inputs, a: Operand, b: Operand, bounds: tuple[float, float] | None, room: float
) -> list[Input]:
    """A and B. `room` is the largest sum that the result can hold, once it is scaled."""
    if bounds:
        least, most = limits(b.dtype)  # W4A8's B keeps its own range when A's is wider
        fits = b.dtype == a.dtype or least <= bounds[0] <= bounds[1] <= most
        values = [uniform(a.dtype, *bounds), uniform(b.dtype, *(bounds if fits else (least, most)))]
    elif not is_float(a.dtype):
        values = _integers(a, b, room)
    elif supply.data == "exact":
        values = [exact_values(a, a.dtype, EXACT_DIVISOR), exact_values(a, a.dtype, 1)]
    else:
        # A product of two values within w has a deviation of w^2 / 3. Leave room for eight.
        width = min(2.0 ** math.floor(math.log2(3 * room / (8 * math.sqrt(a.k))) / 2), 1)
        values = [uniform(a.dtype, -width, width)] * 2
    return [
        supply.make(number, each.name, each.path, each.layout(), values[number], _edges(each))
        for number, each in enumerate((a, b))
    ]


EXACT_DIVISOR = 512  # brings the largest exact sum, 2^24, within float16's range


def exact_values(operand: Operand, dtype: np.dtype, divisor: int) -> Distribution:
    """Integers so small that K products and a bias sum to less than 2^24 in any order.

    Zero is left out, since the sign of a sum of zeros does depend on how it is formed.
    """
    significand = 255 if operand.dtype.name == "bfloat16" else 2047
    largest = min(math.isqrt(2**24 // (operand.k + 1)), significand)
    integers = np.setdiff1d(np.arange(-largest, largest + 1), [0])
    return choice((integers / divisor).astype(dtype))


def _integers(a: Operand, b: Operand, room: float) -> list[Distribution]:
    """The widest values for which a sum eight deviations out still fits. A's mean is zero."""
    (_, a_most), (b_least, b_most) = limits(a.dtype), limits(b.dtype)
    for width in range(a_most, 0, -1):
        ranges = (-width, width), (max(-width - 1, b_least), min(width, b_most))
        squares = (np.square(np.arange(low, high + 1)).mean() for low, high in ranges)
        if 8 * math.sqrt(a.k * math.prod(squares)) <= room:
            break
    return [uniform(each.dtype, *bounds) for each, bounds in zip((a, b), ranges, strict=True)]


def _edges(operand: Operand) -> Plant | None:
    dtype = operand.dtype
    if operand.layout().packed:
        return None  # sixteen values are all there anyway
    if not is_float(dtype):
        return sprinkle(special_values(dtype), 3)
    if operand.name == "b":  # a NaN here would spoil a column of every row
        return sprinkle(tiny_values(dtype), 7)
    # 1.5 times an odd significand often lies halfway between two results.
    ties = np.zeros(operand.k, dtype)
    ties[0] = 1.5
    return by_row(dtype, operand.k, ties, False, operand.outer * operand.k_first)


def room_for(out_dtype: np.dtype, scale: float | None) -> float:
    if scale is not None and not 2**-126 <= abs(scale) <= limits(np.dtype("f4"))[1]:
        raise ValueError(
            f"scale must be a finite float32 that is not zero or subnormal, got {scale}"
        )
    return min(limits(out_dtype)[1] / abs(scale or 1), 2**31 - 1)
