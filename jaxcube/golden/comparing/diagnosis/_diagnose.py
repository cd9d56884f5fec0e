"""Names the kind of fault behind a failure, when the evidence is plain."""

import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxcube.core.dtypes import bit_width, c0
from jaxcube.core.integers import ceil_div, round_up
from jaxcube.golden.comparing._differences import differences
from jaxcube.golden.comparing._fractals import as_matrix
from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing._sides import recast
from jaxcube.golden.comparing.diagnosis._evidence import Evidence
from jaxcube.golden.comparing.diagnosis._locate import locate, unwritten_tail
from jaxcube.golden.comparing.rules._base import Rule, Subject
from jaxcube.golden.files._storage import InMemory, Layout, RawFile, bits, is_float, wide

_PROBES = 512


def diagnose(rule: Rule, evidence: Evidence) -> list[Fault]:
    faults = []
    if evidence.in_guard:
        text = f"guard overwritten: {evidence.in_guard} of the zeros after the result are not zero"
        faults.append(Fault("overrun", text))
    if not evidence.sample.size:  # no one element is to blame
        rounding = _rounding(rule.subject, rule.sample)
        return [rounding, *faults] if rounding else faults
    tail = unwritten_tail(rule.subject.actual, evidence)
    if not tail and (fault := next(_whole_file_faults(_Probe(rule, evidence.sample)), None)):
        return [fault, *faults]
    found = (_rounding(rule.subject, evidence.sample), *locate(evidence, tail), *faults)
    return [fault for fault in found if fault]


def diagnose_size(rule: Rule) -> list[Fault]:
    """A file of the wrong size may be the result in padded NZ form."""
    actual = rule.subject.actual
    if not (isinstance(actual, RawFile) and actual.path.is_file()):
        return []
    for padded in _nz_layouts(actual.layout):
        if padded.nbytes == actual.path.stat().st_size:
            probe = _Probe(rule, np.empty(0, np.int64))
            values = probe.as_nz(padded)
            if probe.wrong(values) * 20 <= probe.index.size and probe.golden.any():
                return [_nz_fault(padded)]
    return []


class _Probe:
    """A sample of the mismatches and of the whole tensor, on which to try out explanations."""

    def __init__(self, rule: Rule, mismatches: np.ndarray) -> None:
        self.rule, self.layout = rule, rule.subject.actual.layout
        size = math.prod(self.layout.shape)
        self.complete = size <= _PROBES
        spread = np.random.default_rng(0).choice(size, min(size, _PROBES), replace=False)
        self.index = np.union1d(spread, mismatches)
        self.golden = rule.subject.golden.take(self.index)

    def read(self, index: np.ndarray) -> np.ndarray:
        return self.rule.subject.actual.take(index)

    def wrong(self, values: np.ndarray) -> int:
        found = differences(range(values.size), values, self.golden)
        return int(self.rule.beyond_allowed(found).sum())

    def as_nz(self, stored: Layout) -> np.ndarray:
        """The output's values, if it is stored in those fractals."""
        matrices = as_matrix(recast(self.rule.subject.actual, stored), "NZ")
        place = np.unravel_index(self.index, self.layout.shape)
        return matrices.take(np.ravel_multi_index(place, matrices.layout.shape))

    def transposed_index(self) -> np.ndarray:
        rows, columns = self.layout.shape[-2:]
        matrix, row, column = np.unravel_index(self.index, (self.layout.size, rows, columns))
        return (matrix * columns + column) * rows + row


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
    plain = isinstance(probe.rule.subject.actual, RawFile | InMemory)
    for padded in _nz_layouts(layout):
        if padded.size == layout.size and plain and explains(probe.as_nz(padded)):
            yield _nz_fault(padded)
    if factor := _constant_factor(probe, wide(actual)):
        yield Fault("factor", f"constant factor: the output is {factor:.6g} times the golden")
    if is_float(layout.dtype) and explains((1 / wide(actual)).astype(layout.dtype)):
        yield Fault("factor", "reciprocal: the output is 1 over the golden")
    if layout.dtype == ml_dtypes.int4 and explains((bits(actual) ^ 8).view(layout.dtype)):
        yield Fault("offset", "codes stored with an offset of 8: they should be two's complement")


def _with_nibbles_swapped(probe: _Probe, actual: np.ndarray) -> np.ndarray | None:
    layout, source = probe.layout, probe.rule.subject.actual
    if layout.packed:
        width = layout.shape[-1]
        row, column = np.divmod(probe.index, width)
        if isinstance(source, RawFile):  # the partner of an odd row's last code is its padding
            width = round_up(width, 2)
            padded = Layout(layout.dtype, (*layout.shape[:-1], width))
            source = dataclasses.replace(source, layout=padded)
        return source.take(row * width + np.minimum(column ^ 1, width - 1))
    if is_float(layout.dtype):
        return None
    raw = actual.view(np.uint8)  # packed codes, compared as bytes or words
    return (raw << 4 | raw >> 4).view(layout.dtype)


def _nz_layouts(layout: Layout) -> Iterator[Layout]:
    """The tensor in fractals of each width that they may have."""
    if len(layout.shape) > 1 and not layout.guard:
        *batch, rows, columns = layout.shape
        for width in dict.fromkeys((16, c0(layout.dtype))):
            grid = ceil_div(columns, width), ceil_div(rows, 16)
            yield Layout(layout.dtype, (*batch, *grid, 16, width))


def _nz_fault(stored: Layout) -> Fault:
    fractals = f"16x{stored.shape[-1]} fractals"
    return Fault("nz", f"NZ result: the output is stored in {fractals}, the golden as ND")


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


def _rounding(subject: Subject, mismatches: np.ndarray) -> Fault | None:
    """Nearly every mismatch is the golden's neighbour, and on the same side."""
    actual, golden = subject.actual.take(mismatches), subject.golden.take(mismatches)
    if actual.dtype != golden.dtype or mismatches.size < 20:
        return None
    a, g = wide(actual), wide(golden)
    steps = (
        (bits(actual).astype(int) - bits(golden).astype(int)) if is_float(golden.dtype) else a - g
    )
    sides = {
        "nearer to zero": np.abs(a) < np.abs(g),
        "further from zero": np.abs(a) > np.abs(g),
        "too low": a < g,
        "too high": a > g,
    }
    for side, there in sides.items():
        if np.mean(there & (np.abs(steps) == 1)) >= 0.95:
            ties = np.mean(bits(golden) & 1) <= 0.05  # a tie always leaves an even golden
            advice = "ties should go to even" if ties else "round to nearest, and check any scale"
            return Fault("rounding", f"rounding: the wrong values are one step {side}; {advice}")
    return None
