"""Finds errors of one sign, which rounding to nearest does not make.

Each error has two signs: whether the value is too high, and whether it is too far from zero. A
wrong offset fixes the first, and truncation or a wrong factor the second. Honest errors are not
independent, so a majority proves nothing: five in six must agree, and be too many for chance.
Repeated values repeat their errors, so the wrong values must also vary.
"""

import functools
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, differences
from jaxcube.golden.comparing.rules._levels import CANCELLATION, ROUNDOFF, Levels
from jaxcube.golden.files._storage import WINDOW, bits, quick_divmod, wide

_SIDES = (("too low", "too high"), ("nearer to zero", "further from zero"))
_CHANCE = 1e-5
_ADVICE = "check the rounding, and any scale or bias"
_IN_LINES = "the errors have one sign within {} of {} {}, first in number {}; " + _ADVICE
_SHARED = 2**-17  # the relative error that float32 arithmetic may leave in every element alike
_MANY_ROWS = 16
_PROBES = 4096


def signs(found: Differences) -> np.ndarray:
    """Both signs of each error, as two rows."""
    higher = np.sign(found.actual - found.golden)
    return np.stack([higher, higher * np.sign(found.golden)])


def lopsided(net: np.ndarray, count: np.ndarray | int, tries: int = 1) -> np.ndarray:
    """Whether `count` signs that add up to `net` favour one side, by Chernoff's bound."""
    majority = np.minimum((1 + np.abs(net) / np.maximum(count, 1)) / 2, 1 - 1e-12)
    surprise = majority * np.log(2 * majority) + (1 - majority) * np.log(2 - 2 * majority)
    return (majority >= 5 / 6) & (count * surprise > math.log(tries / _CHANCE))


def one_sided(net: np.ndarray, count: int, leaning: np.ndarray, what: str) -> Iterator[str]:
    """A reason for the stronger of the two signs that are `leaning`, if either is."""
    if leaning.any():
        kind = int(np.argmax(np.abs(net) * leaning))
        side, most = _SIDES[kind][int(net[kind] > 0)], int(count + abs(net[kind])) // 2
        yield f"the errors have one sign: {most} of {count} {what} are {side}; {_ADVICE}"


class Signs:
    """The signs of the errors in each of `lines` parts of a file, and the sum of their sizes."""

    def __init__(self, lines: int) -> None:
        self.count = np.zeros(lines)
        self.net, self.drift = np.zeros((2, 2, lines))
        self.lowest, self.highest = np.full(lines, np.inf), np.full(lines, -np.inf)

    def add(self, found: Differences, size: np.ndarray, line: np.ndarray | None = None) -> None:
        both = signs(found)
        if line is None:
            self.count += found.index.size
            self.net[:, 0] += both.sum(axis=1)
            self.drift[:, 0] += np.einsum("ij,j->i", both, size)
            return
        lines = self.count.size
        self.count += np.bincount(line, minlength=lines)
        for kind, sign in enumerate(both):
            self.net[kind] += np.bincount(line, sign, lines)
            self.drift[kind] += np.bincount(line, sign * size, lines)
        np.minimum.at(self.lowest, line, found.golden)
        np.maximum.at(self.highest, line, found.golden)

    def leaning(self, drift: float, tries: int = 1) -> np.ndarray:
        """For each sign and line, whether its errors favour one side by more than `drift`."""
        beyond = self.drift * np.sign(self.net) > drift
        return beyond & lopsided(self.net, self.count, tries) & (self.lowest != self.highest)


class Variety:
    """Counts distinct values, up to `enough`."""

    def __init__(self, enough: int) -> None:
        self.enough, self._seen = enough, np.empty(0)

    def add(self, values: np.ndarray) -> None:
        for some in (values[:256], values[256:]):
            if not self:
                self._seen = np.union1d(self._seen, some)

    def __bool__(self) -> bool:
        return self._seen.size >= self.enough


class Bias:
    """Takes the differences of each window, which holds whole rows if a row fits in one.

    In a type narrower than float32, honest results seldom differ from the golden at all, so single
    rows and columns are judged too. In float32 most do, and a row's share the error of its norm.
    """

    def __init__(self, dtype: np.dtype, levels: Levels) -> None:
        self.dtype, self.levels = dtype, levels
        self.rows, self.columns = levels.golden.layout.matrix
        self.eps, self.narrow = float(ml_dtypes.finfo(dtype).eps), dtype.itemsize < 4
        self.whole, self.variety = Signs(1), Variety(3 if self.narrow else 24)
        self.by_line = self.narrow and self.rows > 1 and 1 < self.columns <= WINDOW
        self.by_column = Signs(self.columns if self.by_line else 0)
        self.one_step = True
        self.leaning_rows, self.first_row, self.in_leaning_rows = 0, 0, 0

    def add(self, found: Differences) -> None:
        found = self._as_rounded(found)
        level = self.levels(found.index)
        if self.narrow:  # near zero, its steps are finer than the error of a float32 sum
            clear = found.error > CANCELLATION / 8 * level
            found, level = found.select(clear), level[clear]
        else:
            self.one_step = self.one_step and self._are_neighbours(found)
        self.whole.add(found, found.error / np.maximum(np.abs(found.golden), level / 2))
        self.variety.add(found.golden)
        if self.by_line and found.index.size:
            self._add_lines(found)

    def objections(self) -> list[str]:
        return [*self._in_the_file()] or [*self._in_lines()] if self.variety else []

    def _as_rounded(self, found: Differences) -> Differences:
        """What still differs once a more precise golden is rounded to the output's type."""
        if self.levels.golden.layout.dtype != self.dtype:
            kept = differences(range(0), found.actual, found.golden.astype(self.dtype))
            columns = found.index[kept.index], kept.actual, kept.golden, kept.error
            found = Differences(found.window, *columns)
        return found.select((found.error > 0) & np.isfinite(found.error))

    def _are_neighbours(self, found: Differences) -> bool:
        actual, golden = (bits(side.astype(self.dtype)) for side in (found.actual, found.golden))
        return bool((np.maximum(actual, golden) - np.minimum(actual, golden) == 1).all())

    def _add_lines(self, found: Differences) -> None:
        size = np.minimum(found.error / np.abs(found.golden), 4 * self.eps)
        row, column = quick_divmod(found.index, self.columns)
        self.by_column.add(found, size, column)
        by_row = Signs(int(row[-1] - row[0]) + 1)
        by_row.add(found, size, row - row[0])
        leaning = by_row.leaning(self.eps / 8 * self.columns * self._live, self.rows).any(axis=0)
        if not self.leaning_rows:
            self.first_row = int(row[0] + leaning.argmax())
        self.leaning_rows += int(leaning.sum())
        self.in_leaning_rows += int(by_row.count[leaning].sum())

    @functools.cached_property
    def _live(self) -> float:
        """The share of the golden that could show an error: not padding, a mask or a NaN."""
        size = self.rows * self.columns
        probes = np.random.default_rng(0).choice(size, min(size, _PROBES), replace=False)
        values = wide(self.levels.golden.take(probes))
        return max(int(np.count_nonzero(values[np.isfinite(values)])), 1) / probes.size

    def _in_the_file(self) -> Iterator[str]:
        whole, count = self.whole, int(self.whole.count[0])
        live, shared = self.rows * self.columns * self._live, _SHARED
        if self.rows < _MANY_ROWS:  # too few for the errors of their own sums to cancel
            shared = max(shared, 3 * ROUNDOFF * math.sqrt(self.columns))
        leaning = whole.leaning(shared * live)
        if not self.narrow and (self.one_step or (self.rows >= _MANY_ROWS and self.columns > 1)):
            # Truncation moves half of all values. A rounded constant, as 1/3, seldom moves so many.
            most = np.abs(whole.net) >= max(0.99 * count, 0.42 * live)
            leaning |= whole.leaning(-math.inf) & most
        yield from one_sided(whole.net[:, 0], count, leaning[:, 0], "values that differ")

    def _in_lines(self) -> Iterator[str]:
        """Rounding an intermediate value can bias a line, but then errors are everywhere."""
        if not self.by_line:
            return
        drift = self.eps / 8 * self.rows * self._live
        columns = np.flatnonzero(self.by_column.leaning(drift, self.columns).any(axis=0))
        inside = self.by_column.count[columns].sum()
        if columns.size and (2 * inside > self.whole.count[0] or self._rest_agrees(inside)):
            yield _IN_LINES.format(columns.size, self.columns, "columns", columns[0])
        if 0 < 4 * self.leaning_rows <= self.rows and self._rest_agrees(self.in_leaning_rows):
            yield _IN_LINES.format(self.leaning_rows, self.rows, "rows", self.first_row)

    def _rest_agrees(self, inside: float) -> bool:
        return bool(64 * (self.whole.count[0] - inside) <= self.rows * self.columns * self._live)
