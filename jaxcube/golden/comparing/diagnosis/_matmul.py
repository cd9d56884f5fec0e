"""Hypotheses for matmul and W4A8: a few elements are summed again with one thing changed."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.golden.comparing._sides import Listing
from jaxcube.golden.comparing.diagnosis._places import folded, fractal_views
from jaxcube.golden.comparing.diagnosis._trial import (
    NARROW,
    ROUNDINGS,
    Changes,
    Hypothesis,
    Predict,
    Sample,
    Step,
    Trial,
    distance,
    rounded,
    same,
)
from jaxcube.golden.comparing.rules._base import Rule
from jaxcube.golden.comparing.rules._levels import ROUNDOFF
from jaxcube.golden.comparing.rules._product import keep_bits
from jaxcube.golden.files._storage import WINDOW, Elements, is_float, wide

_LONGEST_SUM = 1 << 16
_MOST_BYTES = 1 << 26  # of an operand that is read again for every way to misread it
_BLOCKS = [1 << power for power in range(3, 11)]


@dataclasses.dataclass(frozen=True)
class _Operand:
    """How a kernel reads A or B. A line is a row of A or a column of B."""

    source: Elements
    lines: int
    k: int
    k_first: bool
    pitch: int
    line: Step = same
    ks: Step = same
    place: Step = same
    value: Step = same

    @functools.lru_cache(maxsize=6)  # noqa: B019, most hypotheses read the operands rightly
    def __call__(self, batches: tuple[int, ...], lines: tuple[int, ...]) -> np.ndarray:
        line, ks = self.line(np.array(lines))[:, None], self.ks(np.arange(self.k))
        index = self.place(ks * self.pitch + line if self.k_first else line * self.pitch + ks)
        layout = self.source.layout
        index = index + np.array(batches)[:, None] * math.prod(layout.shape[-2:])
        return self.value(wide(_gathered(self.source, index % layout.size)))


def _gathered(source: Elements, index: np.ndarray) -> np.ndarray:
    """Like `take`, for so many elements that a window is quicker to read whole."""
    order = np.argsort(index // WINDOW, axis=None, kind="stable")
    places, values = index.take(order), np.empty(index.size, source.layout.dtype)
    for here in np.split(np.arange(index.size), np.flatnonzero(np.diff(places // WINDOW)) + 1):
        wanted = places[here]
        low, high = int(wanted.min()), int(wanted.max()) + 1
        few = 4096 * wanted.size < high - low
        values[order[here]] = (
            source.take(wanted) if few else source.elements(low, high)[wanted - low]
        )
    return values.reshape(index.shape)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    a: _Operand
    b: _Operand
    biases: Callable[[np.ndarray, np.ndarray], np.ndarray]  # by row and column
    shape: tuple[int, ...]  # of the output
    dtype: np.dtype
    scale: float
    offset: float
    saturate: bool
    total: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda terms, bias: terms.sum(1) + bias
    rounding: Step = np.rint

    def terms(self, index: np.ndarray) -> np.ndarray:
        batch, row, column = (tuple(each.tolist()) for each in self._place(index))
        return self.a(batch, row) * self.b(batch, column)

    def bias(self, index: np.ndarray) -> np.ndarray:
        return self.biases(*self._place(index)[1:])

    def _place(self, index: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.unravel_index(index, (math.prod(self.shape[:-2]), *self.shape[-2:]))

    def __call__(self, index: np.ndarray) -> np.ndarray:
        total = self.total(self.terms(index), self.bias(index))
        if self.dtype == np.int32:
            return total
        y = wide(np.float32(total) * np.float32(self.scale))
        if is_float(self.dtype):
            most = float(ml_dtypes.finfo(self.dtype).max) if self.saturate else np.inf
            return rounded(y.clip(-most, most), self.dtype, self.rounding)
        y, limits = self.rounding(np.nan_to_num(y)), np.iinfo(self.dtype)
        if self.saturate:
            return (y.clip(-256, 255) + self.offset).clip(limits.min, limits.max)
        return (y + self.offset - limits.min) % 256 + limits.min


def hypotheses(rule: Rule, case: Listing, mismatches: np.ndarray) -> Trial:
    options, layout, inputs = case.manifest.options, rule.subject.golden.layout, case.inputs()
    (a, b, *_), (m, n, k) = inputs.values(), (options[size] for size in "mnk")
    if k > _LONGEST_SUM:
        raise ValueError("the sums are too long to work out again")
    bias = next((each for name, each in inputs.items() if "bias" in name), None)
    scale = np.array(options["scale"] or 1.0)
    right = _Kernel(
        _Operand(a, m, k, options["transpose_a"], a.layout.shape[-1]),
        _Operand(b, n, k, not options["transpose_b"], b.layout.shape[-1]),
        lambda _, column: wide(bias.take(column % n)) if bias else np.zeros(column.size),
        layout.shape,
        layout.dtype,
        float(scale),
        np.rint(options.get("offset") or 0),
        options.get("saturate") or not is_float(layout.dtype),
    )
    sample = Sample.drawn(rule, mismatches, min(64, 16 * _LONGEST_SUM // k))
    # The manifest leaves these details to the chip, so the golden settles them.
    chips = [
        _with_values(copy.replace(right, scale=float(each)), partial(keep_bits, kept=kept))
        for each in (scale, keep_bits(scale, 10, np.trunc))
        for kept in ((11, 10) if options.get("hf32") else (None,))
    ]
    misfits = [distance(chip(sample.index), sample.golden) for chip in chips]
    right = chips[np.nan_to_num(misfits, posinf=0).sum(axis=1).argmin()]
    if is_float(a.layout.dtype) and is_float(layout.dtype) and case.output.rule != Rule.name:
        terms = right.terms(sample.index)
        size = np.linalg.norm(terms, axis=1) + np.abs(terms.sum(axis=1) + right.bias(sample.index))
        noise = 2 * ROUNDOFF * math.sqrt(k) * size * abs(right.scale)
        sample = copy.replace(sample, noise=np.nan_to_num(noise, posinf=0))
    sizes = [*(case.output.tile or (16, 16)), *(case.output.core or (m, n)), *_BLOCKS]
    changes = (
        *_write_out(right, float(scale)),
        *(_biases(right, sample, sizes) if bias else ()),
        *_parts_of_k(right, sample),
        *_readings(right, sizes),
        *(_precisions(right) if is_float(a.layout.dtype) else ()),
    )
    others = (Hypothesis(kind, text, copy.replace(right, **what)) for kind, text, what in changes)
    return sample, right, others


def bias_of(kernel: Predict) -> Predict | None:
    """What the bias adds to each element of the output."""
    if not isinstance(kernel, _Kernel):
        return None
    return lambda index: kernel.bias(index) * kernel.scale


def _with_values(kernel: _Kernel, value: Step) -> _Kernel:
    a, b = (copy.replace(operand, value=value) for operand in (kernel.a, kernel.b))
    return copy.replace(kernel, a=a, b=b)


def _write_out(right: _Kernel, scale: float) -> Changes:
    for text, how in ROUNDINGS.items():
        yield "rounding", f"rounding: the results are {text}", {"rounding": how}
    text = "overflow: results out of range do not saturate"
    if not right.saturate:
        text = "saturation: the output holds the largest finite value in place of infinity"
    yield "clamp", text, {"saturate": not right.saturate}
    yield "scale", "the scale is left out", {"scale": 1.0}
    yield "scale", "the offset is left out", {"offset": 0}
    yield (
        "scale",
        "the scale keeps all its bits: write the case with --full-scale",
        {"scale": scale},
    )
    cut = float(keep_bits(np.array(scale), 10, np.trunc))
    yield "scale", "the scale is cut to 10 mantissa bits, as the cube does", {"scale": cut}


def _excess(right: _Kernel, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The wrong elements that are finite, and by how much their sums are too high."""
    usable = sample.wrong & np.isfinite(sample.error)
    return sample.index[usable], (sample.actual - sample.golden)[usable] / right.scale


def _biases(right: _Kernel, sample: Sample, sizes: list[int]) -> Changes:
    def change(text: str, bias: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Any:
        return "bias", text, {"biases": bias}

    own, (index, excess) = right.biases, _excess(right, sample)
    yield change("the bias is dropped", lambda i, j: 0 * own(i, j))
    yield change("the bias is subtracted", lambda i, j: -own(i, j))
    times = 1 + np.rint(excess @ right.bias(index) / np.square(right.bias(index)).sum())
    if times > 1:
        text = "twice" if times == 2 else f"{times:g} times, as if once for each block of K"
        yield change(f"the bias is added {text}", lambda i, j: times * own(i, j))
    yield change("the bias is added after the scale", lambda i, j: own(i, j) / right.scale)
    yield change("the bias is indexed by row, not by column", lambda i, j: own(j, i))
    yield change("the first bias is used for every column", lambda i, j: own(i, 0 * j))
    for by in (-1, 1):
        text = f"the bias is shifted: column j gets that of column j{by:+}"
        yield change(text, partial(lambda by, i, j: own(i, j + by), by))
    for core, size in itertools.product((right.b.lines, sizes[3]), sizes):
        text = f"the bias lacks its tile's offset: it starts again every {min(core, size)} columns"
        yield change(text, partial(lambda core, size, i, j: own(i, j % core % size), core, size))
    for dtype in NARROW:
        text = f"the bias is narrowed to {dtype.name}"
        yield change(text, partial(lambda dtype, i, j: rounded(own(i, j), dtype), dtype))


def _parts_of_k(right: _Kernel, sample: Sample) -> Changes:
    """Finds the run of terms whose loss, or whose doubling, comes nearest to the errors."""

    def weighted(weights: np.ndarray) -> dict[str, Any]:
        return {"total": lambda terms, bias: terms @ weights + bias}

    (index, excess), k = _excess(right, sample), right.a.k
    ks, terms = np.arange(k + 1), right.terms(sample.index)[np.isin(sample.index, index)]
    sums = np.pad(np.cumsum(terms[:16], axis=1), ((0, 0), (1, 0)))
    runs = [(0 * ks, ks), (ks, 0 * ks + k), (ks[:-1], ks[1:])]
    runs += [(ks[:-1:8], (ks[:-1:8] + size).clip(max=k)) for size in range(8, 520, 8)]
    starts, stops = np.concatenate(runs, axis=1)
    for weight, words in ((0, "left out"), (2, "added twice"), (-1, "subtracted")):
        misfit = np.zeros(starts.size)
        for row, error in zip(sums, excess, strict=False):
            misfit += np.abs((weight - 1) * (row[stops] - row[starts]) - error)
        start, stop = starts[best := np.argmin(misfit)], stops[best]
        if 0 < stop - start < k:
            part = f"terms {start}:{stop} of K"
            if start == 0 or stop == k:
                part = f"the {'last' if start else 'first'} {stop - start} of K"
            text = f"wrong sum: the output fits {part} {words}"
            if not (start or weight) and 2 * stop >= k:
                text += ", as if each block of K overwrote the accumulator"
            inside = (start <= ks[:-1]) & (ks[:-1] < stop)
            yield "misread", text, weighted(np.where(inside, weight, 1))
    for size in (1, *_BLOCKS):
        for odd in (0, 1) if 2 * size < k else ():
            text = f"wrong sum: the output fits every second block of {size} of K left out"
            yield "misread", text, weighted(ks[:-1] // size % 2 == odd)
        if 1 < size < k:
            text = f"wrong sum: the output fits blocks of {size} of K that overlap by one term"
            yield "misread", text, weighted(1 + (ks[:-1] % size == 0) * (ks[:-1] > 0))
        for end, place in (("first", 0), ("last", size - 1)) if 1 < size < k else ():
            text = f"wrong sum: the output fits the {end} term of every {size} of K left out"
            kept = ks[:-1] % size != place
            yield "misread", text, weighted(kept)
            yield "misread", text, weighted(kept & (ks[:-1] < k - (place > 0)))
    for longer in sorted({k + 1, *(round_up(k, size) for size in _BLOCKS[:5])} - {k}):
        text = f"wrong sum: the output fits {longer - k} terms from beyond the end of K added"
        a, b = (copy.replace(operand, k=longer) for operand in (right.a, right.b))
        yield "misread", text, {"a": a, "b": b}


def _readings(right: _Kernel, sizes: list[int]) -> Changes:
    for key, operand in {"a": right.a, "b": right.b}.items():
        found = _misreadings(key.upper(), operand, [right.a.lines, right.b.lines], sizes)
        for text, changes in found:
            text = f"misread input: the output fits {text}"
            yield "misread", text, {key: copy.replace(operand, **changes)}
            if operand.source.layout.nbytes > _MOST_BYTES:
                break
    a, b = right.a, right.b
    if a.source.layout == b.source.layout:
        swapped = {"a": copy.replace(a, source=b.source), "b": copy.replace(b, source=a.source)}
        yield "misread", "misread input: the output fits A and B swapped", swapped
    for size in (size for size in _BLOCKS if size < a.k):
        again: dict[str, Any] = {"ks": partial(_wrapped, size)}
        text = f"misread input: the output fits the first {size} of K used for every block"
        yield "misread", text, {"a": copy.replace(a, **again), "b": copy.replace(b, **again)}


def _misreadings(
    name: str, right: _Operand, extents: list[int], sizes: list[int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    layout, lines = right.source.layout, "rows" if name == "A" else "columns"
    other = right.k if right.k_first else right.lines
    yield f"{name} read as if it were transposed", {"k_first": not right.k_first, "pitch": other}
    if layout.packed:
        yield f"{name}'s nibbles swapped", {"place": lambda index: index ^ 1}
    if not is_float(layout.dtype):
        span = 16 if layout.packed else 256
        yield f"{name}'s codes read as unsigned", {"value": lambda codes: codes % span}
        yield f"{name}'s codes read with an offset", {"value": lambda c: c % span - span // 2}
    for dtype in NARROW if layout.dtype in NARROW else ():
        misread = partial(lambda dtype, v: wide(v.astype(layout.dtype).view(dtype)), dtype)
        yield f"{name}'s bits read as {dtype.name}", {"value": misread}
    own = right.pitch
    aligned = (round_up(own, size) for size in _BLOCKS[:6])
    for pitch in sorted({*extents, right.k, own - 1, own + 1, *aligned, *sizes[:4]} - {own, 0}):
        if pitch < layout.size:
            yield f"{name} read with a stride of {pitch}, not {own}", {"pitch": pitch}
    for format, _, view in fractal_views(layout):
        if math.prod(view) == math.prod(layout.shape[-2:]):
            yield f"{name} read as if it were {format}", {"place": partial(folded, view, format)}
    for by in (-1, 1):
        yield f"{name} read from {by:+} element off", {"place": partial(np.add, by)}
    for size in sorted(set(sizes)):
        again, stale = (partial(change, size) for change in (_wrapped, _lagging))
        if size < right.lines:
            yield f"the first {size} {lines} of {name} used again and again", {"line": again}
        if size < right.k:
            yield f"{name}'s first {size} of K used for every block", {"ks": again}
            yield f"{name} one block of {size} behind along K, as if stale", {"ks": stale}


def _wrapped(size: int, numbers: np.ndarray) -> np.ndarray:
    return numbers % size


def _lagging(size: int, numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers < size, numbers, numbers - size)


def _precisions(right: _Kernel) -> Changes:
    names = {11: "HF32", 10: "10 mantissa bits, as in HF32 or float16", 7: "bfloat16"}
    for kept, name in names.items():
        for word, how in (("rounded", np.rint), ("truncated", np.trunc)):
            narrow = _with_values(right, partial(keep_bits, kept=kept, how=how))
            text = f"lost precision: the operands are {word} to {name}"
            yield "rounding", text, {"a": narrow.a, "b": narrow.b}
    for dtype in NARROW:
        cut, name = partial(rounded, dtype=dtype), dtype.name
        totals = {
            "the sum is rounded to {} before the bias": lambda cut, t, b: cut(t.sum(1)) + b,
            "the sum and the bias are rounded to {}": lambda cut, t, b: cut(t.sum(1)) + cut(b),
            "the result passes through {}": lambda cut, t, b: cut(t.sum(1) + b),
            "each product is rounded to {}": lambda cut, t, b: cut(t).sum(1) + b,
        }
        for text, rough in totals.items():
            yield "rounding", f"lost precision: {text.format(name)}", {"total": partial(rough, cut)}
        for size in (size for size in (1, *_BLOCKS) if size < right.a.k):
            text = f"narrow accumulator: {name} holds the sums"
            text += f", after each {size} terms" * (size > 1)
            for parts in (same, cut):
                for order in ("last", "first", "narrow"):
                    total = partial(_narrow_total, cut, parts, size, order)
                    yield "accumulator", text, {"total": total}


def _narrow_total(
    cut: Step, parts: Step, size: int, order: str, terms: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """The bias comes "first" or "last" in the sum, or last and "narrow" like the rest."""
    total = cut(bias) if order == "first" else np.zeros_like(bias)
    starts = size * np.arange(ceil_div(terms.shape[1], size))
    for part in parts(np.add.reduceat(terms, starts, axis=1)).T:
        total = cut(np.float32(total + part))
    return total + {"first": 0, "last": bias, "narrow": cut(bias)}[order]
