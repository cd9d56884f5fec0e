"""A job for `write`: the files of one case, and the steps that fill them."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.golden.files._manifest import Output
from jaxcube.golden.files._storage import Box, Layout, RawFile, spans
from jaxcube.golden.writing._blocks import Blocks, Files
from jaxcube.golden.writing._tensor import Tensor

type Source = Callable[[int, int], np.ndarray]  # the stored units from start to stop

remarks = logging.getLogger("jaxcube.golden")  # what the user should know about a case


@dataclasses.dataclass(frozen=True)
class Input:
    """An input file. Its `source` is in C order, unless it is `as_stored`, in the cube's format."""

    tensor: Tensor
    source: Source
    as_stored: bool = False
    origin: Path | None = None  # the user's file, if it comes from one
    basis: Path | None = None  # the user's tiling file, if this one is made anew from it
    given: bool = False  # whether only the user has these values, and no command can make them
    struct: np.void | None = None  # its first record, for a C header

    @property
    def path(self) -> str:
        return self.tensor.path

    @property
    def layout(self) -> Layout:
        return self.tensor.layout

    def steps(self, chunk_size: int) -> int:
        if not self._in_bands:
            return ceil_div(self.layout.units, self._units(chunk_size))
        *lead, rows, _ = self.tensor.shape
        return math.prod(lead) * ceil_div(rows, self._height(chunk_size))

    def fill(self, file: RawFile, chunk_size: int, number: int) -> None:
        if self._in_bands:
            self.tensor.write(file, *self._band(chunk_size, number))
        else:
            start, units = number * self._units(chunk_size), self._units(chunk_size)
            file.write(start, self.source(start, min(start + units, self.layout.units)))

    def is_in(self, file: RawFile, chunk_size: int) -> bool:
        if not self._in_bands:
            return all(
                file.read(span.start, span.stop).tobytes()
                == self.source(span.start, span.stop).tobytes()
                for span in spans(self.layout.units, chunk_size)
            )
        tensor = dataclasses.replace(self.tensor, as_bytes=True)
        bands = (self._band(chunk_size, number) for number in range(self.steps(chunk_size)))
        return all(tensor.read(file, box).tobytes() == band.tobytes() for box, band in bands)

    @property
    def _in_bands(self) -> bool:
        """A format takes whole rows of fractals at a time."""
        return self.tensor.format != "ND" and not self.as_stored and self.layout.units > 0

    def _units(self, chunk_size: int) -> int:
        return chunk_size // self.layout.unit.itemsize

    def _height(self, chunk_size: int) -> int:
        rows = self._units(chunk_size) // self.tensor.plain.stored_shape[-1]
        return round_up(max(rows, 1), self.tensor.units[-2])

    def _band(self, chunk_size: int, number: int) -> tuple[Box, np.ndarray]:
        (*lead, rows, pitch), height = self.tensor.plain.stored_shape, self._height(chunk_size)
        matrix, turn = divmod(number, ceil_div(rows, height))
        part = range(turn * height, min((turn + 1) * height, rows))
        values = self.source(*((matrix * rows + row) * pitch for row in (part.start, part.stop)))
        place = [range(at, at + 1) for at in np.unravel_index(matrix, lead)]
        box = *place, part, range(self.tensor.shape[-1])
        return box, values.reshape(*map(len, box[:-1]), pitch)


@dataclasses.dataclass(frozen=True)
class Job:
    """`computed` counts the results of each output that could overflow, and `remedy` says what to
    try if they all do. `check` runs once the inputs are written."""

    op: str
    command: str
    options: dict[str, Any]
    inputs: Sequence[Input]
    blocks: Blocks
    outputs: tuple[Output, ...]
    launch: dict[str, int]
    computed: Mapping[str, int]
    remedy: str
    check: Callable[[Blocks, Files], None] | None

    def __post_init__(self) -> None:
        paths = [each.path for each in self.inputs] + self.result_paths
        # Some file systems ignore case, and a file in progress has hyphens for its slashes.
        keys = [path.casefold().replace("/", "-") for path in paths]
        for number, path in enumerate(paths):
            for other, key in zip(paths[:number], keys, strict=False):
                nested = Path(path).is_relative_to(other) or Path(other).is_relative_to(path)
                if nested or key == keys[number]:
                    raise ValueError(f"two files of {self.op} collide: {other} and {path}")

    @property
    def result_paths(self) -> list[str]:
        return [*(each.path for each in self.goldens), *(each.path for each in self.outputs)]

    @property
    def goldens(self) -> Sequence[Tensor]:
        return self.blocks.results
