"""Finds errors of one sign, which rounding to nearest does not make.

Each error has two signs: whether the value is too high, and whether it is too far from zero. A
wrong offset fixes the first, and truncation or a wrong factor the second. Honest errors are not
independent, so a majority proves nothing: five in six must agree, and be too many for chance.
Repeated values repeat their errors, so the wrong values must also vary.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxcube.golden.comparing._differences import Differences

_SIDES = (("too low", "too high"), ("nearer to zero", "further from zero"))
_CHANCE = 1e-5
ADVICE = "check the rounding, and any scale or bias"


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
        yield f"the errors have one sign: {most} of {count} {what} are {side}; {ADVICE}"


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
            self.net += both.sum(axis=1, keepdims=True)
            self.drift += (both * size).sum(axis=1, keepdims=True)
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
