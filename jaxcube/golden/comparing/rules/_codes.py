"""The rules for quantized codes: integers, FP4, eight-bit floats and E8M0 scales."""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors, differences, hashed, thinned
from jaxcube.golden.comparing.rules._base import E8M0, FP4, FloatRule, Rule, Subject, read_window
from jaxcube.golden.comparing.rules._bias import Bias, lopsided, one_sided, signs
from jaxcube.golden.comparing.rules._levels import CANCELLATION, Levels
from jaxcube.golden.files._storage import WINDOW, bits, is_float, spans, wide

_FP4_BLOCK = 32
_FEW_PLACES = 3  # within a token, so that a repeated token counts once
_VOTERS = 4096  # tokens whose signs are kept


def is_fp8(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and FloatRule.suits(dtype)


class WithinOne(Rule):
    """Each quantized code is the golden's or next to it."""

    name = "within-one"

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return is_fp8(dtype) or not FloatRule.suits(dtype)

    def mismatches(self, found: Differences) -> np.ndarray:
        return self._distance(found) > 1

    def _distance(self, found: Differences) -> np.ndarray:
        if not is_float(self.dtype):
            return found.error
        steps = np.abs(self._position(found.actual) - self._position(found.golden))
        return np.where(np.isinf(found.error), np.inf, steps)

    def _position(self, values: np.ndarray) -> np.ndarray:
        """Signed position on the grid of the type's values."""
        if self.dtype == E8M0:
            return np.log2(values)
        grid = wide(np.arange(8 if self.dtype == FP4 else 128, dtype="u1").view(self.dtype))
        finite = np.extract(np.isfinite(grid), grid)
        return np.copysign(np.interp(np.abs(values), finite, np.arange(finite.size)), values)


class Codes(WithinOne):
    """Within one, few in any token and in the file, and not all to one side.

    Honest rounding can move the scale of an FP4 block by one, and then all its codes change. Such
    a block is judged by its values, on the coarser of the two grids, and outside the budgets.
    """

    name = "codes"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        shape = subject.golden.layout.shape
        token = math.prod(shape[1:])
        self.step = token if len(shape) > 1 and token <= WINDOW else min(math.prod(shape), 4096)
        self._astray = self._counted = 0
        self._votes = _Votes()
        limits = None if is_float(self.dtype) else ml_dtypes.iinfo(self.dtype)
        ends = (limits.min, limits.max) if limits else ()
        self._unreached: dict[int, set[int]] = {end: set() for end in ends}
        self._levels = Levels(subject.golden) if is_fp8(self.dtype) else None
        self._bias = Bias(self.dtype, self._levels) if self._levels else None

    def __str__(self) -> str:
        budget = self._budget(self.step)
        return f"{self.name} (each within one, at most {budget} of every {self.step} differ)"

    def _budget(self, count: int) -> int:
        """One in a hundred and a few more, but never much of a small token or file."""
        return min((2 if self.dtype == E8M0 else 8) + count // 100, 1 + count // 4, count - 1) or 1

    def differences(self, window: range) -> Differences:
        sides = self.subject.actual, self.subject.golden
        if (ratios := self._scale_ratios(window)) is not None:
            actual, golden = map(wide, read_window(window, *sides))
            # The finer grid ends at 6, which is 3 on the coarser, and stands for all above it.
            most = np.where(ratios == 1, 6, 3)
            coarse = actual * np.minimum(ratios, 1), golden / np.maximum(ratios, 1)
            return differences(window, *(np.clip(side, -most, most) for side in coarse))
        if sides[1].layout.dtype != self.dtype and is_float(sides[1].layout.dtype):
            actual, golden = read_window(window, *sides)
            return differences(window, actual, _as_codes(wide(golden), self.dtype))
        return super().differences(window)

    def mismatches(self, found: Differences) -> np.ndarray:
        distance, place = self._distance(found), found.index - found.window.start
        if self._levels:  # whose steps near zero are finer than the error of a sum
            distance[found.error <= CANCELLATION * self._levels(found.index)] = 0
        counted = distance > 0
        if (ratios := self._scale_ratios(found.window)) is not None:
            counted &= ratios[place] == 1
            self._astray += int(((distance > 1) & ~counted).sum())
        token = place // self.step
        crowded = np.bincount(token, weights=counted) > self._budget(self.step)
        self._counted += int(counted.sum())
        wrong = (distance > 1) | (counted & crowded[token])
        if counted.any() and not wrong.any():
            self._watch(found.select(counted))
        return wrong

    def _watch(self, found: Differences) -> None:
        self.sample = thinned(self.sample, found.index)
        for end, places in self._unreached.items():
            if len(places) < _FEW_PLACES:
                places.update((found.index[found.golden == end] % self.step).tolist())
        if self._bias:
            self._bias.add(found)
        else:
            self._votes.add(found, self.step)

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        astray = f"{self._astray} of them did not follow their block's scale, which is off by one"
        reasons = super().objections(errors, mismatches) + [astray] * bool(self._astray)
        if self._counted > (budget := self._budget(errors.count)) and errors.count > self.step:
            what = "scales" if self.dtype == E8M0 else "codes"
            reasons.append(f"{self._counted} of {errors.count} {what} differ; {budget} may")
        return reasons or (self._bias or self._votes).objections() or [*self._narrowed()]

    def _narrowed(self) -> Iterator[str]:
        """A clamp that is one too tight changes few codes, but the output never reaches its end."""
        actual = self.subject.actual
        for end, places in self._unreached.items():
            windows = (actual.elements(w.start, w.stop) for w in spans(actual.layout.size, WINDOW))
            if len(places) >= _FEW_PLACES and not any((each == end).any() for each in windows):
                yield f"the golden has the code {end} in several places, and the output in none"

    def _scale_ratios(self, window: range) -> np.ndarray | None:
        """For each code 2 or 1/2 if its scale moved by one, and else 1; None if no scale did."""
        if not self.subject.scales:
            return None
        blocks = math.prod(self.subject.scales[0].layout.shape[1:])
        span = range(window.start // self.step * blocks, window.stop // self.step * blocks)
        ratios = np.divide(*map(wide, read_window(span, *self.subject.scales))).reshape(-1, blocks)
        if not (moved := np.isin(ratios, (0.5, 2))).any():
            return None
        return np.where(moved, ratios, 1).repeat(_FP4_BLOCK, axis=1)[:, : self.step].reshape(-1)


class _Votes:
    """The side that each token's errors favour.

    A token's codes share a scale and so may honestly err together, and a repeated token repeats
    its errors. So each token has one vote, and tokens with the same errors have one between them.
    """

    def __init__(self) -> None:
        self.marks, self.votes = np.empty(0, np.uint64), np.empty((2, 0))

    def add(self, found: Differences, size: int) -> None:
        starts = np.flatnonzero(np.diff(found.index // size, prepend=-1))
        errors = hashed(found.index % size) ^ bits(found.actual) ^ (bits(found.golden) >> 32)
        marks = np.add.reduceat(hashed(errors), starts)
        votes = np.sign(np.add.reduceat(signs(found), starts, axis=1))
        marks, first = np.unique(np.concatenate([self.marks, marks]), return_index=True)
        self.marks, self.votes = marks[:_VOTERS], np.hstack([self.votes, votes])[:, first[:_VOTERS]]

    def objections(self) -> list[str]:
        net, count = self.votes.sum(axis=1), self.marks.size
        return [*one_sided(net, count, lopsided(net, count), "tokens that differ")]


def _as_codes(golden: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A more precise golden, rounded as the output should be. Values out of range stay."""
    if not is_float(dtype):
        return np.rint(golden)
    inside = np.abs(golden) <= float(ml_dtypes.finfo(dtype).max)
    return np.where(inside, wide(golden.astype(dtype)), golden)
