"""When an output is close enough. Under every rule a NaN or an infinity must be matched."""

import dataclasses
import functools
import math
from typing import ClassVar

import ml_dtypes
import numpy as np

from jaxcube.golden._differences import Differences, Errors, differences
from jaxcube.golden._storage import WINDOW, Elements, RawFile, is_float, wide

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP4_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Subject:
    """An output and its golden, with all that a rule may consult."""

    actual: Elements
    golden: Elements
    rtol: float = 0.0
    atol: float = 0.0
    hf32: bool = False
    level: str = "L0"
    benchmark: Elements | None = None
    scales: tuple[Elements, Elements] | None = None  # of FP4 codes: the kernel's and the golden


class Rule:
    """Judges one output, window by window. This base is `exact`."""

    name: ClassVar[str] = "exact"
    step = 1  # windows are a multiple of this many elements

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.dtype = subject.actual.layout.dtype

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return True

    def __str__(self) -> str:
        return self.name

    def allowed(self, golden: np.ndarray) -> np.ndarray | float:
        """The error that is no cause for doubt in an element."""
        return 0.0

    def beyond_allowed(self, found: Differences) -> np.ndarray:
        return np.isinf(found.error) | (found.error > self.allowed(found.golden))

    def differences(self, window: range) -> Differences:
        sides = self.subject.actual, self.subject.golden
        # Unpacking takes longer than finding that the bytes agree.
        read = range(0) if _same_packed_bytes(window, *sides) else window
        return differences(window, *read_window(read, *sides))

    def mismatches(self, found: Differences) -> np.ndarray:
        return np.ones(found.index.size, bool)

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        """Why the output fails, once all of it has been seen; nothing if it passes."""
        return [f"{mismatches} of {errors.count} elements break the rule"] if mismatches else []


def read_window(window: range, *sources: Elements) -> list[np.ndarray]:
    return [source.elements(window.start, window.stop) for source in sources]


def _same_packed_bytes(window: range, actual: Elements, golden: Elements) -> bool:
    if not (isinstance(actual, RawFile) and isinstance(golden, RawFile)):
        return False
    if not actual.layout.packed or actual.layout != golden.layout:
        return False
    first, last = (actual.layout.nibble(index) // 2 for index in (window[0], window[-1]))
    return np.array_equal(actual.read(first, last + 1), golden.read(first, last + 1))


class Tolerance(Rule):
    name = "tolerance"

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return dtype not in (_E8M0, _FP4)

    def __str__(self) -> str:
        return f"{self.name} (rtol {self.subject.rtol:g}, atol {self.subject.atol:g})"

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        return self.subject.atol + self.subject.rtol * np.abs(golden)

    def mismatches(self, found: Differences) -> np.ndarray:
        return self.beyond_allowed(found) if found.index.size else np.zeros(0, bool)


class FloatRule(Tolerance):
    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return is_float(dtype) and Tolerance.suits(dtype)

    def __str__(self) -> str:
        return self.name


class Matmul(FloatRule):
    """Two units of rounding, and room for a sum that nearly cancels."""

    name = "matmul"

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        return 2 * float(ml_dtypes.finfo(self.dtype).eps) * np.abs(golden) + 2**-15 * self._rms

    @functools.cached_property
    def _rms(self) -> float:
        """From an even sample, and capped so that a few huge values cannot excuse the rest."""
        golden, run = self.subject.golden, WINDOW // 256
        size = golden.layout.size
        starts = range(0, size, max(run, size // 256))
        sample = np.concatenate([wide(golden.elements(i, min(i + run, size))) for i in starts])
        sample = np.abs(sample[np.isfinite(sample)])
        if not sample.any():
            return 0.0
        quartile = np.quantile(sample, 0.75, method="lower")
        return float(min(np.sqrt(np.square(sample).mean()), 8 * quartile))


class WithinOne(Rule):
    """Each quantized code is the golden's or next to it."""

    name = "within-one"

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return not FloatRule.suits(dtype)

    def mismatches(self, found: Differences) -> np.ndarray:
        return self._distance(found) > 1

    def _distance(self, found: Differences) -> np.ndarray:
        if self.dtype == _E8M0:
            steps = np.abs(np.log2(found.actual / found.golden))
            return np.where(np.isinf(found.error), np.inf, steps)
        if self.dtype == _FP4:
            return np.abs(_fp4_step(found.actual) - _fp4_step(found.golden))
        return found.error


class Codes(WithinOne):
    """Within one, and only a few in any token: a kernel that truncates is within one too.

    Honest rounding can move the scale of an FP4 block by one, and then all its codes change. Such
    a block is judged by its values, on the coarser of the two grids, and outside the budget.
    """

    name = "codes"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        shape = subject.golden.layout.shape
        token = math.prod(shape[1:])
        self.step = token if len(shape) > 1 and token <= WINDOW else min(math.prod(shape), 4096)
        self._astray = 0
        self.budget = (2 if self.dtype == _E8M0 else 8) + self.step // 100

    def __str__(self) -> str:
        return f"{self.name} (each within one, at most {self.budget} of every {self.step} differ)"

    def differences(self, window: range) -> Differences:
        if (ratios := self._scale_ratios(window)) is None:
            return super().differences(window)
        actual, golden = map(wide, read_window(window, self.subject.actual, self.subject.golden))
        return differences(window, actual * np.minimum(ratios, 1), golden / np.maximum(ratios, 1))

    def mismatches(self, found: Differences) -> np.ndarray:
        distance, place = self._distance(found), found.index - found.window.start
        counted = distance > 0
        if (ratios := self._scale_ratios(found.window)) is not None:
            counted &= ratios[place] == 1
            self._astray += int(((distance > 1) & ~counted).sum())
        token = place // self.step
        crowded = np.bincount(token, weights=counted) > self.budget
        return (distance > 1) | (counted & crowded[token])

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        astray = f"{self._astray} of them did not follow their block's scale, which is off by one"
        reasons = super().objections(errors, mismatches) + [astray] * bool(self._astray)
        # A small token has so few scales that its own budget would excuse them all.
        if self.dtype == _E8M0 and errors.differing > (budget := 2 + errors.count // 100):
            reasons.append(f"{errors.differing} of {errors.count} scales differ; {budget} may")
        return reasons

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


def _fp4_step(values: np.ndarray) -> np.ndarray:
    """Signed position on the grid of FP4 values."""
    return np.copysign(np.interp(np.abs(values), _FP4_MAGNITUDES, range(8)), values)
