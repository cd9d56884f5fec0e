"""What the rules `matmul` and `codes` mean for a float matmul whose inputs are at hand.

A right result is the rounding of a value near the exact sum. How near follows from the element's
own terms, so this holds for rows of any size and for sums that cancel.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors, thinned
from jaxcube.golden.comparing.rules._base import Rule, Subject
from jaxcube.golden.comparing.rules._bias import Bias
from jaxcube.golden.comparing.rules._levels import ROUNDOFF, Levels
from jaxcube.golden.files._manifest import Manifest, size_flaw
from jaxcube.golden.files._storage import WINDOW, RawFile, bits, is_float, quick_divmod, spans, wide

_TERMS = 1 << 21  # that the sample may cost
_FIRST_BATCH, _BATCH = 16, 2048  # elements; a wrong kernel is found out in the first
_TINY = 2.0**-126
_OPTIONS = {
    *("m", "n", "k", "dtype", "out_dtype", "transpose_a", "transpose_b", "hf32", "bias", "scale"),
    *("full_scale", "offset", "range", "data", "seed", "inputs", "soc", "tiling"),
    *("allow_non_finite", "allow_subnormal", "bias_dtype", "header"),
}
_UNSET = (None, False, "ND")
_LANES = 16
_HF32_BITS = (11, 10)  # by chip
_SCALE_MASKS = (0xFFFFFFFF, 0xFFFFE000)  # a chip may cut its scale to 19 bits


class Product(Rule):
    """Each value is the rounding of a float32 sum of its terms, in some order.

    Working out every element would cost as much as the golden did. So that is done for those that
    look too far off, and for an even sample of the others that differ.
    """

    def __init__(self, subject: Subject, sums: Sums, name: str) -> None:
        super().__init__(subject)
        self.sums, self.title = sums, name
        self.levels = Levels(subject.golden)
        # In a narrower type, the sample shows any bias that matters.
        self.bias = Bias(self.dtype, self.levels) if self.dtype == np.float32 else None
        self.noise = 4 * ROUNDOFF * (math.sqrt(sums.k) + 2)
        self.sample_size = min(max(_TERMS // sums.k, 64), 4096)
        self.sums_lean = False

    def __str__(self) -> str:
        return f"{self.title} (against the sums of the inputs)"

    def allowed(self, golden: np.ndarray) -> np.ndarray | float:
        """One step of the output's type, and the usual error of a sum of that size."""
        if not is_float(self.dtype):
            return 1.0
        info = ml_dtypes.finfo(self.dtype)
        size = np.abs(golden)
        return float(info.eps) * np.maximum(size, float(info.smallest_normal)) + self.noise * size

    def mismatches(self, found: Differences) -> np.ndarray:
        wrong = self.beyond_allowed(found)
        if is_float(self.dtype) and (far := np.flatnonzero(wrong & np.isfinite(found.error))).size:
            room = self.allowed(found.golden[far]) + self.noise * self.levels(found.index[far])
            wrong[far] = found.error[far] > room
        suspects = np.flatnonzero(wrong)
        for batch in np.split(suspects, range(_FIRST_BATCH, suspects.size, _BATCH)):
            if batch.size and not self.failed:
                sides = found.index[batch], found.actual[batch], found.golden[batch]
                wrong[batch] = ~self.sums.recompute(*sides).output_fits
                self.failed = bool(wrong[batch].any())
        if not self.failed:
            self.sample = thinned(self.sample, found.index[found.error > 0], size=self.sample_size)
            if self.bias:
                self.bias.add(found)
        return wrong

    def late_mismatches(self) -> np.ndarray:
        if self.failed or not self.sample.size:
            return super().late_mismatches()
        sides = self.subject.actual.take(self.sample), self.subject.golden.take(self.sample)
        found = self.sums.recompute(self.sample, *map(wide, sides))
        self.sums_lean = _lean(found)
        return self.sample[found.golden_fits & ~found.output_fits]

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        if mismatches and not self.failed:
            return [
                f"{mismatches} of {self.sample.size} differing elements that were worked out again "
                "are not their sum rounded to nearest"
            ]
        if mismatches or self.sums_lean or not self.bias:
            return super().objections(errors, mismatches)
        return self.bias.objections()


def _lean(found: Recomputed) -> bool:
    """Whether float32 sums of these inputs have a bias of their own, as very long ones do."""
    higher = np.sign(np.nan_to_num(found.in_order))
    nets = higher.sum(), (higher * np.sign(np.nan_to_num(found.exact))).sum()
    return bool(max(map(abs, nets)) > np.count_nonzero(higher) / 2 > 8)


class Recomputed(NamedTuple):
    """For each element: whether the inputs allow the output's value, and the golden's.

    `in_order` is the error of a float32 sum from first term to last, which shows what bias an
    honest sum may have on these inputs. `exact` is the sum.
    """

    output_fits: np.ndarray
    golden_fits: np.ndarray
    exact: np.ndarray
    in_order: np.ndarray


@dataclasses.dataclass(frozen=True)
class Sums:
    a: RawFile
    b: RawFile
    bias: RawFile | None
    transpose_a: bool
    transpose_b: bool
    hf32: bool
    scale: float | None
    offset: float
    out_dtype: np.dtype

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, golden: RawFile) -> Self | None:
        """Those of a float matmul whose inputs are there; None for anything else."""
        files = {file.path: RawFile(folder / file.path, file.layout) for file in manifest.files}
        a, b, bias = (files.get(f"input/{name}_gm.bin") for name in ("x1", "x2", "bias"))
        # Any other option or file may change what the inputs mean.
        options = {key for key, value in manifest.options.items() if value not in _UNSET}
        data_files = sum(not path.endswith(".h") for path in files)
        plain = options <= _OPTIONS and data_files <= 4 + bool(bias)
        plain = plain and all(file.format == "ND" for file in manifest.files)
        if not (manifest.op == "matmul" and plain and a and b):
            return None
        scale, offset = map(manifest.options.get, ("scale", "offset"))
        transpose_a, transpose_b, hf32 = (
            bool(manifest.options.get(key)) for key in ("transpose_a", "transpose_b", "hf32")
        )
        m, k = a.layout.matrix[:: -1 if transpose_a else 1]
        b_k, n = b.layout.matrix[:: -1 if transpose_b else 1]
        # The parts of an edited manifest need not agree.
        usable = (
            bool(bias) == bool(manifest.options.get("bias"))
            and a.layout.dtype.name in ("float16", "bfloat16", "float32")
            and (b.layout.dtype, b_k, golden.layout.shape) == (a.layout.dtype, k, (m, n))
            and len(a.layout.shape) == len(b.layout.shape) == 2
            and not (golden.layout.guard or golden.layout.packed)
            and (not bias or (bias.layout.shape, bias.layout.packed) == ((n,), False))
            and all(isinstance(each, float | int | None) for each in (scale, offset))
            and all(abs(each or 0) < 2**128 for each in (scale, offset))
            and not any(size_flaw(file.path, file.layout) for file in (a, b, bias) if file)
        )
        flags = transpose_a, transpose_b, hf32
        return cls(a, b, bias, *flags, scale, offset or 0, golden.layout.dtype) if usable else None

    @property
    def k(self) -> int:
        return self.a.layout.shape[not self.transpose_a]

    def recompute(self, index: np.ndarray, actual: np.ndarray, golden: np.ndarray) -> Recomputed:
        """The manifest leaves some details to the chip, so the golden settles them."""
        readings = []
        for kept in _HF32_BITS if self.hf32 else (None,):
            exact, slack, in_order = self._sum(index, kept)
            for scale in self._scales():
                room = slack * abs(scale) + (self.scale is not None) * ROUNDOFF * abs(exact * scale)
                room[~np.isfinite(exact)] = 0
                low, high = (self._rounded(exact * scale + side * room) for side in (-1, 1))
                fits = [
                    (low <= values) & (values <= high) | np.isnan(values) & np.isnan(low)
                    for values in (actual, golden)
                ]
                readings.append(Recomputed(fits[0], fits[1], exact, in_order))
        best = max(readings, key=lambda reading: reading.golden_fits.sum())
        alike = [each for each in readings if each.golden_fits.sum() == best.golden_fits.sum()]
        return best._replace(output_fits=np.any([r.output_fits for r in alike], axis=0))

    def _scales(self) -> list[float]:
        word = bits(np.array([1 if self.scale is None else self.scale], np.float32))
        return np.unique(word & np.array(_SCALE_MASKS, np.uint32)).view(np.float32).tolist()

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32)
        if is_float(self.out_dtype):
            return wide(values.astype(self.out_dtype))
        values[np.isnan(values)] = 0
        limits = np.iinfo(self.out_dtype)
        offset = np.rint(np.clip(self.offset, -256, 255))
        return np.clip(np.rint(np.clip(values, -256, 255)) + offset, limits.min, limits.max)

    def _sum(self, index: np.ndarray, kept: int | None) -> tuple[np.ndarray, ...]:
        """The exact sums; how far a float32 sum may be from them; and how far one in order is.

        Each addition errs by up to `ROUNDOFF` times its result, and the errors add up like a random
        walk. The results are gauged in order, in interleaved lanes, and in a random order. Where
        the errors do not cancel, as with nearly equal terms, the sum in order shows by how much.
        """
        exact, squares, peak, drift, count, flushed = np.zeros((6, index.size))
        running, lanes = np.zeros(index.size, np.float32), np.zeros((index.size, _LANES))
        for terms, subnormal in self._terms(index, kept):
            partial, single = np.cumsum(terms, axis=1), terms.astype(np.float32)
            partial += exact[:, None]
            single[:, 0] += running
            single = np.cumsum(single, axis=1)
            exact, running = partial[:, -1], single[:, -1]
            peak = np.maximum(peak, np.abs(partial).max(axis=1))
            lag = np.nan_to_num(single - partial, posinf=0, neginf=0)
            drift = np.maximum(drift, np.abs(lag).max(axis=1))
            squares += np.einsum("ij,ij->i", terms, terms)
            count += np.count_nonzero(terms, axis=1)
            flushed += subnormal
            padded = np.pad(terms, ((0, 0), (0, -terms.shape[1] % _LANES)))
            lanes += padded.reshape(index.size, -1, _LANES).sum(axis=1)
        reach = np.sqrt(squares) + peak + np.abs(lanes).sum(axis=1) / 2
        # Products of 16-bit values are exact, so one such term alone leaves no room at all.
        roundings = np.maximum(count - (self.a.layout.dtype != np.float32), 0)
        slack = 1.5 * ROUNDOFF * np.sqrt(roundings) * reach + 2 * drift + flushed + count * _TINY
        return exact, slack, running - exact

    def _terms(
        self, index: np.ndarray, kept: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The terms a piece of K at a time, each with what a cube that flushes would lose of it."""
        rows, columns = quick_divmod(index, self.b.layout.shape[not self.transpose_b])
        if self.bias:
            yield wide(self.bias.take(columns))[:, None], np.zeros(index.size)
        smallest = float(ml_dtypes.finfo(self.a.layout.dtype).smallest_normal)
        for ks in spans(self.k, max(WINDOW // index.size // _LANES, 1) * _LANES):
            a = _operand(self.a, rows, ks, self.transpose_a, kept)
            b = _operand(self.b, columns, ks, not self.transpose_b, kept)
            terms = a * b
            at_risk = np.minimum(np.abs(a), np.abs(b)) < smallest if smallest == _TINY else False
            yield terms, np.abs(terms).sum(axis=1, where=at_risk)


def _operand(
    file: RawFile, wanted: np.ndarray, ks: range, k_first: bool, kept: int | None
) -> np.ndarray:
    """A piece of each wanted row of A, or column of B, with `kept` bits of mantissa."""
    lines, places = np.unique(wanted, return_inverse=True)
    values = np.empty((lines.size, len(ks)), file.layout.dtype)
    if k_first:
        edges = np.flatnonzero(np.diff(lines // WINDOW, prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(edges):
            extent = range(lines[start], lines[stop - 1] + 1)
            for band in spans(len(ks), WINDOW // len(extent)):
                block = file.read_block(ks[band.start : band.stop], extent)
                picked = block[:, lines[start:stop] - extent[0]]
                values[start:stop, band.start : band.stop] = picked.T
    else:
        file.read_runs(lines * file.layout.shape[1] + ks.start, values)
    return keep_bits(wide(values), kept)[places]


def keep_bits(values: np.ndarray, kept: int | None, how: Callable = np.rint) -> np.ndarray:
    """With `kept` bits of mantissa after the leading one, or with all."""
    if kept is None:
        return values
    fraction, exponent = np.frexp(values)
    return np.ldexp(how(fraction * math.ldexp(2, kept)), exponent - kept - 1)
