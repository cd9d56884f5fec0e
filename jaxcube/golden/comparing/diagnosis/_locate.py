"""Says where a failure's mismatches lie: in a tail, on a few cores, or in a few tiles."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing.diagnosis._evidence import Evidence, Tally
from jaxcube.golden.files._storage import WINDOW, Elements, bits, wide

_LISTED = 8


def locate(evidence: Evidence, unwritten: Fault | None) -> tuple[Fault | None, ...]:
    tail = unwritten or _wrong_tail(evidence)
    return tail, _confined_to_cores(evidence.cores), None if tail else _confined_to_tiles(evidence)


def unwritten_tail(actual: Elements, evidence: Evidence) -> Fault | None:
    """The file ends in one repeated value, and the mismatches lie there."""
    layout = evidence.layout
    start = size = math.prod(layout.shape)
    period = min(2 if layout.packed else 1, size)
    fill = actual.elements(size - period, size)
    while start > 0:
        window = bits(actual.elements(max(start - WINDOW, 0), start))[::-1]
        other = window != np.tile(bits(fill)[::-1], window.size // period + 1)[: window.size]
        if other.any():
            start -= int(other.argmax())
            break
        start -= window.size
    blank = not bits(fill).any()
    if np.mean(evidence.sample >= start) < 0.95 or (size - start < 4 * period and not blank):
        return None
    # The last right values may equal the fill by chance, so prefer the start of a token or a row.
    first = int(evidence.first[0])
    strides = (math.prod(layout.shape[axis:]) for axis in range(1, len(layout.shape)))
    start = next((at for each in strides if (at := first - first % each) >= start), start)
    where = f"from {list(layout.coordinate(start))} on, {size - start} elements"
    return Fault("tail", f"unwritten tail: {where} all hold {wide(fill)[-1]:g}")


def _wrong_tail(evidence: Evidence) -> Fault | None:
    """Memory that was never written may hold anything."""
    layout, start = evidence.layout, int(evidence.first[0])
    size = math.prod(layout.shape)
    length, wrong = size - start, evidence.count - evidence.in_guard
    if start < max(16, size // 100) or length < 8 or wrong < 0.75 * length:
        return None
    where = list(layout.coordinate(start))
    return Fault("tail", f"wrong tail, perhaps unwritten: all is right up to {where}, and then not")


def _confined_to_cores(cores: Tally | None) -> Fault | None:
    if not cores or not _confined(cores):
        return None
    numbers = np.flatnonzero(cores.counts.T)  # cores are numbered down the rows first
    listed = _listing([str(number) for number in numbers[: _LISTED + 1]])
    return Fault(
        "cores", f"mismatches confined to {numbers.size} of {cores.counts.size} cores: {listed}"
    )


def _confined_to_tiles(evidence: Evidence) -> Fault | None:
    """In the tiles that are known, unless others fit far better than those and the cores do."""
    tiles, cores = (
        each if each and _confined(each) else None for each in (evidence.tiles, evidence.cores)
    )
    guess = _likeliest_tiles(evidence.map)
    if guess and guess.density > max(
        2 * tiles.density if tiles else 0, cores.density if cores else 0
    ):
        tiles = guess
    if not tiles:
        return None
    shape, touched = evidence.layout.shape, np.argwhere(tiles.counts).tolist()
    share = f"{len(touched)} of {tiles.counts.size}"
    if tiles.counts.shape == (shape[0], 1):  # a tile is a token or a row
        listed = _listing(
            [f"[{run.start}:{run.stop}]" for run in _runs([row for row, _ in touched])]
        )
        return Fault("tiles", f"mismatches confined to {share} along the first axis: {listed}")
    axes = range(min(len(shape), 2))
    extents = [[tiles.extent(axis, at[axis]) for axis in axes] for at in touched[: _LISTED + 1]]
    listed = _listing([f"[{', '.join(f'{e.start}:{e.stop}' for e in each)}]" for each in extents])
    size = "x".join(str(min(tiles.block[axis], tiles.matrix[axis])) for axis in axes)
    return Fault("tiles", f"mismatches confined to {share} tiles of {size}: {listed}")


def _runs(numbers: list[int]) -> Iterator[range]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield range(members[0], members[-1] + 1)


def _likeliest_tiles(fine: Tally) -> Tally | None:
    """The largest power-of-two tile that the mismatches fill about as well as any."""
    candidates = [
        (tally.density, tally)
        for tall in _ever_coarser(fine, 0)
        for tally in _ever_coarser(tall, 1)
        if math.prod(tally.block) >= 16 and _confined(tally)
    ]
    needed = max(0.25, 0.8 * max((density for density, _ in candidates), default=0))
    fitting = (tally for density, tally in candidates if density >= needed)
    return max(fitting, key=lambda tally: math.prod(tally.block), default=None)


def _ever_coarser(tally: Tally, axis: int) -> Iterator[Tally]:
    while not tally.counts.all():  # and then no coarser tile is spared either
        yield tally
        if tally.counts.shape[axis] == 1:
            return
        tally = tally.doubled(axis)


def _confined(tally: Tally) -> bool:
    """Whether a clear part of the blocks is spared, beyond what chance would do."""
    blocks, touched = tally.counts.size, np.count_nonzero(tally.counts)
    choices = math.lgamma(blocks + 1) - math.lgamma(touched + 1) - math.lgamma(blocks - touched + 1)
    log_chance = choices + tally.counts.sum() * math.log(touched / blocks)
    return bool(4 * touched <= 3 * blocks and log_chance < math.log(1e-4))


def _listing(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED))
