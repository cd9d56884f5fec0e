"""The random and the edge data of an input that is declared by its range."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import Layout, is_float, limits, wide
from jaxcube.golden.writing.data._edges import KINDS_OF_ROW, Plant, by_row, sprinkle, tiny_values
from jaxcube.golden.writing.data._random import Distribution, choice, uniform

type Range = tuple[float, float]

_TIES = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 1.0, -1.0)
_SCATTER = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio


def finite_ends(dtype: np.dtype, bounds: Range | None) -> Range:
    """The least and the greatest value of `dtype` within the bounds.

    By default floats lie within 1, and integers within 100, except that small ones take any value.
    """
    least, most = limits(dtype)
    if bounds is None:
        width = 1 if is_float(dtype) else 100 if dtype.itemsize > 1 else math.inf
        bounds = -width, width
    low, high = (
        limit if end != end else min(max(end, least), most)
        for end, limit in zip(bounds, (least, most), strict=True)
    )
    if is_float(dtype):
        ends = np.array([low, high]).astype(dtype)
        inward = np.nextafter(ends, np.array([most, least]).astype(dtype))
        inner = wide(np.where((wide(ends) - [low, high]) * [1, -1] < 0, inward, ends))
        low, high = (inner if inner[0] <= inner[1] else wide(ends)).tolist()
    else:
        low, high = math.ceil(low), math.floor(high)
    if low > high or most < bounds[0] < math.inf or -math.inf < bounds[1] < least:
        raise ValueError(f"{dtype} has no value from {bounds[0]} to {bounds[1]}")
    return low, high


def distribution(dtype: np.dtype, bounds: Range | None, allow_subnormal: bool) -> Distribution:
    if bounds and is_float(dtype) and not math.isfinite(bounds[0]) and _constant(bounds):
        return choice(held(dtype, bounds[:1]))
    low, high = finite_ends(dtype, bounds)
    if low == high:
        return choice(np.array([low]).astype(dtype))
    # A range that ends among the subnormals asks for them. Narrower floats are mere codes.
    asked = dtype.itemsize == 1 or any(0 < abs(end) < _least_normal(dtype) for end in (low, high))
    return uniform(dtype, low, high, subnormal=allow_subnormal or asked)


def held(dtype: np.dtype, values: Sequence[float]) -> np.ndarray:
    """`values` as `dtype`, which may round a float but must otherwise hold each one."""
    least, most = limits(dtype)
    for value in values:
        if is_float(dtype) and not math.isfinite(value):
            fits = np.array_equal(wide(np.array(value).astype(dtype)), value, equal_nan=True)
        elif is_float(dtype):  # the largest value is often written rounded up
            fits = least - abs(least) * 2**-12 <= value <= most * (1 + 2**-12)
        else:
            fits = least <= value <= most and value % 1 == 0
        if not fits:
            raise ValueError(f"{dtype} cannot hold {value}")
    if is_float(dtype):
        return np.array(
            [min(max(v, least), most) if math.isfinite(v) else v for v in values], dtype
        )
    return np.array([int(value) for value in values], dtype)


def included(
    layout: Layout, bounds: Range | None, values: Sequence[float], number: int
) -> Plant | None:
    """Puts `values` in scattered places, and so too an end that is infinite or NaN."""
    dtype, size = layout.dtype, layout.size
    wanted = held(dtype, list(dict.fromkeys(values)))
    if wanted.size > size > 0:
        raise ValueError(f"its {size} elements cannot include {wanted.size} values")
    if bounds and is_float(dtype):
        ends = np.array([end for end in bounds if not math.isfinite(end)]).astype(dtype)
        wanted = np.concatenate([wanted, ends])[:size]
    gap = size // max(wanted.size, 1)
    places = np.array(
        [
            turn * gap + ((number + turn + 1) * _SCATTER >> 8) % max(gap, 1)
            for turn in range(wanted.size)
        ]
    )

    def plant(piece: np.ndarray, index: np.ndarray) -> None:
        if (here := np.flatnonzero((index[0] <= places) & (places <= index[-1]))).size:
            piece[places[here] - index[0]] = wanted[here]

    return plant if wanted.size else None


def edges(
    layout: Layout, bounds: Range | None, number: int, non_finite: bool, allow_subnormal: bool
) -> Plant | None:
    """The ends of the range, and the zeros, ones and ties within it; NaN and infinity if asked."""
    dtype = layout.dtype
    if bounds and _constant(bounds):
        return None
    low, high = finite_ends(dtype, bounds if bounds or is_float(dtype) else limits(dtype))

    def within(*values: float) -> np.ndarray:
        return np.array([each for each in values if low <= each <= high] or [low], dtype)

    if not is_float(dtype):
        return sprinkle(within(low, high, 0, 1, -1, low + 1, high - 1), 3)
    zeros = within(*(wide(tiny_values(dtype)) if allow_subnormal else (-0.0, 0.0)))
    ends, ties = within(low, high), within(high, *_TIES)
    others = np.array([np.nan, np.inf, -np.inf][: 3 * non_finite]).astype(dtype)
    rows, width = layout.matrix
    if not non_finite or width == 1 or rows < 3:
        return sprinkle(np.concatenate([others, zeros, ends, ties]), 3 + 2 * (number % 4))
    plant = by_row(width, {0: ties, 3: zeros, 4: ends}, zeros, huge=False)
    # Each input has its NaN in the same rows, so that others stay finite, but in another column.
    return lambda values, index: plant(values, index + number * KINDS_OF_ROW * width)


def _constant(bounds: Range) -> bool:
    return bounds[0] == bounds[1] or all(end != end for end in bounds)


def _least_normal(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal) if is_float(dtype) else 0.0
