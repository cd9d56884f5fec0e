"""Names the kind of fault behind a failure, when the evidence is plain."""

import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxcube.core.dtypes import bit_width
from jaxcube.core.integers import round_up
from jaxcube.golden._differences import differences, wide
from jaxcube.golden._evidence import Evidence, Tally
from jaxcube.golden._report import Fault
from jaxcube.golden._rules import Rule
from jaxcube.golden._storage import WINDOW, Elements, Layout, RawFile, bits, is_float

_PROBES = 512
_LISTED = 8


def diagnose(rule: Rule, evidence: Evidence) -> list[Fault]:
    faults = []
    if evidence.in_guard:
        text = f"guard overwritten: {evidence.in_guard} of the zeros after the result are not zero"
        faults.append(Fault("overrun", text))
    if not evidence.sample.size:
        return faults
    tail = _unwritten_tail(rule.subject.actual, evidence)
    if not tail and (fault := next(_whole_file_faults(_Probe(rule, evidence.sample)), None)):
        return [fault, *faults]
    tail = tail or _wrong_tail(evidence)
    places = [
        tail,
        _confined_to_cores(evidence.cores),
        None if tail else _confined_to_tiles(evidence),
    ]
    return [fault for fault in places if fault] + faults


def diagnose_size(rule: Rule) -> list[Fault]:
    """A file of the wrong size may be the result in padded NZ form."""
    actual = rule.subject.actual
    if not (isinstance(actual, RawFile) and actual.path.is_file()):
        return []
    for width, padded in _nz_layouts(actual.layout):
        if padded.nbytes == actual.path.stat().st_size:
            probe = _Probe(rule, np.empty(0, np.int64))
            values = _gather(dataclasses.replace(actual, layout=padded), probe.nz_index(width))
            if probe.wrong(values) * 20 <= probe.index.size and probe.golden.any():
                return [_nz_fault(width)]
    return []


class _Probe:
    """A sample of the mismatches and of the whole tensor, on which to try out explanations."""

    def __init__(self, rule: Rule, mismatches: np.ndarray) -> None:
        self.rule, self.layout = rule, rule.subject.actual.layout
        size = math.prod(self.layout.shape)
        self.complete = size <= _PROBES
        spread = np.random.default_rng(0).choice(size, min(size, _PROBES), replace=False)
        self.index = np.union1d(spread, mismatches)
        self.golden = _gather(rule.subject.golden, self.index)

    def read(self, index: np.ndarray) -> np.ndarray:
        return _gather(self.rule.subject.actual, index)

    def wrong(self, values: np.ndarray) -> int:
        found = differences(range(values.size), values, self.golden)
        return int((np.isinf(found.error) | (found.error > self.rule.allowed(found.golden))).sum())

    def nz_index(self, width: int) -> np.ndarray:
        rows, columns = self.layout.shape[-2:]
        matrix, row, column = self._places()
        height = round_up(rows, 16)
        within = (column // width * height + row) * width + column % width
        return matrix * height * round_up(columns, width) + within

    def transposed_index(self) -> np.ndarray:
        rows, columns = self.layout.shape[-2:]
        matrix, row, column = self._places()
        return (matrix * columns + column) * rows + row

    def _places(self) -> tuple[np.ndarray, ...]:
        rows, columns = self.layout.shape[-2:]
        return self.index // (rows * columns), self.index // columns % rows, self.index % columns


def _whole_file_faults(probe: _Probe) -> Iterator[Fault]:
    """Faults that touch every element, and so explain nearly all of the probe."""
    layout, actual = probe.layout, probe.read(probe.index)
    wrong = probe.wrong(actual)
    if wrong < (2 if probe.complete else 8):
        return

    def explains(values: np.ndarray) -> bool:
        # Zeros agree with zeros in any order, which proves nothing.
        return probe.wrong(values) * 20 <= wrong <= 4 * int(np.count_nonzero(bits(values)))

    if (swapped := _with_nibbles_swapped(probe, actual)) is not None and explains(swapped):
        yield Fault("nibbles", "swapped nibbles: the even index belongs in the low four bits")
    if len(layout.shape) > 1 and explains(probe.read(probe.transposed_index())):
        yield Fault("transposed", "transposed result: the last two axes are exchanged")
    for width, padded in _nz_layouts(layout):
        if padded.size == layout.size and explains(probe.read(probe.nz_index(width))):
            yield _nz_fault(width)
    if factor := _constant_factor(probe, wide(actual)):
        yield Fault("factor", f"constant factor: the output is {factor:.6g} times the golden")


def _with_nibbles_swapped(probe: _Probe, actual: np.ndarray) -> np.ndarray | None:
    layout, source = probe.layout, probe.rule.subject.actual
    if layout.packed:
        width = layout.shape[-1]
        row, column = np.divmod(probe.index, width)
        if isinstance(source, RawFile):  # the partner of an odd row's last code is its padding
            width = round_up(width, 2)
            padded = Layout(layout.dtype, (*layout.shape[:-1], width))
            source = dataclasses.replace(source, layout=padded)
        return _gather(source, row * width + np.minimum(column ^ 1, width - 1))
    if is_float(layout.dtype):
        return None
    raw = actual.view(np.uint8)  # packed codes, compared as bytes or words
    return (raw << 4 | raw >> 4).view(layout.dtype)


def _nz_layouts(layout: Layout) -> Iterator[tuple[int, Layout]]:
    """The widths that a fractal may have, each with the padded tensor."""
    if len(layout.shape) > 1 and not layout.guard:
        *batch, rows, columns = layout.shape
        for width in dict.fromkeys((16, 256 // bit_width(layout.dtype))):
            yield (
                width,
                Layout(layout.dtype, (*batch, round_up(rows, 16), round_up(columns, width))),
            )


def _nz_fault(width: int) -> Fault:
    return Fault("nz", f"NZ result: the output is stored in 16x{width} fractals, the golden as ND")


def _constant_factor(probe: _Probe, actual: np.ndarray) -> float | None:
    golden, dtype = wide(probe.golden), probe.layout.dtype
    usable = np.isfinite(actual) & np.isfinite(golden) & (golden != 0)
    actual, golden = actual[usable], golden[usable]
    if np.unique(golden).size < 2:
        return None
    factor = float(np.median(actual / golden))
    rounding = 2 * float(ml_dtypes.finfo(dtype).eps) * np.abs(actual) if is_float(dtype) else 1.0
    if bit_width(dtype) < 8 or dtype == ml_dtypes.float8_e8m0fnu:
        rounding = 0.0  # with so few values, a step either way would fit anything
    slack = rounding + abs(factor) * probe.rule.allowed(golden)
    fits, fits_as_it_is = (np.abs(actual - each * golden) <= slack for each in (factor, 1))
    return factor if fits.mean() >= 0.95 and fits_as_it_is.mean() <= 0.5 else None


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
    if np.mean(evidence.sample >= start) < 0.95 or (size - start < 4 * period and not blank):
        return None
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
    tiles = evidence.tiles
    guess = _likeliest_tiles(evidence.map)
    if not (tiles and _confined(tiles)) or (guess and guess.density > 2 * tiles.density):
        tiles = guess
    if not tiles:
        return None
    touched = np.argwhere(tiles.counts).tolist()
    axes = range(min(len(evidence.layout.shape), 2))
    extents = [
        [tiles.extent(axis, at[axis], at[axis]) for axis in axes] for at in touched[: _LISTED + 1]
    ]
    listed = _listing([f"[{', '.join(f'{e.start}:{e.stop}' for e in each)}]" for each in extents])
    shape = "x".join(str(min(tiles.block[axis], tiles.matrix[axis])) for axis in axes)
    share = f"{len(touched)} of {tiles.counts.size} tiles of {shape}"
    return Fault("tiles", f"mismatches confined to {share}: {listed}")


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
    yield tally
    while tally.counts.shape[axis] > 1:
        yield (tally := tally.doubled(axis))


def _confined(tally: Tally) -> bool:
    """Whether a clear part of the blocks is spared, beyond what chance would do."""
    blocks, touched = tally.counts.size, np.count_nonzero(tally.counts)
    choices = math.lgamma(blocks + 1) - math.lgamma(touched + 1) - math.lgamma(blocks - touched + 1)
    log_chance = choices + tally.counts.sum() * math.log(touched / blocks)
    return bool(4 * touched <= 3 * blocks and log_chance < math.log(1e-4))


def _listing(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED))


def _gather(source: Elements, index: np.ndarray) -> np.ndarray:
    return np.concatenate([source.elements(i, i + 1) for i in index.tolist()])
