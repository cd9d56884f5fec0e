"""Values to quantize, for which every right kernel gives the very same codes.

A division may be a unit in the last place off, which can move a value across a tie. So random data
keeps clear of ties, and exact data, which is full of them, has powers of two for its scales.
A *unit* is the values that share a scale, and the arrays here are `[units, size]`.
"""

import dataclasses
import math

import ml_dtypes
import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.core.quantizer import Element, Quantizer
from jaxcube.golden.builtin._quantizers import levels
from jaxcube.golden.files._storage import Layout, bits, limits, spans, wide
from jaxcube.golden.writing._inputs import Supply
from jaxcube.golden.writing.data._magnitudes import least_typical, require_clear_of_subnormals
from jaxcube.golden.writing.data._random import Distribution, drawn

_RANGE = (-8.0, 8.0)
_LEAST_GAIN = 1 / 8
_MARGIN = 2.0**-20  # of the terms of a code: several times what float32 steps can move it
_BAND = 1 << 16  # values that are worked on at once
_WORDS = Distribution(np.uint32, lambda words: words)
_NAN, _INFINITE, _ZERO, _HUGE, _MINUS_INFINITE, _CONSTANT, _TINY = range(1, 8)  # of every 8 units


@dataclasses.dataclass(frozen=True)
class QuantizeData:
    supply: Supply
    quantizer: Quantizer
    shape: tuple[int, ...]
    dtype: np.dtype
    clip_ratio: float
    bounds: tuple[float, float] | None
    with_nan: bool

    def __post_init__(self) -> None:
        (low, high), (least, most) = self.bounds or _RANGE, limits(self.dtype)
        if self.supply.data != "random" and (self.bounds or self.clip_ratio not in (1, 0.5, 0.25)):
            raise ValueError(
                f"{self.supply.data} data needs scales that are powers of two: leave out range, "
                "and use a clip_ratio of 1, 0.5 or 0.25"
            )
        if not least <= low <= high <= most:
            raise ValueError(f"range must be within {self.dtype}, {least} to {most}")
        if not self.quantizer.symmetric and (self._size == 1 or low == high):
            raise ValueError("an offset needs different values: use a longer row, group or range")
        if not self.supply.allow_subnormal:
            typical = max(-low, high) * _LEAST_GAIN * self.clip_ratio
            require_clear_of_subnormals("x", typical, least_typical(self.dtype), "widen --range")

    @property
    def _size(self) -> int:
        return self.quantizer.block or self.shape[-1]

    def source(self, start: int, stop: int) -> np.ndarray:
        """Whole rows are made, from one word for each value and four for each unit."""
        k, size = self.shape[-1], self._size
        first, last, per_row = start // k, ceil_div(stop, k), ceil_div(k, size)
        units = range(first * per_row, last * per_row)
        words, own = self._words(0, units, size), self._words(1, units, 4)
        make = self._random if self.supply.data == "random" else self._exact
        values = np.empty(words.shape, self.dtype)
        for band in spans(len(units), max(_BAND // size, 1)):
            here = slice(band.start, band.stop)
            values[here] = make(words[here], own[here].T[..., None], np.array(units[here]))
        rows = values.reshape(last - first, -1)[:, :k]  # a last MX block may be short
        return rows.reshape(-1)[start - first * k : stop - first * k]

    def _words(self, number: int, units: range, each: int) -> np.ndarray:
        layout = Layout(np.dtype(np.uint32), (units.stop, each))
        source = drawn(layout, _WORDS, self.supply.seed, number)
        return source(units.start * each, units.stop * each).reshape(-1, each)

    def _stored(self, values: np.ndarray) -> np.ndarray:
        """Rounded to the dtype, where a subnormal becomes the nearest normal value."""
        if not self.supply.allow_subnormal:
            least = float(ml_dtypes.finfo(self.dtype).smallest_normal)
            values = np.where(np.abs(values) < least, np.sign(values) * least, values)
        return values.astype(self.dtype)

    def _random(self, words: np.ndarray, own: np.ndarray, _: np.ndarray) -> np.ndarray:
        """Each unit shrinks the range by a gain of its own, so that neighbouring scales differ."""
        low, high = self.bounds or _RANGE
        centre = min(max(low, 0), high)
        gain = _LEAST_GAIN + (1 - _LEAST_GAIN) * _fraction(own[0])
        x = self._stored(centre + gain * (low - centre + (high - low) * _fraction(words)))
        if not self.quantizer.symmetric:  # the operator loses the value of a constant unit
            x[(x == x[:, :1]).all(axis=1), :2] = self._stored(np.array([low, high], float))
        return x if self.quantizer.is_mx else self._clear_of_ties(wide(x))

    def _clear_of_ties(self, x: np.ndarray) -> np.ndarray:
        """A value that is almost a tie becomes its unit's peak, which leaves the scale as it is."""
        element = self.quantizer.element
        if self.quantizer.symmetric:
            peak = np.abs(x).max(axis=1, keepdims=True)
            z = x / (peak * self.clip_ratio / element.top)
            return np.where(_near_a_tie(z, _MARGIN * np.abs(z), element), peak, x)
        peak, least = x.max(axis=1, keepdims=True), x.min(axis=1, keepdims=True)
        scale = (peak - least) * self.clip_ratio / (element.top - element.lowest)
        offset = element.top - peak * self.clip_ratio / scale
        z, room = x / scale + offset, 2 * _MARGIN * (element.top + np.abs(offset))
        near = _near_a_tie(z, room, element)
        if element.mantissa is not None:  # with two zeros, the sign of a sum that cancels shows
            near |= np.abs(z) < room
        return np.where(near & (x != least), peak, x)

    def _exact(self, words: np.ndarray, own: np.ndarray, number: np.ndarray) -> np.ndarray:
        """Of the values, half are ties, a quarter are next to one, and the rest lie anywhere."""
        how, grid = self.quantizer, levels(self.quantizer)
        kind = number % 8 * (self.supply.data == "edge")
        step, role = (words >> 16) % (grid.size - 1), words % 8
        share = np.where(role < 6, 0.5, (words >> 3 & 4095) / 4096)
        high, low = self._extremes(own[1])
        z = grid[step] + share * np.diff(grid)[step]
        z = np.clip(z if how.symmetric else z - (how.element.top - high), low, high)
        scale = np.ldexp(1.0, self._powers(own[0], kind[:, None]))
        x = self._stored(z * scale)
        beside = (bits(x) + np.where(role == 4, 1, -1)).astype(bits(x).dtype).view(self.dtype)
        x = np.where((role >> 1 == 2) & (x != 0), wide(beside), wide(x))
        x = np.clip(x, low * scale, high * scale)
        # The extremes lie anywhere, so a kernel must search all of a unit.
        size, unit = x.shape[1], np.arange(len(x))[:, None]
        high, low = high * scale / self.clip_ratio, low * scale / self.clip_ratio
        place = own[2] % size
        if how.symmetric:
            x[unit, place] = np.where(own[3] & 1, high, low)
        else:
            x[unit, place], x[unit, (place + 1 + own[3] % (size - 1)) % size] = high, low
        self._plant_edges(x, kind, place[:, 0])
        return self._stored(x)

    def _extremes(self, word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's largest and least value, in units of its scale."""
        element = self.quantizer.element
        if not self.quantizer.symmetric:
            span = element.top - element.lowest
            grain = ceil_div(int(span), 256)  # so that bfloat16 holds both ends
            high = grain * (1.0 + word % int(span / grain - 1))
            return high, high - span
        peaks = [element.top]
        if self.quantizer.is_mx:  # either side of where each rule for the scale takes a step
            power = 2.0 ** math.floor(math.log2(element.top))
            peaks += [element.top, element.top * 65 / 64, power, power * 255 / 128]
        high = np.array(peaks, float)[word % len(peaks)]
        return high, -high

    def _powers(self, word: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """Each unit's scale, as a power of two."""
        how = self.quantizer
        reach = (how.element.top - how.element.lowest) / self.clip_ratio
        huge = ml_dtypes.finfo(self.dtype).maxexp - 1 - math.ceil(math.log2(reach))
        vanishing = how.is_mx and how.scale_rule == "down"  # to the scale byte 0
        tiny = -10 if self.dtype == np.float16 else -127 if vanishing else -100
        usual = (word % 8).astype(int) - 4
        return np.select([kind == _HUGE, kind == _TINY], [huge, tiny], usual)

    def _plant_edges(self, x: np.ndarray, kind: np.ndarray, place: np.ndarray) -> None:
        x[kind == _ZERO] = 0.0
        if self.quantizer.symmetric:
            x[kind == _CONSTANT] = x[kind == _CONSTANT, place[kind == _CONSTANT]][:, None]
        if self.quantizer.symmetric and self.quantizer.name == "fp8":
            # Whether a negative value over an infinite scale keeps its sign is unknown.
            infinite = np.isin(kind, (_INFINITE, _MINUS_INFINITE))
            x[infinite] = np.abs(x[infinite])
        singles = {_INFINITE: np.inf, _MINUS_INFINITE: -np.inf}
        for each, value in (singles | ({_NAN: np.nan} if self.with_nan else {})).items():
            x[kind == each, place[kind == each]] = value


def _near_a_tie(z: np.ndarray, room: np.ndarray, element: Element) -> np.ndarray:
    step: np.ndarray | float = 1.0
    if element.mantissa is not None:
        exponent = np.maximum(np.frexp(z)[1] - 1, element.least_exponent)
        step = np.ldexp(1.0, exponent - element.mantissa)
    return np.abs(z - (np.floor(z / step) + 0.5) * step) < room


def _fraction(words: np.ndarray) -> np.ndarray:
    return (words + 0.5) / 2**32
