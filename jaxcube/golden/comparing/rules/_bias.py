"""Judges whether the small errors of a float output add up to a bias."""

import functools
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, differences
from jaxcube.golden.comparing.rules._levels import CANCELLATION, ROUNDOFF, Levels
from jaxcube.golden.comparing.rules._signs import ADVICE, Signs, Variety, one_sided
from jaxcube.golden.files._storage import WINDOW, bits, quick_divmod, wide

_SHARED = 2**-17  # the relative error that float32 arithmetic may leave in every element alike
_MANY_ROWS = 16
_PROBES = 4096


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
            yield _line_reason(columns.size, self.columns, "columns", int(columns[0]))
        if 0 < 4 * self.leaning_rows <= self.rows and self._rest_agrees(self.in_leaning_rows):
            yield _line_reason(self.leaning_rows, self.rows, "rows", self.first_row)

    def _rest_agrees(self, inside: float) -> bool:
        return bool(64 * (self.whole.count[0] - inside) <= self.rows * self.columns * self._live)


def _line_reason(count: int, total: int, lines: str, first: int) -> str:
    where = f"{count} of {total} {lines}, first in number {first}"
    return f"the errors have one sign within {where}; {ADVICE}"
