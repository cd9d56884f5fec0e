"""Says where a failure's mismatches lie: in a tail, a region, a few cores or a few tiles."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing.diagnosis._evidence import Evidence, Tally
from jaxcube.golden.files._storage import WINDOW, Elements, Layout, bits, wide

_LISTED = 8


def locate(actual: Elements, evidence: Evidence, explained: bool) -> tuple[Fault | None, ...]:
    """An output that is `explained` has a known cause, so none of it is called unwritten."""
    if not evidence.sample.size:
        return ()
    cores = _confined_to_cores(evidence.cores)
    if tail := (None if explained else _unwritten_tail(actual, evidence)) or _wrong_tail(evidence):
        return tail, cores
    region, density = _region(evidence)
    fill = None if explained else _one_value(actual, evidence)
    return fill, region, cores, _confined_to_tiles(evidence, density)


def _one_value(actual: Elements, evidence: Evidence) -> Fault | None:
    values = actual.take(evidence.sample)
    if values.size < 4 or np.unique(bits(values)).size > 1:
        return None
    # Buffers are cleared, or filled with one byte.
    blank = np.unique(values.view(np.uint8)).size == 1 and (values.itemsize > 1 or not values[0])
    text = f"the wrong elements all hold {wide(values)[0]:g}"
    return Fault("fill", text + ", as if they were never written" * bool(blank))


def _region(evidence: Evidence) -> tuple[Fault | None, float]:
    """The positions on each axis that hold all mismatches, and the share that is wrong there."""
    shape, count = evidence.layout.shape, evidence.count - evidence.in_guard
    names = [f"axis {axis} at" for axis in range(len(shape) - 2)] + ["rows", "columns"]
    parts, size = [], math.prod(shape)
    for axis, touched in evidence.touched.items():
        if found := _positions(touched, count, evidence.block_sizes):
            parts.append(f"{names[axis] if len(shape) > 1 else 'elements'} {found[0]}")
            size = size // touched.size * found[1]
    if not parts:
        return None, 0.0
    text = f"mismatches confined to {' and '.join(parts)}; {count} of the {size} there are wrong"
    return Fault("region", text), count / size


def _positions(touched: np.ndarray, count: int, blocks: list[int]) -> tuple[str, int] | None:
    """A range, a repeating pattern or a list, with its size, unless chance would give the same."""
    size, hit = touched.size, np.flatnonzero(touched)
    start, stop = int(hit[0]), int(hit[-1]) + 1
    if hit.size == size:
        return None
    if hit.size < stop - start:
        gaps = np.diff(hit[np.diff(hit, prepend=-2) > 1])[:64].tolist()
        usual = {*blocks, 8, 16, 32, 64, 128, 256}
        for period in sorted({*gaps, math.gcd(*gaps), *usual} - {1}):
            if stop - start <= period:
                break
            low, high = int((hit % period).min()), int((hit % period).max()) + 1
            inside = (size // period) * (high - low) + len(range(low, min(high, size % period)))
            regular = period in usual or stop - start > 2 * period
            if regular and 4 * hit.size >= 3 * inside and _unlikely(inside / size, count, 16):
                span = f"{low}:{high}" if high - low > 1 else str(low)
                end = " (the last)" * (high == period) + " (the first)" * (low == 0)
                return f"{span} of every {period}{end}", inside
    # Where mismatches are few, positions without one say nothing.
    solid = hit.size == stop - start or count < 4 * hit.size
    if not (
        solid and _unlikely((stop - start) / size, count, size if 0 < start < stop < size else 4)
    ):
        runs = [f"{run.start}:{run.stop}" for run in itertools.islice(_runs(hit), _LISTED + 1)]
        confined = _confined(Tally((size, 1), (1, 1), touched[:, None] * (count / hit.size)))
        return (_listing(runs), hit.size) if confined else None
    text = f"{start}:{stop}"
    tails = [each for each in (*blocks, 256, 128, 64, 32, 16, 8) if start == size - size % each]
    if stop == size:
        text += f" (the tail after the last whole block of {tails[0]})" if tails else " (the last)"
    return text, stop - start


def _unlikely(share: float, count: int, tries: int) -> bool:
    """That `count` mismatches all fall within one of `tries` such shares of an axis."""
    return tries * share**count < 0.02


def _unwritten_tail(actual: Elements, evidence: Evidence) -> Fault | None:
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
    if not (start or np.unique(fill.view(np.uint8)).size == 1):  # one value may be a result too
        return None
    if np.mean(evidence.sample >= start) < 0.95 or (size - start < 4 * period and not blank):
        return None
    # The last right values may equal the fill by chance, so prefer the start of a token or a row.
    first = int(evidence.first[0])
    strides = (math.prod(layout.shape[axis:]) for axis in range(1, len(layout.shape)))
    start = next((at for each in strides if (at := first - first % each) >= start), start)
    where = f"from {list(layout.coordinate(start))} on, {size - start} elements"
    return Fault("tail", f"unwritten tail: {where} all hold {wide(fill)[-1]:g}")


def _wrong_tail(evidence: Evidence) -> Fault | None:
    layout, start = evidence.layout, int(evidence.first[0])
    size = math.prod(layout.shape)
    length, wrong = size - start, evidence.count - evidence.in_guard
    if start < max(16, size // 100) or length < 8 or wrong < 0.75 * length:
        return None
    where = list(layout.coordinate(start))
    return Fault("tail", f"wrong tail: all is right up to {where}, and most is wrong from there on")


def _confined_to_cores(cores: Tally | None) -> Fault | None:
    if not cores or not _confined(cores):
        return None
    numbers = np.flatnonzero(cores.counts.T)  # cores are numbered down the rows first
    listed = _listing([str(number) for number in numbers[: _LISTED + 1]])
    if numbers.size > _LISTED >= (spared := np.flatnonzero(cores.counts.T == 0)).size:
        listed = f"all but {_listing([str(number) for number in spared])}"
    return Fault(
        "cores", f"mismatches confined to {numbers.size} of {cores.counts.size} cores: {listed}"
    )


def _confined_to_tiles(evidence: Evidence, region: float) -> Fault | None:
    """In the tiles that are known, unless others fit far better than those and the cores do.

    Tiles are left out if they say less than the region, whose share of mismatches is given.
    """
    tiles, cores = (
        each if each and _confined(each) else None for each in (evidence.tiles, evidence.cores)
    )
    guess = _likeliest_tiles(evidence.map)
    if guess and guess.density > max(
        2 * tiles.density if tiles else 0, cores.density if cores else 0
    ):
        tiles = guess
    if not tiles or tiles.density < region * (1.01 if np.count_nonzero(tiles.counts) > 4 else 1):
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


def _runs(numbers: Iterable[int]) -> Iterator[range]:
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
    return bool((4 * touched <= 3 * blocks or tally.density > 0.9) and log_chance < math.log(1e-4))


def _listing(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED))


def in_words(layout: Layout, count: int) -> str:
    """A distance in the tensor, in the largest unit that it is a multiple of."""
    shape = layout.shape
    if len(shape) > 2 and count % math.prod(shape[1:]) == 0:
        return f"{count // math.prod(shape[1:])} along the first axis"
    unit = "row" if len(shape) > 1 and count % shape[-1] == 0 else "element"
    count //= shape[-1] if unit == "row" else 1
    return f"{count} {unit}{'s' * (count > 1)}"
