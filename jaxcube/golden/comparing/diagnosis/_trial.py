"""Tries hypotheses on a sample of an output. A cause is named only if it predicts the values."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import thinned
from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing.rules._base import Rule, Subject
from jaxcube.golden.files._storage import bits, is_float, wide

_SCREEN = 5  # wrong elements that are tried first, which rules most hypotheses out cheaply
_MISSES = 0.1  # of the wrong elements; an honest sum beside the bug moves a few by a step
_EVIDENCE = 20  # bits, so that one in a million wrong hypotheses fits by chance

type Predict = Callable[[np.ndarray], np.ndarray]  # the values at these flat indices
type Step = Callable[[np.ndarray], np.ndarray]
type Changes = Iterator[tuple[str, str, dict[str, Any]]]  # a kind, a text, and a kernel's fields
type Trial = tuple[Sample, Predict, Iterable[Hypothesis]]  # with the right kernel, and wrong ones


class Hypothesis(NamedTuple):
    kind: str
    text: str
    predict: Predict


class Fit(NamedTuple):
    """The lower the better. A `partial` fit holds for the wrong elements, but not for the rest."""

    partial: bool
    rough: bool
    misses: int


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some elements, as float64.

    The `even` ones were picked whatever they hold. `noise` is how far a prediction may be off for
    the order of its sums, and `step` how much further if it started from rounded values.
    """

    index: np.ndarray
    actual: np.ndarray
    golden: np.ndarray
    even: np.ndarray
    noise: np.ndarray | float
    step: np.ndarray | float

    @classmethod
    def at(cls, subject: Subject, even: np.ndarray, mismatches: np.ndarray) -> Self:
        index = np.union1d(even, mismatches)
        actual, golden = wide(subject.actual.take(index)), wide(subject.golden.take(index))
        step: np.ndarray | float = 1.0
        if is_float(dtype := subject.actual.layout.dtype):
            sizes = np.nan_to_num(np.abs([actual, golden]), posinf=0)
            step = float(ml_dtypes.finfo(dtype).eps) * sizes.max(axis=0).clip(np.median(sizes[1]))
        return cls(index, actual, golden, np.isin(index, even), 0.0, step)

    @classmethod
    def drawn(cls, rule: Rule, mismatches: np.ndarray, count: int) -> Self:
        """Up to `count` of the mismatches, and as many elements from anywhere."""
        layout = rule.subject.actual.layout
        size = layout.size - layout.guard
        even = np.random.default_rng(0).choice(size, min(size, count), replace=False)
        return cls.at(rule.subject, even, thinned(mismatches, size=count))

    @functools.cached_property
    def error(self) -> np.ndarray:
        return distance(self.actual, self.golden)

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return self.error > self.noise

    def is_reproduced_by(self, predict: Predict) -> bool:
        """Whether this is how the golden was made, which an unknown option would change."""
        off = distance(predict(self.index), self.golden) > self.noise
        return bool(off.sum() <= self.index.size / 20 + 1 and 4 * off.sum() <= self.wrong.sum())

    def explanation(self, hypotheses: Iterable[Hypothesis]) -> tuple[Fit, Fault] | None:
        """The hypothesis that fits best, if any does. The earlier of two equals wins."""
        best = None
        for kind, text, predict in hypotheses if self.wrong.any() else ():
            fit = self._fit(predict)
            if fit is not None and (best is None or fit < best[0]):
                best = fit, Fault(kind, text + ", in part of the output" * fit.partial)
                if not any(fit):
                    break
        return best

    def _fit(self, predict: Predict) -> Fit | None:
        few = np.flatnonzero(self.wrong)[:_SCREEN]
        room = np.broadcast_to(self.noise + self.step, self.index.shape)[few]
        if 2 * np.sum(distance(predict(self.index[few]), self.actual[few]) <= room) < few.size - 1:
            return None
        off = distance(predict(self.index), self.actual)
        fits = (self._within(off, self.noise + rough * self.step, rough) for rough in (False, True))
        return min((fit for fit in fits if fit is not None), default=None)

    def _within(self, off: np.ndarray, room: np.ndarray | float, rough: bool) -> Fit | None:
        telling, missed = self.error > 3 * room, off > room
        misses, spoilt = int(np.sum(missed & self.wrong)), int(np.sum(missed & ~self.wrong))
        if 4 * telling.sum() < self.wrong.sum() or misses > _MISSES * telling.sum():
            return None
        # A repeated error repeats its evidence, so it counts once.
        hits = np.flatnonzero(telling & ~missed)
        count, pairs = hits.size, bits(self.actual[hits]) ^ bits(self.golden[hits]) >> 32
        hits = hits[np.unique(pairs, return_index=True)[1]]
        steps = np.nan_to_num(self.error / (self.noise + self.step), posinf=1)[hits]
        evidence = np.log2(1 + steps).sum()
        if spoilt > _MISSES * np.sum(telling & self.even) + self.even.sum() // 256:
            varied = np.unique(self.actual[hits]).size > 2 and evidence > _EVIDENCE
            plain = varied and np.median(steps) > (2 if count > 64 and not rough else 8)
            return Fit(True, rough, misses) if plain else None
        # To foresee which elements are wrong is evidence too.
        evidence += count * np.log2(self.index.size / self.wrong.sum())
        evidence += count - hits.size if hits.size > 1 else 0
        return Fit(False, rough, misses + spoilt) if evidence > _EVIDENCE else None


def same(values: np.ndarray) -> np.ndarray:
    return values


def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """0 between equal infinities or two NaNs, and infinite where only one side is such."""
    equal = (one == other) | np.isnan(one) & np.isnan(other)
    return np.where(equal, 0, np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf))


ROUNDINGS: dict[str, Step] = {  # to whole numbers
    "truncated, not rounded to nearest": np.trunc,
    "rounded down, not to nearest": np.floor,
    "rounded up, not to nearest": np.ceil,
    "rounded with ties away from zero, not to even": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rounded with ties up, not to even": lambda x: np.floor(x + 0.5),
    "rounded with ties towards zero, not to even": lambda x: np.sign(x) * np.ceil(abs(x) - 0.5),
    "rounded by adding 0.5 and truncating": lambda x: np.trunc(x + 0.5),
}
NARROW = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16)))


def rounded(values: np.ndarray, dtype: np.dtype, how: Step = np.rint) -> np.ndarray:
    """To the values of a float type, as float64."""
    if how is not np.rint:
        info = ml_dtypes.finfo(dtype)
        unit = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)
        values = how(values / unit) * unit
    return wide(values.astype(dtype))
