"""`--data edge`: special values, planted by position so that even a small case has them."""

from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import Layout, is_float, limits, nibbles, pack, quick_divmod
from jaxcube.golden.writing._job import Source

Plant = Callable[[np.ndarray, np.ndarray], None]  # changes a run of values, given their indices
KINDS_OF_ROW = 8


def planted(source: Source, plant: Plant, layout: Layout) -> Source:
    def with_edges(start: int, stop: int) -> np.ndarray:
        values = source(start, stop)
        for at in range(0, values.size, 1 << 16):
            piece = values[at:][: 1 << 16]
            plant(piece, np.arange(start + at, start + at + piece.size))
        return values

    def packed_with_edges(start: int, stop: int) -> np.ndarray:
        halves, width = nibbles(source(start, stop)), layout.shape[-1]
        row, column = quick_divmod(np.arange(2 * start, 2 * stop), 2 * layout.stored_shape[-1])
        values = halves[column < width].view(layout.dtype)
        plant(values, (row * width + column)[column < width])
        halves[column < width] = values.view(np.uint8)
        return pack(halves)

    return packed_with_edges if layout.packed else with_edges


def zeros(dtype: np.dtype) -> np.ndarray:
    return np.array([-0.0, 0.0]).astype(dtype)


def tiny_values(dtype: np.dtype) -> np.ndarray:
    """Both zeros, and the smallest and largest subnormals."""
    info = ml_dtypes.finfo(dtype)
    least, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    return np.array([-0.0, least, 0.0, least - normal, -least, normal - least]).astype(dtype)


def special_values(dtype: np.dtype) -> np.ndarray:
    least, most = limits(dtype)
    if not is_float(dtype):
        return np.array(
            [least, most, 0, 1, least + 1, most - 1, max(-1, least), most // 2 + 1], dtype
        )
    others = np.array([np.nan, np.inf, -np.inf, -np.nan, most, least]).astype(dtype)
    return np.concatenate([tiny_values(dtype), others])


def sprinkle(specials: np.ndarray, every: int, slowdown: int = 1) -> Plant:
    """Elements 1, 1 + every, ... go round `specials`, and stay `slowdown` times on each."""

    def plant(values: np.ndarray, index: np.ndarray) -> None:
        spots = slice((1 - index[0]) % every, None, every)
        turn = index[spots] // every
        values[spots] = _cycled(specials, turn // slowdown + turn * (slowdown > 1))

    return plant


def by_row(
    width: int,
    patterns: Mapping[int, np.ndarray],
    few: np.ndarray,
    huge: bool,
    rows_if_transposed: int = 0,
) -> Plant:
    """Rows of `width` take turns at being special, since one NaN spoils all that its row makes.

    Of every eight rows, those numbered in `patterns` repeat their pattern. Row 1 has one NaN, rows
    2 and 5 one infinity each, and row 6 has `few` in every fifth place. If `huge`, row 7 has one
    value that is finite but too large for the result.
    """
    singles = {1: np.nan, 2: np.inf, 5: -np.inf} | ({7: 60000.0} if huge else {})

    def plant(values: np.ndarray, index: np.ndarray) -> None:
        row, column = quick_divmod(index, width)
        if rows_if_transposed:
            column, row = quick_divmod(index, rows_if_transposed)
        turn, kind = quick_divmod(row, KINDS_OF_ROW)
        fifth = (kind == 6) & (quick_divmod(column, 5)[1] == 1)
        values[fifth] = _cycled(few, column[fifth])
        for each, pattern in patterns.items():
            values[kind == each] = _cycled(pattern, column[kind == each])
        chosen = column == quick_divmod(width - 1 - turn * 7, width)[1]
        for each, value in singles.items():
            values[chosen & (kind == each)] = value

    return plant


def _cycled(pattern: np.ndarray, index: np.ndarray) -> np.ndarray:
    return pattern[quick_divmod(index, pattern.size)[1]]
