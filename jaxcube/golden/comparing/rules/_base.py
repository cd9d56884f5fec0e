"""When an output is close enough. A NaN or an infinity is close only to its like."""

import dataclasses
from typing import ClassVar

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors, differences
from jaxcube.golden.files._storage import WINDOW, Elements, RawFile, is_float

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
FP4 = np.dtype(ml_dtypes.float4_e2m1fn)


@dataclasses.dataclass(frozen=True)
class Subject:
    """An output and its golden, with all that a rule may consult."""

    actual: Elements
    golden: Elements
    rtol: float = 0.0
    atol: float = 0.0
    share: float = 0.0
    hf32: bool = False
    level: str = "L0"
    benchmark: Elements | None = None
    scales: tuple[Elements, ...] | None = None  # of FP4 codes: the kernel's and the golden


class Rule:
    """Judges one output, window by window. This base is `exact`."""

    name: ClassVar[str] = "exact"

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.dtype = subject.actual.layout.dtype
        columns = subject.actual.layout.matrix[1]
        self.step = columns if columns <= WINDOW else 1  # windows hold a multiple of this many
        self.failed = False  # for a rule that stops some of its work at the first mismatch
        self.sample = np.empty(0, np.int64)  # of the elements that differ, if the rule keeps one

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

    def late_mismatches(self) -> np.ndarray:
        """The flat indices of those that only show once all of the output has been seen."""
        return np.empty(0, np.int64)

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        """Why the output fails, once all of it has been seen; nothing if it passes."""
        return [f"{mismatches} of {errors.count} elements break the rule"] if mismatches else []


def read_window(window: range, *sources: Elements) -> list[np.ndarray]:
    return [source.elements(window.start, window.stop) for source in sources]


def _same_packed_bytes(window: range, actual: Elements, golden: Elements) -> bool:
    layout = actual.layout
    if not (layout.packed and isinstance(actual, RawFile) and isinstance(golden, RawFile)):
        return False
    span = layout.nibble(window[0]) // 2, layout.nibble(window[-1]) // 2 + 1
    return layout == golden.layout and np.array_equal(actual.read(*span), golden.read(*span))


class Tolerance(Rule):
    """As `np.isclose`, for all elements but a stated share."""

    name = "tolerance"
    overrun = False

    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return dtype not in (E8M0, FP4)

    def __str__(self) -> str:
        share = f", share {self.subject.share:g}" if self.subject.share else ""
        return f"{self.name} (rtol {self.subject.rtol:g}, atol {self.subject.atol:g}{share})"

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        return self.subject.atol + self.subject.rtol * np.abs(golden)

    def mismatches(self, found: Differences) -> np.ndarray:
        wrong, layout = self.beyond_allowed(found), self.subject.golden.layout
        if layout.guard:
            self.overrun |= bool((found.index[wrong] >= layout.size - layout.guard).any())
        return wrong

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        reasons, share = super().objections(errors, mismatches), self.subject.share
        if not share or self.overrun:
            return reasons
        return [f"{reasons[0]}; {100 * share:g}% may"] if mismatches / errors.count > share else []


class FloatRule(Tolerance):
    @staticmethod
    def suits(dtype: np.dtype) -> bool:
        return is_float(dtype) and Tolerance.suits(dtype)

    def __str__(self) -> str:
        return self.name
