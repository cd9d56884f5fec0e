"""Hypotheses for any op, in which each element of the output follows from the golden's."""

from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing.diagnosis._locate import in_words
from jaxcube.golden.comparing.diagnosis._trial import (
    NARROW,
    Hypothesis,
    Predict,
    Sample,
    Step,
    rounded,
)
from jaxcube.golden.comparing.rules._base import Subject
from jaxcube.golden.comparing.rules._product import keep_bits
from jaxcube.golden.files._storage import Elements, bits, is_float, wide

NIBBLES = "swapped nibbles: the even index belongs in the low four bits"
_ALONG_A_LINE = 15  # elements from which a row's or a column's own error is estimated


def changed_values(subject: Subject, sample: Sample) -> Iterator[Hypothesis]:
    def predict(change: Step, index: np.ndarray) -> np.ndarray:
        return wide(change(sample.golden[sample.index.searchsorted(index)]))

    for kind, text, change in _changes(subject.actual.layout.dtype, sample):
        yield Hypothesis(kind, text, partial(predict, change))


def _changes(dtype: np.dtype, sample: Sample) -> Iterator[tuple[str, str, Step]]:
    def stored(change: Step) -> Step:
        return lambda g: change(bits(g.astype(dtype))).view(dtype)

    if dtype == ml_dtypes.int4:
        text = "codes stored with an offset of 8: they should be two's complement"
        yield "offset", text, stored(lambda raw: raw ^ 8)
    elif not is_float(dtype) and dtype != ml_dtypes.uint4:  # packed codes, as bytes or words
        swap = stored(lambda raw: raw.view("u1") << 4 | raw.view("u1") >> 4)
        yield "nibbles", NIBBLES, swap
    if dtype.itemsize == 1 and dtype.kind in "iu":
        yield "offset", "codes stored with an offset of 128", stored(lambda raw: raw ^ 128)
    if dtype.itemsize > 1:
        yield "encoding", "swapped bytes: the output is big-endian", stored(np.ndarray.byteswap)
    for other in NARROW:
        if dtype in NARROW and other != dtype:
            text = f"wrong type: the output holds {other.name}, not {dtype.name}"
            yield "encoding", text, partial(lambda other, g: g.astype(other).view(dtype), other)
        if is_float(dtype) and dtype.itemsize > 1 and other != dtype:
            text = f"lost precision: the result has passed through {other.name}"
            yield "rounding", text, partial(rounded, dtype=other)

    low, high = np.fmin.reduce(sample.actual), np.fmax.reduce(sample.actual)
    ends = {"below": (low, sample.golden < low), "above": (high, sample.golden > high)}
    cut = [f"{side} {end:g}" for side, (end, beyond) in ends.items() if beyond.any()]
    text = f"clamped: the output holds nothing {' or '.join(cut)}, where the golden does"
    if np.isinf(sample.golden[sample.wrong]).all():
        text = "saturation: the output holds the largest finite value in place of infinity"
    if low < high:
        yield "clamp", text, lambda g: g.clip(low, high)
    yield "sign", "lost sign: the output is the golden's absolute value", np.abs
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        tiny, most = float(info.smallest_normal), float(info.max)
        if np.any(np.abs(sample.golden) >= tiny):
            yield (
                "rounding",
                "subnormal results are flushed to zero",
                lambda g: g * (abs(g) >= tiny),
            )
        text = "overflow: the output is infinite where the golden saturates"
        yield "clamp", text, lambda g: np.where(abs(g) == most, g * np.inf, g)
        used = int(np.bitwise_or.reduce(bits(sample.actual[sample.wrong].astype(dtype))))
        if 0 < (kept := info.nmant + 1 - (used & -used).bit_length()) < info.nmant:
            for how in (np.trunc, np.rint):
                text = f"lost precision: the output has only {kept} bits of mantissa"
                yield "rounding", text, partial(keep_bits, kept=kept, how=how)
        yield "factor", "reciprocal: the output is 1 over the golden", np.reciprocal

    usable = sample.wrong & np.isfinite(sample.error) & (sample.golden != 0)
    a, g = sample.actual[usable], sample.golden[usable]
    if np.unique(g).size > 1 and np.unique(a).size > 1:
        large = np.abs(g) >= np.median(np.abs(g))
        factor, offset = np.median(a[large] / g[large]), np.median(a - g)
        text = f"constant factor: the output is {factor:.6g} times the golden"
        yield "factor", text, lambda g: (g * factor).clip(low, high)
        text = f"constant offset: the output is the golden {offset:+.6g}"
        yield "offset", text, lambda g: (g + offset).clip(low, high)
        slope = np.sum((g - g.mean()) * a) / np.sum(np.square(g - g.mean()))
        rest = np.median(a - slope * g)
        text = f"constant factor and offset: the output is {slope:.4g} times the golden {rest:+.4g}"
        yield "factor", text, lambda g: (g * slope + rest).clip(low, high)


def misapplied_inputs(subject: Subject, inputs: dict[str, Elements]) -> Iterator[Hypothesis]:
    """An input with one value for each element, column or row is left out, or used twice."""
    rows, columns = subject.golden.layout.matrix
    uses: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "the output is a copy of {}": lambda _, value: value,
        "the output is the golden minus {}, as if it were not added": np.subtract,
        "the output is the golden plus {}, as if it were added once too often": np.add,
        "the output is the golden over {}, as if that factor were left out": np.divide,
        "the output is the golden times {}, as if that factor were applied once more": np.multiply,
    }

    def predict(use: str, source: Elements, every: int, index: np.ndarray) -> np.ndarray:
        values = source.take(index // every % source.layout.size)
        return uses[use](wide(subject.golden.take(index)), wide(values))

    for name, source in inputs.items():
        for size, every in {(rows * columns, 1), (columns, 1), (rows, columns), (1, 1)}:
            for use in uses if source.layout.size == size else ():
                yield Hypothesis("input", use.format(name), partial(predict, use, source, every))


def changed_lines(subject: Subject, sample: Sample) -> Iterator[Hypothesis]:
    """Each row or column has an error of its own, as from a wrong scale, bias or mean."""
    matrix = subject.golden.layout.matrix
    low, high = np.fmin.reduce(sample.actual), np.fmax.reduce(sample.actual)

    def predict(axis: int, kind: str, index: np.ndarray) -> np.ndarray:
        place: list[np.ndarray] = [each[:, None] for each in np.divmod(index, matrix[1])]
        # Other elements of the line, so that none predicts itself.
        hops = np.unique(np.linspace(1, matrix[axis] - 1, _ALONG_A_LINE).astype(int))
        place[axis] = (place[axis] + hops) % matrix[axis]
        others = place[0] * matrix[1] + place[1]
        a, g = (
            wide(side.take(others.ravel())).reshape(others.shape)
            for side in (subject.actual, subject.golden)
        )
        own, free = wide(subject.golden.take(index)), (low < a) & (a < high)
        if kind == "offset":
            return (own + np.median(a - g, axis=1)).clip(low, high)
        factor = np.sum(a * g, axis=1, where=free) / np.sum(g * g, axis=1, where=free)
        return (own * factor).clip(low, high)

    for axis, line in enumerate(("column", "row")):
        if matrix[axis] >= 4 and np.unique(sample.actual[sample.wrong]).size > 3:
            for kind, hint in {"offset": "bias or mean", "factor": "scale or sum"}.items():
                text = f"each wrong {line} is off by its own constant {kind}: check its {hint}"
                yield Hypothesis(kind, text, partial(predict, axis, kind))


def carried_over(
    subject: Subject, sample: Sample, blocks: list[int], bias: Predict | None = None
) -> Fault | None:
    """Each sum starts from an earlier one. A tile that begins a row may follow any other."""
    telling = sample.error > 8 * (sample.noise + sample.step)
    index, excess = sample.index[telling], (sample.actual - sample.golden)[telling]
    room = np.broadcast_to(sample.noise + 2 * sample.step, telling.shape)[telling]
    columns = subject.golden.layout.matrix[1]
    for back in dict.fromkeys(size * pitch for pitch in (1, columns) for size in blocks):
        there = (index - back).clip(0)
        earlier = wide(subject.actual.take(there)) - (bias(there) if bias else 0)
        fits = (np.abs(excess - earlier) <= room) & (index >= back)
        if np.unique(excess[fits]).size >= 12 and 2 * fits.sum() > index.size:
            where = in_words(subject.golden.layout, back)
            text = f"accumulator not cleared: sums start from the result that lies {where} before"
            return Fault("accumulator", text)
    return None


def one_step_off(subject: Subject, sample: Sample, may_be_rounding: bool) -> Fault | None:
    """Nearly every wrong value is the golden's neighbour, and on the same side."""
    dtype, differs = subject.actual.layout.dtype, sample.error > 0
    a, g = sample.actual[differs], sample.golden[differs]
    if dtype != subject.golden.layout.dtype or a.size < 20:
        return None
    ours, theirs = (bits(side.astype(dtype)).astype(int) for side in (a, g))
    steps = ours - theirs if is_float(dtype) else a - g
    sides = {
        "nearer to zero": np.abs(a) < np.abs(g),
        "further from zero": np.abs(a) > np.abs(g),
        "too low": a < g,
        "too high": a > g,
    }
    for side, there in sides.items():
        if np.mean(there & (np.abs(steps) == 1)) < 0.95:
            continue
        text, live = f"the wrong values are one step {side}", sample.even & (sample.golden != 0)
        if not may_be_rounding:
            return Fault("steps", text)
        if np.mean(theirs & 1) <= 0.05 and np.unique(g).size > 2:  # a tie leaves an even golden
            return Fault("rounding", f"rounding: {text}; ties should go to even")
        # A directed rounding moves about half of the values, small and large alike.
        small = live & (np.abs(sample.golden) <= np.median(np.abs(sample.golden[live])))
        shares = [np.mean(differs[some]) for some in (small, live) if some.sum() >= 32]
        if all(0.2 < share < 0.75 and share > 0.7 * shares[-1] for share in shares):
            return Fault("rounding", f"rounding: {text}; round to nearest, and check any scale")
        return Fault("steps", text)
    return None
