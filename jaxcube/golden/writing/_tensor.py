"""A tensor in its file: any block of it, whether it is packed or in one of the cube's formats."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jaxcube.core.dtypes import c0
from jaxcube.core.integers import ceil_div
from jaxcube.golden.files._storage import Box, Layout, RawFile, pack, unpack
from jaxcube.golden.writing._sizes import Size, Sizes
lazy from jaxcube.core.formats import ORDERS, Fractals

type Block = Mapping[str, range]  # the part of each streamed axis that one step handles


@dataclasses.dataclass(frozen=True)
class Tensor:
    """With `as_bytes`, blocks of a four-bit type stay packed."""

    name: str
    path: str
    dtype: np.dtype
    axes: tuple[Size, ...]
    sizes: Sizes
    format: str = "ND"
    as_bytes: bool = False
    guard: int = 0

    def __post_init__(self) -> None:
        if self.format != "ND" and len(self.shape) < 2:
            raise ValueError(f"{self.name} needs two axes or more for the format {self.format}")

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        try:
            return tuple(size(self.sizes) for size in self.axes)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    @functools.cached_property
    def plain(self) -> Layout:
        """The layout in C order. A scalar is stored as one element."""
        return Layout(self.dtype, self.shape or (1,), self.guard)

    @functools.cached_property
    def layout(self) -> Layout:
        if self.format == "ND":
            return self.plain
        return Layout(self.dtype, (*self.shape[:-2], *self._fractals.shape(*self.shape[-2:])))

    @functools.cached_property
    def units(self) -> tuple[int, ...]:
        """For each axis, the multiple at which a block may start: a whole byte or fractal."""
        last = (1 + self.plain.packed,) if self.format == "ND" else self._fractals.view(1, 1)[1::2]
        return ((1,) * len(self.shape) + last)[len(last) :]

    @property
    def _fractals(self) -> Fractals:
        return Fractals(self.format, c0(self.dtype))

    def box(self, block: Block) -> Box:
        if not block:
            return tuple(map(range, self.shape))
        starts = {**self.sizes, **{axis: part.start for axis, part in block.items()}}
        stops = {**self.sizes, **{axis: part.stop for axis, part in block.items()}}
        return tuple(
            range(size(starts), size(stops)) if block.keys() & size.names else range(length)
            for size, length in zip(self.axes, self.shape, strict=True)
        )

    def held(self, shape: tuple[int, ...]) -> Layout:
        """The array that `read` gives and `write` takes for a box of that shape."""
        layout = Layout(self.dtype, shape)
        return Layout(layout.unit, layout.stored_shape) if self.as_bytes and shape else layout

    def read(self, file: RawFile, box: Box) -> np.ndarray:
        shape, stored = tuple(map(len, box)), self._stored(box)
        block = file.read_box(self._in_units(stored))
        if self.as_bytes and self.format == "ND" and shape:
            return block
        if self.plain.packed:
            block = unpack(block, len(stored[-1]), self.dtype)
        if self.format == "ND":
            return block.reshape(shape)
        view = _permuted(block, tuple(map(ORDERS[self.format].index, range(4))))
        *lead, down, height, across, width = view.shape
        block = view.reshape(*lead, down * height, across * width)[..., : shape[-2], : shape[-1]]
        return pack(block) if self.as_bytes and self.plain.packed else np.ascontiguousarray(block)

    def write(self, file: RawFile, box: Box, block: np.ndarray) -> None:
        shape, block = tuple(map(len, box)), np.atleast_1d(block)
        if self.format != "ND":
            if block.dtype != self.dtype:
                block = unpack(block, shape[-1], self.dtype)
            view = self._fractals.view(*shape[-2:])
            block = padded(block, (*shape[:-2], view[0] * view[1], view[2] * view[3]))
            block = _permuted(block.reshape(*shape[:-2], *view), ORDERS[self.format])
        block = block if block.dtype == self.plain.unit else pack(block)
        file.write_box(self._in_units(self._stored(box)), block)

    def _stored(self, box: Box) -> Box:
        """The same elements as a box of `layout`."""
        if self.format == "ND":
            return box or (range(1),)
        height, width = self.units[-2:]
        view = _coarse(box[-2], height), range(height), _coarse(box[-1], width), range(width)
        return (*box[:-2], *(view[axis] for axis in ORDERS[self.format]))

    def _in_units(self, box: Box) -> Box:
        return (*box[:-1], _coarse(box[-1], 1 + self.plain.packed))


def padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` with zero bytes up to `shape`."""
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole


def _coarse(part: range, unit: int) -> range:
    return range(part.start // unit, ceil_div(part.stop, unit))


def _permuted(array: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    lead = array.ndim - len(order)
    return array.transpose(*range(lead), *(lead + axis for axis in order))
