"""Where one window of an output departs from its golden, and the running error figures."""

import dataclasses
import functools
import math

import numpy as np

from jaxcube.golden.files._storage import bits, is_float, wide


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

    @functools.cached_property
    def relative(self) -> np.ndarray:
        """Relative error as the CANN standards define it."""
        relative = self.error / (np.abs(self.golden) + 1e-7)
        relative[np.isinf(self.error)] = np.inf
        return relative

    def select(self, mask: np.ndarray) -> Differences:
        if mask.all():
            return self
        columns = (self.index, self.actual, self.golden, self.error)
        return Differences(self.window, *(column[mask] for column in columns))


def differences(window: range, actual: np.ndarray, golden: np.ndarray) -> Differences:
    """Every NaN equals every other; anything else must have the same bits, so -0 is not +0."""
    if actual.dtype != golden.dtype:
        actual, golden = wide(actual), wide(golden)
    index = np.flatnonzero(bits(actual) != bits(golden))
    if index.size < golden.size:
        actual, golden = actual[index], golden[index]
    index += window.start
    a, g = wide(actual), wide(golden)
    if golden.itemsize == 8 and not is_float(golden.dtype):  # float64 cannot tell these apart
        error = wide(bits(np.maximum(actual, golden)) - bits(np.minimum(actual, golden)))
    else:
        error = np.abs(a - g)
    found = Differences(window, index, a, g, error)
    if not (undefined := np.isnan(error)).any():
        return found
    error[undefined] = np.inf
    return found.select(~(np.isnan(a) & np.isnan(g)))


@dataclasses.dataclass
class Errors:
    """Error figures over `count` elements. Non-finite differences are counted, not summed."""

    count: int
    differing: int = 0
    non_finite: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    # The flat index of the largest absolute error, if there is one.
    worst: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    _relative_sum: float = 0.0
    _square_sum: float = 0.0

    def add(self, found: Differences) -> None:
        if not found.index.size:
            return
        finite = found.select(np.isfinite(found.error))
        self.differing += found.index.size
        self.non_finite += found.index.size - finite.index.size
        if finite.error.max(initial=0) > self.max_absolute:
            self.max_absolute = float(finite.error.max())
            self.worst = finite.index[[finite.error.argmax()]]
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


def thinned(*indices: np.ndarray, size: int = 512) -> np.ndarray:
    """The indices with the smallest hashes: an even sample, whatever order they came in."""
    if (index := np.concatenate(indices)).size <= size:
        return index
    hashes = hashed(index)
    return index[hashes < np.partition(hashes, size)[size]]


def hashed(numbers: np.ndarray) -> np.ndarray:
    """Of 64-bit integers."""
    return (numbers + 1).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
