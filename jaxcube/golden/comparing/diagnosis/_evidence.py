"""What a pass remembers of its mismatches, in memory that does not grow with the file."""

import dataclasses
import math
from typing import Self

import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.golden.comparing._differences import thinned
from jaxcube.golden.files._storage import Layout, quick_divmod

_MAP_CELLS = 1 << 18
_LONGEST = 1 << 22


@dataclasses.dataclass(frozen=True)
class Tally:
    """The number of mismatches in each `block` of a matrix."""

    matrix: tuple[int, ...]
    block: tuple[int, ...]
    counts: np.ndarray

    @classmethod
    def empty(cls, matrix: tuple[int, ...], block: tuple[int, ...]) -> Self:
        return cls(matrix, block, np.zeros(_grid(matrix, block), np.int64))

    def add(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Count these mismatches, whose rows rise."""
        top, cells = rows[0] // self.block[0], rows // self.block[0]
        cells -= top
        if self.counts.shape[1] > 1:
            cells *= self.counts.shape[1]
            cells += columns // self.block[1]
        found = np.bincount(cells)
        self.counts[top:].reshape(-1)[: found.size] += found

    def doubled(self, axis: int) -> Tally:
        """The tally of blocks twice as long on `axis`."""
        counts = np.add.reduceat(self.counts, np.arange(0, self.counts.shape[axis], 2), axis)
        return Tally(self.matrix, _doubled(self.block, axis), counts)

    def extent(self, axis: int, number: int) -> range:
        """The rows or columns that a block covers."""
        return range(self.matrix[axis])[number * self.block[axis] :][: self.block[axis]]

    @property
    def density(self) -> float:
        """The share of mismatches within the blocks that have any."""
        heights, widths = (
            np.minimum(block, size - np.arange(0, size, block))
            for size, block in zip(self.matrix, self.block, strict=True)
        )
        return float(self.counts.sum() / (heights @ (self.counts > 0) @ widths))


class Evidence:
    """The first mismatches, an even sample of all, and their number by block, tile and core."""

    def __init__(
        self, layout: Layout, tile: tuple[int, ...] | None, core: tuple[int, ...] | None, show: int
    ) -> None:
        self.layout, self.show = layout, max(show, 1)
        self.count = self.in_guard = 0
        self.first = self.sample = np.empty(0, np.int64)
        self.block_sizes = [min(size, layout.size) for size in (*(tile or ()), *(core or ()))]
        # For each axis that is not too long, the positions at which there is a mismatch.
        self.touched = {
            axis: np.zeros(size, bool) for axis, size in enumerate(layout.shape) if size <= _LONGEST
        }
        if tile and core:
            tile = _within_cores(tile, core, layout.matrix)
        cell: tuple[int, ...] = (1, 1)
        while math.prod(grid := _grid(layout.matrix, cell)) > _MAP_CELLS:
            cell = _doubled(cell, int(grid[1] > grid[0]))
        self.map = Tally.empty(layout.matrix, cell)
        self.tiles, self.cores = (
            Tally.empty(layout.matrix, block)
            if block and math.prod(_grid(layout.matrix, block)) <= _MAP_CELLS
            else None
            for block in (tile, core)
        )

    def add(self, index: np.ndarray) -> None:
        """Take in the next mismatches, by rising flat index."""
        self.count += index.size
        self.first = np.concatenate([self.first, index[: self.show]])[: self.show]
        inside = index[: index.searchsorted(math.prod(self.layout.shape))]
        self.in_guard += index.size - inside.size
        if not inside.size:
            return
        self.sample = thinned(self.sample, inside)
        for axis, touched in self.touched.items():
            if not touched.all():
                along = inside // math.prod(self.layout.shape[axis + 1 :])
                touched[quick_divmod(along, touched.size)[1]] = True
        rows, columns = quick_divmod(inside, self.layout.matrix[1])
        for tally in (self.map, self.tiles, self.cores):
            if tally:
                tally.add(rows, columns)


def _within_cores(
    tile: tuple[int, ...], core: tuple[int, ...], matrix: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Tiles start afresh in each core's share, so they form a grid only if they divide it."""
    tile = tuple(map(min, tile, core, strict=True))
    axes = zip(tile, core, matrix, strict=True)
    return tile if all(share % size == 0 or share >= all_ for size, share, all_ in axes) else None


def _grid(matrix: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(ceil_div, matrix, block, strict=True))


def _doubled(block: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(size * (1 + (each == axis)) for each, size in enumerate(block))
