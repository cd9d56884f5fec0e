"""Where one window of an output departs from its golden, and the running error figures."""

import dataclasses
import math

import numpy as np

from jaxcube.golden._storage import bits, is_float


@dataclasses.dataclass(frozen=True)
class Differences:
    """The elements of `window` that differ, by flat index, as float64.

    `error` is infinite where only one side is NaN or infinite, or they are so in different ways.
    """

    window: range
    index: np.ndarray
    actual: np.ndarray
    golden: np.ndarray
    error: np.ndarray

    @property
    def relative(self) -> np.ndarray:
        """Relative error as the CANN standards define it."""
        return np.where(np.isfinite(self.error), self.error / (np.abs(self.golden) + 1e-7), np.inf)

    def select(self, mask: np.ndarray) -> "Differences":
        if mask.all():
            return self
        columns = (self.index, self.actual, self.golden, self.error)
        return Differences(self.window, *(column[mask] for column in columns))


def differences(window: range, actual: np.ndarray, golden: np.ndarray) -> Differences:
    """Every NaN equals every other; anything else must have the same bits, so -0 is not +0."""
    if actual.dtype != golden.dtype:
        actual, golden = wide(actual), wide(golden)
    index = np.flatnonzero(bits(actual) != bits(golden))
    actual, golden = actual[index], golden[index]
    a, g = wide(actual), wide(golden)
    if golden.itemsize == 8 and not is_float(golden.dtype):  # float64 cannot tell these apart
        error = wide(bits(np.maximum(actual, golden)) - bits(np.minimum(actual, golden)))
    else:
        error = np.where(np.isfinite(a) & np.isfinite(g), np.abs(a - g), np.inf)
    found = Differences(window, index + window.start, a, g, error)
    return found.select(~(np.isnan(a) & np.isnan(g)))


def wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64)


@dataclasses.dataclass
class Errors:
    """Error figures over `count` elements. Non-finite differences are counted, not summed."""

    count: int
    differing: int = 0
    non_finite: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    worst: int | None = None  # the flat index of the largest absolute error
    _relative_sum: float = 0.0
    _square_sum: float = 0.0

    def add(self, found: Differences) -> None:
        finite = found.select(np.isfinite(found.error))
        self.differing += found.index.size
        self.non_finite += found.index.size - finite.index.size
        if finite.error.max(initial=0) > self.max_absolute:
            self.max_absolute = float(finite.error.max())
            self.worst = int(finite.index[finite.error.argmax()])
        relative = finite.relative
        self.max_relative = max(self.max_relative, float(relative.max(initial=0)))
        self._relative_sum += float(relative.sum())
        self._square_sum += float(np.square(finite.error).sum())

    @property
    def mean_relative(self) -> float:
        return self._relative_sum / self.count

    @property
    def rms(self) -> float:
        return math.sqrt(self._square_sum / self.count)
