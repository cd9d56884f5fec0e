"""Cuts a case into blocks along its streamed axes, and computes each from the files."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcube.core.integers import ceil_div, even_piece
from jaxcube.golden.files._storage import RawFile
from jaxcube.golden.writing._tensor import Block, Tensor, padded

type Files = Mapping[str, RawFile]


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`compute(block, *operands)` returns that block of each result.

    `ends` says how far to go along each streamed axis, and `steps` how far at a time. The rest of
    a result stays zero. Blocks are independent, and depend on no count of devices or processes.
    """

    compute: Callable[..., Sequence[Any]]
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    ends: Mapping[str, int]
    steps: Mapping[str, int]
    padding: Mapping[str, int] | None  # the least sizes of an operand's block, beside `steps`

    def __len__(self) -> int:
        return math.prod(ceil_div(self.ends[axis], step) for axis, step in self.steps.items())

    def __getitem__(self, number: int) -> Block:
        block = {}
        for axis, step in reversed([*self.steps.items()]):
            number, turn = divmod(number, ceil_div(self.ends[axis], step))
            block[axis] = range(turn * step, min((turn + 1) * step, self.ends[axis]))
        return block

    def read(self, files: Files, block: Block) -> list[np.ndarray]:
        arrays = [each.read(files[each.path], each.box(block)) for each in self.operands]
        if self.padding is None:
            return arrays
        return [padded(array, shape) for array, shape in zip(arrays, self._shapes, strict=True)]

    @functools.cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        sizes = {a: max(size, self.steps.get(a, 0)) for a, size in (self.padding or {}).items()}
        block = {axis: range(size) for axis, size in {**self.steps, **sizes}.items()}
        return [each.held(tuple(map(len, each.box(block)))).shape for each in self.operands]

    def run(self, files: Files, number: int) -> None:
        """A result may be larger than its block, for operands that were padded."""
        block = self[number]
        arrays = self.compute(block, *self.read(files, block))
        for result, array in zip(self.results, arrays, strict=True):
            box = result.box(block)
            inside = tuple(map(slice, result.held(tuple(map(len, box))).shape))
            result.write(files[result.path], box, np.asarray(array)[inside])


def grain(axis: str, tensors: Iterable[Tensor]) -> int:
    """Blocks along `axis` are a multiple of this, so that each starts on a whole unit."""
    grains = [1]
    for tensor in tensors:
        cut = [
            pair for pair in zip(tensor.axes, tensor.units, strict=True) if axis in pair[0].names
        ]
        try:
            if len(cut) > 1:
                raise ValueError("it has that axis twice")
            grains += [size.grain(axis, tensor.sizes, unit) for size, unit in cut]
        except ValueError as error:
            raise ValueError(f"{tensor.name} cannot be streamed along {axis}: {error}") from None
    return math.lcm(*grains)


def even_step(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal pieces of `total`, so that little is wasted in padding the last."""
    count = ceil_div(max(total, 1), multiple)
    return multiple * even_piece(count, most // multiple)
