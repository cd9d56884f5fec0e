"""Codes and scales to multiply, whose results are well inside the range of float16.

Exact data is small integers, in units of a power of two. The sizes of a sum's terms add up to less
than 2^24 such units, so float32 holds every partial sum, in any order. Edge data is exact data with
some special rows.
"""

import dataclasses
import functools
import math
from functools import partial

import ml_dtypes
import numpy as np

from jaxcube.core.dtypes import INT32, bit_width
from jaxcube.core.integers import ceil_div
from jaxcube.core.quantizer import FP8, Quantizer
from jaxcube.core.scale_word import SCALE_MANTISSA
from jaxcube.golden.builtin._quantizers import levels
from jaxcube.golden.files._storage import is_float, quick_divmod
from jaxcube.golden.writing._inputs import Drawn
from jaxcube.golden.writing.data._edges import KINDS_OF_ROW, Plant
from jaxcube.golden.writing.data._random import choice

_TYPICAL = 256  # a random result, where both scales are at their largest
_UNIT = 2.0**-10  # of the exact scales of the weights
_ROOM = 2**24 - 2**16  # units for the terms of a sum; the rest is for the bias
_FEW = 4  # terms in a short sum, whose result is often a tie
_POWERS = np.array([0.25, 0.5, 1])
_NAN_SCALE, _INFINITE, _ZERO, _LOWEST, _NAN, _HIGHEST = range(1, 7)  # of every 8 rows


@dataclasses.dataclass(frozen=True)
class QuantMatmulData:
    x: Quantizer | np.dtype
    w: Quantizer
    k: int
    data: str

    def values(self, name: str, dtype: np.dtype) -> Drawn:
        """Those of the input `name`."""
        plant: Plant | None = None
        if name in ("x", "w"):
            table = self._codes(self.x if name == "x" else self.w)
            plant = partial(self._plant_codes, name, table) if self._is_exact else None
        elif name in ("x_scale", "w_scale"):
            table = self._token_scales() if name == "x_scale" else self._weight_scales(dtype)
            plant = partial(self._plant_scales, name)
        else:
            table = self._offsets() if name == "w_offset" else self._biases(dtype)
        return Drawn(choice(table.astype(dtype)), always=plant)

    @property
    def _is_exact(self) -> bool:
        return self.data != "random"

    @property
    def _weights_only(self) -> bool:
        return not isinstance(self.x, Quantizer)

    def _codes(self, kind: Quantizer | np.dtype) -> np.ndarray:
        """In rising order. No FP8 code is subnormal."""
        if not isinstance(kind, Quantizer):
            return np.arange(-31.0, 32) if self._is_exact else _either_sign(_between(2**-12, 4))
        if kind.dtype != FP8:
            return levels(kind)
        return np.arange(-16.0, 17) if self._is_exact else _either_sign(_between(2**-6, 448))

    def _offsets(self) -> np.ndarray:
        most = 2 ** (self.w.element.bits - 2)
        if self._is_exact or self._weights_only:
            return _either_sign(np.arange(1.0, most + 1))
        return _either_sign(_between(0.25, most))

    def _token_scales(self) -> np.ndarray:
        return _POWERS if self._is_exact or self.w.is_mx else _between(0.25, 1)

    def _weight_scales(self, dtype: np.dtype) -> np.ndarray:
        if self.w.is_mx:
            return _POWERS * (4 * _UNIT if self._is_exact else self._largest_scale)
        if self._is_exact:
            scales = np.arange(1, self._scale_steps + 1) * _UNIT
        else:
            scales = _between(0.25, 1) * self._largest_scale
        if self._weights_only:  # every weight fits the type, so it need not matter who rounds it
            return _cut(scales, max(ml_dtypes.finfo(dtype).nmant - self.w.element.bits, 0))
        return _cut(scales, SCALE_MANTISSA) if self.x.name != self.w.name else scales

    def _biases(self, dtype: np.dtype) -> np.ndarray:
        """Large enough to be missed, even in bfloat16."""
        if self._is_exact:
            units = min(max(int(self._typical_sum * self._scale_steps) // 4, 16), 2**13)
            sizes = np.arange(units // 4, units) * (1.0 if dtype == INT32 else _UNIT)
        else:
            sizes = _between(1 / 8, 1 / 2) * (self._typical_sum if dtype == INT32 else _TYPICAL)
        return _either_sign(sizes)

    @functools.cached_property
    def _typical_sum(self) -> float:
        """The root mean square of a sum of codes."""
        squares = [np.mean(self._codes(each) ** 2) for each in (self.x, self.w)]
        return math.sqrt(self.k * math.prod(squares))

    @property
    def _largest_scale(self) -> float:
        return 2.0 ** round(math.log2(_TYPICAL / self._typical_sum))

    @functools.cached_property
    def _largest_term(self) -> float:
        """In exact data, without the weights' scale. FP4 has halves, and MX tokens have scales."""
        x, w = (np.abs(self._codes(each)).max() for each in (self.x, self.w))
        halves = 2 ** [self.x.name, self.w.name].count("mxfp4")
        offset = 0 if self.w.symmetric else self._offsets().max()
        return x * (w + offset) * halves * (4 if self.w.is_mx else 1)

    @property
    def _scale_steps(self) -> int:
        """The largest exact scale of the weights, in units of the least."""
        return 4 if self.w.is_mx else int(np.clip(_ROOM / self._largest_term / self.k, 4, 32))

    def _plant_codes(
        self, name: str, table: np.ndarray, values: np.ndarray, index: np.ndarray
    ) -> None:
        row, column = quick_divmod(index, self.k)
        kind = row % KINDS_OF_ROW * (self.data == "edge")
        values[kind == _LOWEST], values[kind == _HIGHEST] = table[0], table[-1]
        if name == "x":  # a row has only as many terms as are exact, and some have very few
            stride = math.ceil(self.k * self._largest_term * self._scale_steps / _ROOM)
            strides = np.where(row % 4 == 3, max(stride, ceil_div(self.k, _FEW)), stride)
            values[(column + row // 2) % strides != 0] = 0
        # With zeros of both signs a sum is +0, whatever value it starts from.
        values[kind == _ZERO] = np.where(column[kind == _ZERO] % 2, -0.0, 0.0)
        if is_float(values.dtype) and bit_width(values.dtype) > 4:
            chosen = column == (self.k - 1 - row) % self.k
            values[chosen & (kind == _NAN)] = np.nan
            # With an offset, a kernel that applies it to the sum would subtract two infinities.
            if self._weights_only and self.w.symmetric:
                values[chosen & (kind == _INFINITE)] = np.inf

    def _plant_scales(self, name: str, values: np.ndarray, index: np.ndarray) -> None:
        quantizer = self.x if name == "x_scale" else self.w
        assert isinstance(quantizer, Quantizer)
        row, unit = quick_divmod(index, math.prod(quantizer.scale_shape(self.k)))
        kind = row % KINDS_OF_ROW * (self.data == "edge")
        values[(kind == _NAN_SCALE) & (unit == 0)] = np.nan
        if quantizer.is_mx:
            values.view(np.uint8)[(unit * quantizer.block >= self.k) | (kind == _ZERO)] = 0
        elif name == "x_scale":
            values[kind == _INFINITE] = np.inf


def _between(low: float, high: float) -> np.ndarray:
    """Even steps, whose length gives the values every bit of float32."""
    return np.linspace(low, high, 1 << 15)


def _either_sign(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([-sizes[::-1], sizes])


def _cut(values: np.ndarray, mantissa: int) -> np.ndarray:
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.floor(fraction * 2 ** (mantissa + 1)), exponent - mantissa - 1)
