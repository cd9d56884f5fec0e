"""How large the values are around an element of a golden.

A float sum errs in proportion to its terms, however small its result. With no inputs at hand, the
neighbours of an element are the only sign of how large those terms were. So the golden is cut into
fixed tiles, and each is fitted with a size for every row, times one for every column, times a
correction for every small block. Zeros are left out, since they are usually padding or a mask.
"""

import functools
import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxcube.core.integers import ceil_div
from jaxcube.golden.files._storage import Elements, bits, quick_divmod, wide

ROUNDOFF = 2.0**-24  # of float32, in which kernels sum
CANCELLATION = 2.0**-15  # the error of a float32 sum that cancels, beside the values around it

_TILE, _WIDEST = 1 << 18, 1 << 13  # elements, and columns
_BLOCK = 8  # rows and columns
_RUN = 16  # rows or columns; a run and the two beside it are a line's neighbours
_FEW = 8  # values, of which all may be small or zero by chance


class Levels:
    """Call it with flat indices that rise."""

    def __init__(self, golden: Elements) -> None:
        self.golden = golden
        rows, columns = golden.layout.matrix
        self.across = ceil_div(columns, _WIDEST)
        self.down = ceil_div(rows, _TILE // ceil_div(columns, self.across))
        self._fit = functools.lru_cache(maxsize=256)(self._fit_tile)

    def __call__(self, index: np.ndarray) -> np.ndarray:
        rows, columns = self.golden.layout.matrix
        levels = np.zeros(index.size)  # which the guard keeps
        row, column = quick_divmod(index[: index.searchsorted(rows * columns)], columns)
        tiles = row * self.down // rows * self.across + column * self.across // columns
        order = np.argsort(tiles, kind="stable")
        edges = np.flatnonzero(np.diff(tiles[order], prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(edges):
            here = slice(start, stop) if self.across == 1 else order[start:stop]
            tile = int(tiles[order[start]])
            (by_row, by_column, by_block), (band, strip) = self._fit(tile), self._extents(tile)
            i, j = row[here] - band.start, column[here] - strip.start
            block = i // _BLOCK * by_block.shape[1] + j // _BLOCK
            levels[here] = by_row.take(i) * by_column.take(j) * by_block.take(block)
        return levels

    def _extents(self, tile: int) -> list[range]:
        """Tiles are of even size, so that none is a sliver."""
        counts = self.down, self.across
        axes = zip(divmod(tile, self.across), self.golden.layout.matrix, counts, strict=True)
        return [range(ceil_div(i * n, of), ceil_div((i + 1) * n, of)) for i, n, of in axes]

    def _fit_tile(self, tile: int) -> tuple[np.ndarray, ...]:
        (rows, columns), pitch = self._extents(tile), self.golden.layout.matrix[1]
        if len(columns) == pitch:
            values = self.golden.elements(rows.start * pitch, rows.stop * pitch)
        else:
            starts = (row * pitch + columns.start for row in rows)
            values = np.stack([self.golden.elements(at, at + len(columns)) for at in starts])
        sizes = _sizes(values).reshape(len(rows), -1)
        by_column, in_column = _upper_quartile(sizes.T * _inverse(sizes.max(axis=1)))
        sizes *= _inverse(by_column)
        by_row, in_row = _upper_quartile(sizes)
        sizes *= _inverse(by_row)[:, None]
        return (
            _made_safe(wide(by_row), in_row, len(columns)),
            _made_safe(wide(by_column), in_column, len(rows)),
            _corrections(sizes),
        )


def _sizes(values: np.ndarray) -> np.ndarray:
    """Magnitudes, with 0 for a NaN or an infinity."""
    if values.itemsize <= 2:  # which a table gives faster than a conversion does
        return _size_table(values.dtype).take(bits(values))
    return _finite(np.abs(wide(values)))


@functools.cache
def _size_table(dtype: np.dtype) -> np.ndarray:
    sizes = _sizes(wide(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)))
    # Quotients of these must not overflow.
    return sizes.astype(np.float32) if sizes.max() < 2**20 else sizes


def _inverse(sizes: np.ndarray) -> np.ndarray:
    return _finite(1 / sizes)


def _finite(sizes: np.ndarray) -> np.ndarray:
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _upper_quartile(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """That of each line's nonzero values, and their number."""
    ordered = np.array(lines, order="C")
    ordered.sort(axis=1)
    counts = np.where(ordered[:, -1] > 0, ordered.shape[1] - (ordered > 0).argmax(axis=1), 0)
    return ordered[np.arange(len(ordered)), -1 - np.maximum(counts - 1, 0) // 4], counts


def _made_safe(own: np.ndarray, counts: np.ndarray, length: int) -> np.ndarray:
    """A line of few values may be small by chance, so it is raised towards its neighbours' size.

    The chance that `n` sums all cancel to a share `r` of their usual size is about `r ** n`.
    """
    nearby = _nearby(own)
    if own.any():  # the neighbours of a sparse line are the nearest that are not zero
        nearby[own > 0] = _nearby(own[own > 0])
    most = own * 1e8 ** (1 / np.maximum(counts, 1))
    most[counts == 0] = np.inf if length < _FEW else 0
    if length < _FEW:  # an activation's tail falls faster still, and keeps its inputs' rounding
        most = np.maximum(most, ROUNDOFF / CANCELLATION * nearby)
    return np.maximum(own, np.minimum(nearby, most))


def _nearby(sizes: np.ndarray) -> np.ndarray:
    """The second largest around each, so that one outlier counts only if little else is there."""
    runs = np.pad(sizes, (_RUN, _RUN + -sizes.size % _RUN))
    near = np.sort(sliding_window_view(runs, 3 * _RUN)[::_RUN])
    return np.where(near[:, -_FEW] > 0, near[:, -2], near[:, -1]).repeat(_RUN)[: sizes.size]


def _corrections(shares: np.ndarray) -> np.ndarray:
    """For each block, the size of its values as a share of what their rows and columns predict."""
    down, across = (ceil_div(size, _BLOCK) for size in shares.shape)
    if min(shares.shape) == 1:  # a vector's prediction is the value itself
        return np.ones((down, across))
    shares = np.pad(shares, [(0, -size % _BLOCK) for size in shares.shape])
    blocks = np.sort(
        shares.reshape(down, _BLOCK, across, -1).swapaxes(1, 2).reshape(down, across, -1)
    )
    own = np.where(blocks[..., -2 * _FEW] > 0, blocks[..., -4], np.maximum(blocks[..., -4], 1))
    # A region of large values may reach into a block by a corner.
    around = sliding_window_view(np.pad(own, 1), (3, 3)).max(axis=(2, 3))
    return np.maximum(own, around / 4)
