"""Headerless little-endian files in C order, read and written a piece at a time."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from jaxcube.core.dtypes import bit_width
from jaxcube.core.integers import Ints

type Box = tuple[range, ...]  # a part of each axis

CHUNK_SIZE = 2 << 20  # bytes that one step of writing handles, by default
WINDOW = 1 << 18  # elements that a pass over a file holds at once
_SHORT_GAP = 1 << 14  # bytes that are quicker to read than to skip
_BUFFER = 1 << 12  # bytes; Python's default would read far ahead of each scattered piece


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a file holds: a tensor, then `guard` zeros that show up a kernel's overrun.

    Four-bit types are packed two to a byte, the even index low, and each row is padded on its own.
    A *unit* is what is stored: a byte of those, or one element of any other type.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    guard: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) + self.guard

    @functools.cached_property
    def packed(self) -> bool:
        return bit_width(self.dtype) == 4

    @property
    def unit(self) -> np.dtype:
        return np.dtype(np.uint8) if self.packed else self.dtype

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], (self.shape[-1] + 1) // 2) if self.packed else self.shape

    @property
    def units(self) -> int:
        return math.prod(self.stored_shape) + self.guard

    @property
    def nbytes(self) -> int:
        return self.units * self.unit.itemsize

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns, with the leading axes merged. A vector is one column."""
        columns = self.shape[-1] if len(self.shape) > 1 else 1
        return math.prod(self.shape) // columns, columns

    def nibble(self, index: Ints) -> Ints:
        """Where an element of a packed file lies, in half bytes."""
        return index + index // self.shape[-1] * (self.shape[-1] % 2)

    def coordinate(self, index: int) -> tuple[int, ...]:
        """The coordinate of a flat index. The guard continues the first axis."""
        first, rest = divmod(index, math.prod(self.shape[1:]))
        return first, *map(int, np.unravel_index(rest, self.shape[1:]))

    def __str__(self) -> str:
        text = f"{self.dtype.name} {list(self.shape)}"
        return f"{text} + {self.guard} zeros" if self.guard else text


class Elements(Protocol):
    """A tensor that can be read by flat index."""

    @property
    def layout(self) -> Layout: ...

    def elements(self, start: int, stop: int) -> np.ndarray: ...

    def take(self, index: np.ndarray) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class InMemory:
    array: np.ndarray

    @property
    def layout(self) -> Layout:
        return Layout(self.array.dtype.newbyteorder("="), self.array.shape)

    def elements(self, start: int, stop: int) -> np.ndarray:
        flat = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array.flat
        return np.asarray(flat[start:stop], self.layout.dtype)

    def take(self, index: np.ndarray) -> np.ndarray:
        return np.asarray(self.array.flat[index], self.layout.dtype)


@dataclasses.dataclass(frozen=True)
class RawFile:
    """Every call opens the file anew, so threads and processes can work on it side by side.

    Nothing is memory-mapped: mapped pages would count towards the process's memory.
    """

    path: Path
    layout: Layout
    offset: int = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """Units `start` to `stop`."""
        units = _aligned((1, stop - start), self.layout.unit)
        self._transfer("rb", start, units)
        return units[0]

    def read_all(self) -> np.ndarray:
        return self.read(0, self.layout.units).reshape(self.layout.stored_shape)

    def write(self, start: int, units: np.ndarray) -> None:
        self._transfer("r+b", start, np.ascontiguousarray(units).reshape(1, -1))

    def read_block(self, rows: range, columns: range) -> np.ndarray:
        """A block of units, with the leading axes merged into rows."""
        unit, pitch = self.layout.unit, self.layout.stored_shape[-1]
        block = _aligned((len(rows), len(columns)), unit)
        if not 0 < (pitch - len(columns)) * unit.itemsize <= _SHORT_GAP:
            self._transfer("rb", rows.start * pitch + columns.start, block)
            return block
        for band in spans(len(rows), max(WINDOW // pitch, 1)):
            whole = self.read((rows.start + band.start) * pitch, (rows.start + band.stop) * pitch)
            block[band.start : band.stop] = whole.reshape(-1, pitch)[
                :, columns.start : columns.stop
            ]
        return block

    def read_box(self, box: Box) -> np.ndarray:
        """A part of each axis of `stored_shape`."""
        shape, pitch = tuple(map(len, box)), self.layout.stored_shape[-1]
        if len(box) == 2 and 0 < shape[1] < pitch:
            return self.read_block(*box)
        block = _aligned(shape, self.layout.unit)
        if block.size:
            starts = self._run_starts(box)
            self.read_runs(starts, block.reshape(starts.size, -1))
        return block

    def write_box(self, box: Box, block: np.ndarray) -> None:
        assert (block.dtype, block.shape) == (self.layout.unit, tuple(map(len, box))), self.layout
        if block.size:
            starts = self._run_starts(box)
            self._move("r+b", starts.tolist(), np.ascontiguousarray(block).reshape(starts.size, -1))

    def _run_starts(self, box: Box) -> np.ndarray:
        """Where each unbroken run of the box begins."""
        shape = self.layout.stored_shape
        last = max((axis for axis, part in enumerate(box) if len(part) < shape[axis]), default=0)
        starts = np.zeros(1, np.int64)
        for part, length in zip(box[:last], shape, strict=False):
            starts = np.add.outer(starts * length, np.arange(part.start, part.stop)).reshape(-1)
        return (starts * shape[last] + box[last].start) * math.prod(shape[last + 1 :])

    def read_runs(self, starts: np.ndarray, runs: np.ndarray) -> None:
        """Fill each row of `runs` with the units from its start on."""
        self._move("rb", starts.tolist(), runs)

    def write_block(self, row: int, column: int, block: np.ndarray) -> None:
        start = row * self.layout.stored_shape[-1] + column
        self._transfer("r+b", start, np.ascontiguousarray(block))

    def elements(self, start: int, stop: int) -> np.ndarray:
        """Elements `start` to `stop`, unpacked."""
        if not self.layout.packed or start == stop:
            return self.read(start, stop).view(self.layout.dtype)
        width = self.layout.shape[-1]
        first, last = self.layout.nibble(start), self.layout.nibble(stop - 1)
        codes = nibbles(self.read(first // 2, last // 2 + 1))[first % 2 :][: last - first + 1]
        if width % 2:
            codes = np.delete(codes, slice((width - first) % (width + 1), None, width + 1))
        return codes.view(self.layout.dtype)

    def take(self, index: np.ndarray) -> np.ndarray:
        """A few elements from anywhere, unpacked."""
        layout = self.layout
        if layout.size <= WINDOW:
            return self.elements(0, layout.size)[index]
        units = np.empty(index.size, layout.unit)
        self.read_runs(layout.nibble(index) // 2 if layout.packed else index, units[:, None])
        if not layout.packed:
            return units
        return nibbles(units)[2 * np.arange(index.size) + layout.nibble(index) % 2].view(
            layout.dtype
        )

    def _transfer(self, mode: str, start: int, block: np.ndarray) -> None:
        unit, pitch = self.layout.unit, self.layout.stored_shape[-1]
        assert block.dtype == unit, f"{block.dtype} does not belong in {self.layout}"
        lines = block.reshape(1, -1) if block.shape[1] == pitch else block
        self._move(mode, range(start, start + len(lines) * pitch, pitch), lines)

    def _move(self, mode: str, starts: Iterable[int], lines: np.ndarray) -> None:
        with open(self.path, mode, buffering=_BUFFER) as file:
            move = file.readinto if mode == "rb" else file.write  # type: ignore[attr-defined]
            for start, line in zip(starts, lines.view(np.uint8), strict=True):
                file.seek(self.offset + start * lines.itemsize)
                if move(line) != line.size:
                    raise OSError(f"{self.path} ends early: it changed while it was being read")


def spans(total: int, step: int) -> Iterator[range]:
    """`range(total)` in pieces of `step`."""
    return (range(start, min(start + step, total)) for start in range(0, total, step))


def quick_divmod(a: np.ndarray, b: Any) -> tuple[np.ndarray, np.ndarray]:
    """NumPy's `//` by one number is ten times as fast as its `%` and `divmod`."""
    quotient = a // b
    return quotient, a - quotient * b


def nibbles(packed: np.ndarray) -> np.ndarray:
    """Each half of each byte in a byte of its own, which is how NumPy holds four-bit types."""
    pairs = packed.astype("<u2")
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def unpack(packed: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
    """Packed rows as rows of `width` elements."""
    return nibbles(np.ascontiguousarray(packed)).view(dtype)[..., :width]


def pack(codes: np.ndarray) -> np.ndarray:
    """Rows of a four-bit type, each padded to whole bytes."""
    halves = codes.view(np.uint8) & 15
    packed = halves[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= halves[..., 1::2] << 4
    return packed


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    if dtype.kind == "b":
        return 0, 1
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64)


def bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX on the CPU takes without a copy."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes].view(dtype).reshape(shape)
