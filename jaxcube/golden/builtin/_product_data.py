"""The values of a product's operands and bias, for each kind of data."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from jaxcube.core.integers import INT32_MAX
from jaxcube.golden.builtin._product import Operand
from jaxcube.golden.files._storage import is_float, limits
from jaxcube.golden.writing._inputs import Drawn, Supply
from jaxcube.golden.writing._job import Source
from jaxcube.golden.writing.data._edges import Plant, by_row, special_values, sprinkle, zeros
from jaxcube.golden.writing.data._exact import (
    FloatProduct,
    integer_pattern,
    patterned,
    unit_exponent,
)
from jaxcube.golden.writing.data._magnitudes import (
    DEVIATIONS,
    Moments,
    Range,
    least_typical,
    require_clear_of_subnormals,
)
from jaxcube.golden.writing.data._random import away_from_zero, uniform


@dataclasses.dataclass(frozen=True)
class ProductData:
    supply: Supply
    a: Operand
    b: Operand
    out: np.dtype
    scale: float | None
    bounds: Range | None
    bias: np.dtype | None = None

    @property
    def values(self) -> dict[str, Drawn]:
        values = {
            each.name: self._operand(number, each) for number, each in enumerate((self.a, self.b))
        }
        if not (self.supply.folder or self.supply.allow_subnormal or self._exact_floats):
            self._require_normal_values()
        return values | {"bias": self._bias(self.bias)} if self.bias else values

    @property
    def remedy(self) -> str:
        if not self.bounds:
            return "use smaller inputs or a smaller scale"
        return "leave out --range, or try --range {},{}".format(*self._default_ranges[0])

    @property
    def _gain(self) -> float:
        return abs(self.scale or 1)

    @property
    def _room(self) -> float:
        """The largest sum that the result can hold, once it is scaled."""
        return min(limits(self.out)[1] / self._gain, INT32_MAX)

    @functools.cached_property
    def _exact_floats(self) -> FloatProduct | None:
        a, b = self.a, self.b
        if self.supply.data != "exact" or not is_float(a.dtype):
            return None
        exponent = unit_exponent(a.dtype, self.out, a.k, self.scale)
        return FloatProduct(a.dtype, a.outer, b.outer, a.k, self.bias == np.float32, exponent)

    @functools.cached_property
    def _ranges(self) -> tuple[Range, Range]:
        if self.bounds is None:
            return self._default_ranges
        least, most = limits(self.b.dtype)  # W4A8's B keeps its own range when A's is wider
        fits = self.b.dtype == self.a.dtype or least <= self.bounds[0] <= self.bounds[1] <= most
        return self.bounds, self.bounds if fits else (least, most)

    @property
    def _default_ranges(self) -> tuple[Range, Range]:
        """The widest ranges, up to 1 for floats, whose extreme sums still fit. A's mean is zero."""
        (_, a_most), (b_least, b_most) = limits(self.a.dtype), limits(self.b.dtype)
        if is_float(self.a.dtype):
            # A sum of K products of values within w has a deviation of w^2 sqrt(K) / 3.
            per_square = math.sqrt(self.a.k) / 3
            fitting = math.floor(math.log2(self._room / (DEVIATIONS * per_square)) / 2)
            least = least_typical(self.out) if is_float(self.out) else 1
            visible = math.ceil(math.log2(least / (self._gain * per_square)) / 2)
            width = min(2.0 ** min(fitting, max(visible, 0)), a_most)
            return (-width, width), (-width, width)
        for width in range(a_most, 0, -1):
            ranges = (-width, width), (max(-width - 1, b_least), min(width, b_most))
            if self._sums(ranges).extreme <= self._room:
                break
        return ranges

    def _sums(self, ranges: tuple[Range, Range], length: int | None = None) -> Moments:
        a, b = (Moments.of_uniform(self.a.dtype, *each) for each in ranges)
        return a.dot(b, length or self.a.k)

    def _require_normal_values(self) -> None:
        dtype, remedy = self.a.dtype, "use a wider --range"
        if is_float(dtype):
            values = Moments.of_uniform(dtype, *self._ranges[0]).typical
            # The operands' own subnormals are replaced, so they need little margin.
            require_clear_of_subnormals("the inputs", values, least_typical(dtype) / 64, remedy)
            products = self._sums(self._ranges, 1).typical
            least = least_typical(np.dtype("f4"))
            require_clear_of_subnormals("the products", products, least, remedy)
        if is_float(self.out):
            results = self._sums(self._ranges).typical * self._gain
            remedy += " or a larger --scale" * (self.scale is not None)
            require_clear_of_subnormals("the results", results, least_typical(self.out), remedy)

    def _operand(self, number: int, operand: Operand) -> Drawn:
        name, dtype, layout = operand.name, operand.dtype, operand.layout
        if floats := self._exact_floats:
            values, pattern = floats.small_values(name), floats.pattern(name)
        else:
            values = uniform(dtype, *self._ranges[number], subnormal=self.supply.allow_subnormal)
            narrowed = self._ranges[0][1] < limits(self.a.dtype)[1] / 16
            pattern = integer_pattern(name, dtype, operand.k, narrowed)
        exact = functools.partial(
            patterned, layout=layout, k_first=operand.k_first, pattern=pattern
        )
        return Drawn(values, _edges(operand), exact)

    def _bias(self, dtype: np.dtype) -> Drawn:
        """About as large as the sums, yet not so large as to cancel them or to overflow."""
        sums = self._sums(self._ranges)
        largest = min(sums.typical / 2, limits(dtype)[1]) or 1
        if not is_float(self.out) or not is_float(dtype):
            largest = max(largest, 2, 4 / self._gain * (not is_float(self.out)))
        if not is_float(dtype):
            largest = min(largest, 2**30)
        crowded = sums.mean and sums.extreme + largest > self._room
        values = away_from_zero(largest, -int(np.sign(sums.mean)) if crowded else 0)
        return Drawn(values, exact=self._exact_bias(dtype, sums))

    def _exact_bias(self, dtype: np.dtype, sums: Moments) -> Callable[[Source], Source]:
        if floats := self._exact_floats:
            return lambda _: floats.bias if dtype.itemsize == 4 else floats.narrow_bias(dtype)
        # The first integer is as wide as the result can hold, unless it would drown all results.
        widest = int(min(0.6 * self._room, self._room - sums.extreme))
        drowns = self.b.outer == 1 and self.out != np.int32

        def widened(source: Source, start: int, stop: int) -> np.ndarray:
            values = source(start, stop)
            if start == 0:
                values[0] = (values[0] if drowns else max(widest, abs(values[0]))) | 1
            return values

        return lambda source: functools.partial(widened, source)


def _edges(operand: Operand) -> Plant | None:
    dtype = operand.dtype
    if operand.layout.packed:
        return None  # sixteen values are all there anyway
    if not is_float(dtype):
        return sprinkle(special_values(dtype), 3)
    if operand.name == "b":  # a NaN here would spoil a column of every row
        return sprinkle(zeros(dtype), 7)
    # 1.5 times an odd significand often lies halfway between two results.
    ties = np.zeros(operand.k, dtype)
    ties[0] = 1.5
    patterns = {0: ties, 3: zeros(dtype)}
    plant = by_row(operand.k, patterns, zeros(dtype), False, operand.outer * operand.k_first)
    return lambda values, index: plant(values, index % operand.layout.size)  # in each of a batch
