"""The three versions of the CANN operator precision standard, as rules."""

import collections

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors, differences
from jaxcube.golden.comparing.rules._base import FloatRule, Subject, read_window
from jaxcube.golden.files._storage import wide

_Limits = collections.namedtuple("_Limits", "threshold rtol atol cap small_value small_error")
# From the CANN operator precision standard (hicann/opbase, docs/*/ops_precision_standard).
_LIMITS = {
    "float16": _Limits(2**-10, 2**-9, 2**-9, 0.1, 2**-11, 2**-16),
    "bfloat16": _Limits(2**-7, 2**-6, 2**-6, 1.0, 2**-8, 2**-16),
    "float32": _Limits(2**-13, 2**-10, 2**-16, 0.01, 2**-14, 2**-30),
    "hf32": _Limits(2**-11, 2**-9, 2**-10, 0.1, 2**-12, 2**-28),
    "float8_e4m3fn": _Limits(2**-3, 2**-2, 2**-4, 1.0, 2**-4, 2**-6),
    "float8_e5m2": _Limits(2**-2, 2**-1, 2**-3, 0.1, 2**-3, 2**-5),
}
LEVELS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}  # MARE, MERE, RMSE


class _Cann(FloatRule):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        hf32 = subject.hf32 and self.dtype == np.float32
        self.limits = _LIMITS["hf32" if hf32 else self.dtype.name]

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return dtype.name in _LIMITS

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        return 10 * self.limits.threshold * (np.abs(golden) + 1e-7)


class CannMereMare(_Cann):
    name = "cann-mere-mare"

    def mismatches(self, found: Differences) -> np.ndarray:
        return found.relative >= 10 * self.limits.threshold

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        threshold, reasons = self.limits.threshold, super().objections(errors, mismatches)
        if errors.max_relative >= 10 * threshold:
            reasons.append(f"MARE is {errors.max_relative:.3g}; the limit is {10 * threshold:.3g}")
        if errors.mean_relative >= threshold:
            reasons.append(f"MERE is {errors.mean_relative:.3g}; the limit is {threshold:.3g}")
        return reasons


class CannMixed(_Cann):
    """99% within rtol and atol, and none beyond the larger of the cap and 32 ULP."""

    name = "cann-mixed"
    _beyond_cap = 0

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        return self.limits.atol + self.limits.rtol * np.abs(golden)

    def mismatches(self, found: Differences) -> np.ndarray:
        eps = float(ml_dtypes.finfo(self.dtype).eps)
        ulp = eps * 2 ** np.floor(np.log2(np.abs(found.golden)))
        beyond = np.isinf(found.error) | (found.error > np.maximum(self.limits.cap, 32 * ulp))
        self._beyond_cap += int(beyond.sum())
        return beyond | super().mismatches(found)

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        reasons = []
        if 100 * mismatches > errors.count:
            reasons.append(f"{mismatches} of {errors.count} elements break the rule; 1% may")
        if self._beyond_cap:
            cap = f"{self.limits.cap:g} and 32 ULP"
            reasons.append(f"{self._beyond_cap} elements are off by more than both {cap}")
        return reasons


class CannDual(_Cann):
    """The kernel's errors against those of a benchmark of the same precision."""

    name = "cann-dual"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if subject.benchmark is None:
            raise ValueError("cann-dual needs a benchmark: another result of the same precision")
        self.benchmark = subject.benchmark
        self.errors = [Errors(subject.golden.layout.size) for _ in ("kernel", "benchmark")]
        self.small = [0, 0]

    def __str__(self) -> str:
        return f"{self.name} {self.subject.level}"

    def mismatches(self, found: Differences) -> np.ndarray:
        benchmark, golden = read_window(found.window, self.benchmark, self.subject.golden)
        theirs = differences(found.window, benchmark, golden)
        for side, each in enumerate((found, theirs)):
            small = np.abs(each.golden) < self.limits.small_value
            self.errors[side].add(each.select(~small))
            self.small[side] += int((each.error[small] > self.limits.small_error).sum())
        there = wide(benchmark[found.index - found.window.start])
        agreed = (found.actual == there) | (np.isnan(found.actual) & np.isnan(there))
        return np.isinf(found.error) & ~agreed

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        reasons = super().objections(errors, mismatches)
        ours, theirs = ((each.max_relative, each.mean_relative, each.rms) for each in self.errors)
        names, limits = ("MARE", "MERE", "RMSE"), LEVELS[self.subject.level]
        for name, own, other, n in zip(names, ours, theirs, limits, strict=True):
            if own > n * other:
                reasons.append(f"{name} is {own:.3g}, over {n} times the benchmark's {other:.3g}")
        if self.small[0] > 2 * max(self.small[1], 1):
            reasons.append(
                f"{self.small[0]} small values are off, over twice the benchmark's {self.small[1]}"
            )
        return reasons
