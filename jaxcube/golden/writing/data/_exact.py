"""`--data exact`: every float32 sum is exact in any order, yet needs every bit of each operand.

Most values are small integers times a power of two. They alone would survive a kernel that
narrows an operand, so each sum also has a few *wide* terms, whose last mantissa bit is set. The
wide terms cancel each other, so that a lost bit is not hidden when the result is rounded.
"""

import dataclasses
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import Layout, is_float, nibbles
from jaxcube.golden.writing._job import Source
from jaxcube.golden.writing.data._random import Distribution, choice, limits

# Changes a run of an operand's values, given each one's row or column of the result and its k.
Pattern = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

_SMALL_SUM = 2**21  # bounds the absolute sum of the small terms, in units
_WIDE = 2.0**11  # the size of both factors of a wide term, in units


@dataclasses.dataclass(frozen=True)
class FloatProduct:
    """Exact operands for an `m` by `n` by `k` product whose terms are multiples of `2**exponent`.

    At k = 0 A is wide, and at k = 1 B is. Both terms lie between 1.25 and 1.375 times 2^22 units.
    The bias cancels them, or if there is none, the term at k = 2. In float32 the two wide terms
    end in half a unit, so a partial sum that holds just one of them must stay below 2^23, and any
    other below 2^24; the bound on the small terms ensures both.

    The first column, or else the first row, has no small terms. Its results are only a few units,
    so the last bit of a float32 shows even in bfloat16.
    """

    dtype: np.dtype
    m: int
    n: int
    k: int
    has_bias: bool
    exponent: int

    @property
    def _reserved(self) -> int:
        return min(self.k, 2 if self.has_bias else 3)

    @property
    def _ulp(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).eps)

    def _unit(self, name: str) -> float:
        return 2.0 ** ((self.exponent + (name == "a")) // 2)

    def small_values(self, name: str) -> Distribution:
        """Zero is left out, since the sign of a sum of zeros depends on how it is formed."""
        largest = largest_small_value(self.dtype, self.k)
        integers = np.setdiff1d(np.arange(-largest, largest + 1), [0])
        return choice((integers * self._unit(name)).astype(self.dtype))

    def pattern(self, name: str) -> Pattern:
        quiet = name == ("b" if self.n > 1 else "a" if self.m > 1 else None)
        wide_terms = self._wide_in_a if name == "a" else self._wide_in_b
        period = -(-self.k // _SMALL_SUM)

        def plant(values: np.ndarray, outer: np.ndarray, k: np.ndarray) -> None:
            if quiet:
                values[outer == 0] = 0
            if name == "a" and period > 1:  # so long a sum has room for only some of its terms
                values[(outer + k) % period != 0] = 0
            spots = np.flatnonzero(k < self._reserved)
            values[spots] = wide_terms(outer[spots], k[spots]) * _WIDE * self._unit(name)

        return plant

    def bias(self, start: int, stop: int) -> np.ndarray:
        column = np.arange(start, stop)
        k = np.arange(min(self.k, 2))
        total = float(self._wide_in_a(k * 0, k) @ self._wide_in_b(k * 0, k))
        ulp = float(np.spacing(np.float32(total)))
        # An odd number of last places short of the wide terms: few in the first column.
        short = np.where((column == 0) & (self.m * self.n > 1), 1, _scattered(column, 11) + 1025)
        steps = total // (2 * ulp) * 2 - (short | 1) + 2 * self._variety(column, 18)
        values = -_column_sign(column) * steps * ulp * _WIDE**2 * 2.0**self.exponent
        return values.astype(np.float32)

    def narrow_bias(self, dtype: np.dtype) -> Source:
        """A 16-bit bias cannot cancel the wide terms, so it is an odd number of units instead."""
        bits = ml_dtypes.finfo(dtype).nmant

        def source(start: int, stop: int) -> np.ndarray:
            column = np.arange(start, stop)
            units = (_scattered(column, bits) | 1 << bits | 1) * _column_sign(column)
            return (units * 2.0**self.exponent).astype(dtype)

        return source

    def _wide_in_a(self, row: np.ndarray, k: np.ndarray) -> np.ndarray:
        return np.choose(k, [self._significand(row), 1, -2])

    def _wide_in_b(self, column: np.ndarray, k: np.ndarray) -> np.ndarray:
        # With a single term, B can be wide only if the product of two significands fits float32.
        first = self._significand(column) if self.k == 1 and self.dtype.itemsize == 2 else 1
        # Only the first column cancels to the last bits. Elsewhere a narrowed kernel would
        # narrow the cancelling term alike, and so hide most of its error.
        closely = (column == 0) & (self.m * self.n > 1)
        last = np.where(closely, self._significand(np.zeros(1, int)) - self._ulp, 1.25)
        return np.choose(k, [first, self._significand(column), last]) * _column_sign(column)

    def _significand(self, outer: np.ndarray) -> np.ndarray:
        """Just above 1.25, and odd. In float32 it stays odd when rounded to either HF32."""
        bits = ml_dtypes.finfo(self.dtype).nmant
        steps = (0x1555 if bits == 23 else 0) ^ self._variety(outer, bits - 3) | 1
        return 1.25 + steps * self._ulp

    def _variety(self, outer: np.ndarray, bits: int) -> np.ndarray:
        """Sets the middle bits in every fourth row or column, or in all if nothing else varies."""
        chosen = outer > 0 if self.k == self._reserved else outer % 4 == 3
        return _scattered(outer, bits) * chosen


def largest_small_value(dtype: np.dtype, k: int) -> int:
    return max(min(math.isqrt(_SMALL_SUM // k), 2 ** (ml_dtypes.finfo(dtype).nmant + 1) - 1), 1)


def unit_exponent(dtype: np.dtype, out: np.dtype, k: int, scale: float | None) -> int:
    """The power of two that makes the scaled results fill `out`, and keeps them normal."""
    unit = 2.0**-9  # brings the largest exact sum, 2^24 units, within float16's range
    if not is_float(out):
        unit = 32 / (largest_small_value(dtype, k) ** 2 / 3 * math.sqrt(k))
    low, high = (-28, 6) if dtype == np.float16 else (-100, 100)  # for normal, finite operands
    return min(max(math.floor(math.log2(unit / abs(scale or 1))), low), high)


def _column_sign(column: np.ndarray) -> np.ndarray:
    return np.where(column % 3 == 1, -1, 1)


def _scattered(index: np.ndarray, bits: int) -> np.ndarray:
    """A number of `bits` bits for each index, by Fibonacci hashing."""
    return index * 0x9E3779B9 % 2**32 >> 32 - bits


def integer_pattern(name: str, dtype: np.dtype, length: int, narrowed: bool) -> Pattern:
    """The dtype's largest value times 1, in the first result: A's at k = 0, and B's at k = 1.

    If the other values are `narrowed` to fit the result, they are kept out of its products.
    """
    own = int(name == "b" and length > 1)
    narrowed &= length > 2

    def plant(values: np.ndarray, outer: np.ndarray, k: np.ndarray) -> None:
        if narrowed:
            values[k == 1 - own] = 0
        values[(outer == 0) & (k == 1 - own)] = 1
        values[(outer == 0) & (k == own)] = limits(dtype)[1]

    return plant


def patterned(source: Source, layout: Layout, k_first: bool, pattern: Pattern) -> Source:
    """The matrix of `source`, after `pattern` has changed it."""
    per_unit = 1 + layout.packed
    pitch = layout.stored_shape[-1] * per_unit

    def changed(start: int, stop: int) -> np.ndarray:
        units = source(start, stop)
        values = nibbles(units) if layout.packed else units
        for at in range(0, values.size, 1 << 16):
            piece = values[at:][: 1 << 16]
            row, column = np.divmod(start * per_unit + at + np.arange(piece.size), pitch)
            row %= layout.shape[-2]  # each matrix of a batch has the same pattern
            pattern(piece, *((column, row) if k_first else (row, column)))
            piece[column == layout.shape[-1]] = 0  # the padding of a packed row
        return values[::2] | values[1::2] << 4 if layout.packed else values

    return changed


def widen_tokens(x: np.ndarray, has_p2: bool) -> None:
    """Put wide values into FlatQuant's tokens, whose small values are multiples of 1/64.

    A wide value stands beside its even neighbour, and the two meet opposite values of the other
    operand, so only the last bit is left of their products. A token with no room for such pairs
    has its wide value alone.
    """
    _, m, n = x.shape
    if has_p2 and n >= 4:
        x[:, 0, :2] = _wide_pair(x.dtype, 1 / 2) * _signs(x[:, 0, :1])
        x[:, :, 3] = -x[:, :, 2]
    elif not has_p2 and m >= 4:
        x[:, 2:4] = _wide_pair(x.dtype, 1 / 2)[:, None] * _signs(x[:, 2:3])
    else:
        x[::4, 0, :2] = _wide_pair(x.dtype, 1 / 64)[0], 0
    x[:, 1:2] = -x[:, :1]


def widen_left(p1: np.ndarray, has_p2: bool) -> None:
    """The first row becomes a wide pair, which meets the opposite rows 0 and 1 of each token."""
    if (m := p1.shape[-1]) == 1:
        p1 *= 1 + ml_dtypes.finfo(p1.dtype).eps
        return
    if not has_p2 and m >= 4:
        p1[:, :, 3] = -p1[:, :, 2]
    p1[:, 0] = 0
    p1[:, 0, :2] = _wide_pair(p1.dtype, 2 ** (m.bit_length() // 4))
    p1[:, 1, :2] = 1, -1


def widen_right(p2: np.ndarray) -> None:
    if p2.shape[-1] < 4:
        p2[:, 0, 0] = _wide_pair(p2.dtype, 1 / 64)[0]
        return
    p2[:, 0, 0] = 33 / 64
    p2[:, 1] = -p2[:, 0]
    p2[:, 2:4, 0] = _wide_pair(p2.dtype, 1 / 2)


def _wide_pair(dtype: np.dtype, last_bit: float) -> np.ndarray:
    even = last_bit / float(ml_dtypes.finfo(dtype).eps)
    return np.array([even + last_bit, even])


def _signs(values: np.ndarray) -> np.ndarray:
    return np.where(values < 0, -1, 1)


def by_matrix(
    source: Source, shape: tuple[int, ...], change: Callable[[np.ndarray], None]
) -> Source:
    """The matrices of `source`, after `change` has seen each one whole."""
    size = math.prod(shape)

    def changed(start: int, stop: int) -> np.ndarray:
        values = source(start - start % size, stop + -stop % size)
        change(values.reshape(-1, *shape))
        return values[start % size :][: stop - start]

    return changed
