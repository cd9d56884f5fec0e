"""Hypotheses for FlatQuant: a few tokens are quantized again with one step changed."""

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

from jaxcube.core.integers import round_up
from jaxcube.golden.comparing._sides import Listing, wrong_size
from jaxcube.golden.comparing.diagnosis._trial import (
    NARROW,
    ROUNDINGS,
    Changes,
    Hypothesis,
    Sample,
    Step,
    Trial,
    rounded,
    same,
)
from jaxcube.golden.comparing.rules._base import E8M0, FP4, Rule
from jaxcube.golden.files._storage import WINDOW, Elements, wide

_F16, _BF16, _F32 = *NARROW, np.dtype(np.float32)
_TOKENS, _ELEMENTS = 24, 1 << 16  # that a sample may hold

type Product = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class _Transform:
    """`left(p1, u(right(x, p2)))`, as float32."""

    x: Elements
    p1: np.ndarray
    p2: np.ndarray
    u: Step
    read: Step = same
    right: Product = np.matmul
    left: Product = np.matmul
    p1_first: bool = False

    @functools.lru_cache(maxsize=4)  # noqa: B019, most hypotheses share the right transform
    def __call__(self, tokens: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape := self.x.layout.shape[1:])
        x = wide(np.stack([self.x.elements(k * size, (k + 1) * size) for k in tokens]))
        x = self.read(x.reshape(-1, *shape))
        if self.p1_first:
            return rounded(self.u(self.p1 @ x) @ self.p2, _F32)
        return rounded(self.left(self.p1, self.u(rounded(self.right(x, self.p2), _F32))), _F32)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Gives the values of one output, whose `dtype` says which."""

    transform: _Transform
    dtype: np.dtype
    per_token: int
    live: int
    ratio: float  # the clip ratio, or for FP4 dst_type_max
    y: Step
    z: Step = lambda z: rounded(z, _F16)
    part: Step = np.abs  # of Y, whose largest value is the peak
    peaks: Callable[[np.ndarray], np.ndarray] | None = None  # by token, in place of that
    top: float = 7
    rounding: Step = np.rint
    clamp: Step = lambda codes: codes.clip(-8, 7)
    block: int = 32

    def __call__(self, index: np.ndarray) -> np.ndarray:
        tokens, places = np.unique(index // self.per_token, return_inverse=True)
        y = self.y(self.transform(tuple(tokens.tolist())))
        values = self._fp4(y) if self.dtype in (E8M0, FP4) else self._int4(y, tokens)
        values = np.where(tokens[:, None] < self.live, values.reshape(tokens.size, -1), 0)
        return values[places, index % self.per_token]

    def _int4(self, y: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        peak = self.peaks(tokens) if self.peaks else self.part(y).max(axis=(1, 2))
        peak, ratio, top = (
            np.float32(peak)[:, None, None],
            np.float32(self.ratio),
            np.float32(self.top),
        )
        if self.dtype == _F32:
            return wide(peak * ratio / top)
        single = np.float32(y)
        z = single / (peak * (ratio / top)) if y.shape[1] == 1 else single * (top / ratio / peak)
        return np.nan_to_num(self.clamp(self.rounding(self.z(wide(z)))))

    def _fp4(self, y: np.ndarray) -> np.ndarray:
        y = y.reshape(len(y), -1)
        blocks = np.pad(y, ((0, 0), (0, -y.shape[1] % 64))).reshape(len(y), -1, self.block)
        peak = self.part(blocks).max(axis=-1, keepdims=True)
        fraction, exponent = np.frexp(peak)
        exponent = exponent - 3 + (self.ratio > 0) * (8 * fraction > self.ratio)
        if self.ratio not in (0, 6, 7):
            exponent = np.ceil(np.log2(peak / self.ratio))
        scales = np.where(peak > 0, 2.0**exponent * 7 / self.top, 0).clip(2.0**-127)
        if self.dtype == E8M0:
            return np.broadcast_to(scales, blocks.shape).reshape(len(y), -1)[:, ::32]
        return rounded((blocks / scales).clip(-6, 6), FP4, self.rounding)


def hypotheses(rule: Rule, case: Listing, mismatches: np.ndarray) -> Trial:
    options, layout = case.manifest.options, rule.subject.golden.layout
    x, p1, p2, *_ = case.inputs().values()
    (count, m, n), mx = x.layout.shape, layout.dtype in (E8M0, FP4)
    transform = _Transform(
        x,
        wide(p1.elements(0, m * m)).reshape(m, m),
        np.eye(n) if options.get("no_p2") else wide(p2.elements(0, n * n)).reshape(n, n),
        partial(rounded, dtype=x.layout.dtype),
    )
    groups, kind = options.get("group_list") or [count], options.get("group_list_type", 0)
    live = (groups[-1], sum(groups), sum(groups[1::2]))[kind]
    ratio, size = options["dst_type_max" if mx else "clip_ratio"], layout.size // count
    y = partial(rounded, dtype=_BF16 if mx else _F16)
    right = _Kernel(transform, layout.dtype, size, live, ratio, y)

    most = max(min(_TOKENS, _ELEMENTS // (m * n)), 1 if size > 1 else 4)
    pick = np.random.default_rng(0)
    tokens = pick.permutation(np.unique(mismatches // size))[:most]
    if size == 1:  # a scale says little, so the right ones have their say too
        sample = Sample.at(
            rule.subject, pick.choice(count, min(count, most), replace=False), tokens
        )
        sizes = np.nan_to_num(np.abs(sample.actual), posinf=0)
        step = float(ml_dtypes.finfo(x.layout.dtype).eps) * sizes
        sample = copy.replace(sample, noise=2**-21 * sizes, step=step)
    else:
        whole = (tokens[:, None] * size + np.arange(size)).ravel()
        sample = Sample.at(rule.subject, whole, whole[:0])
    return sample, right, _others(right, case, sample)


def _others(right: _Kernel, case: Listing, sample: Sample) -> Iterator[Hypothesis]:
    def changed(kind: str, text: str, **changes: Any) -> Hypothesis:
        return Hypothesis(kind, text, copy.replace(right, **changes))

    tokens, m, n = right.transform.x.layout.shape
    yield changed(
        "scale", "the group list is ignored: tokens past its total are written", live=tokens
    )
    yield changed("scale", "wrong peak: the largest value, not the largest magnitude", part=same)
    # A scale that is slightly off moves the ties, just as a wrong tie rule does.
    for text, how in () if _scales_differ(case) else ROUNDINGS.items():
        yield changed("rounding", f"rounding: the codes are {text}", rounding=how)
    if right.dtype in (E8M0, FP4):
        yield changed("scale", "dst_type_max is ignored", ratio=0)
        yield changed("scale", "wrong scale: its exponent is one too high", top=3.5)
        yield changed("scale", "wrong scale: its exponent is one too low", top=14)
        yield changed(
            "scale", "wrong scale: its exponent is rounded up, as for a limit of 6", ratio=6
        )
        for block in (16, 64):
            yield changed("scale", f"wrong scale: a block has {block} values, not 32", block=block)
    else:
        yield from (changed(kind, text, **what) for kind, text, what in _int4(right, case, m, n))
    yield changed("rounding", "rounding: Y, the second product, is not rounded to 16 bits", y=same)
    for dtype in NARROW:
        text = f"rounding: Y, the second product, is rounded to {dtype.name}"
        yield changed("rounding", text, y=partial(rounded, dtype=dtype))
        text = f"rounding: Y, the second product, is truncated to {dtype.name}"
        yield changed("rounding", text, y=partial(rounded, dtype=dtype, how=np.trunc))
    for kind, text, what in _transforms(right.transform, m, n):
        yield changed(kind, text, transform=copy.replace(right.transform, **what))
    if right.dtype == ml_dtypes.int4:
        z = copy.replace(right, rounding=same, clamp=same)(sample.index)
        free = (np.abs(sample.actual) < 7) & (np.abs(z) < 6)
        gain = np.sum(z * z, where=free) / np.sum(z * sample.actual, where=free)
        if 0.01 < abs(np.log(gain)) < 1:
            text = f"wrong scale or clip ratio: the codes fit {gain:.3g} times the golden's scale"
            yield changed("scale", text, ratio=right.ratio * gain)


def _scales_differ(case: Listing) -> bool:
    output = case.manifest.outputs[0]
    sides = [*map(Listing.of(case.folder, case.manifest, output).raw, (output.path, output.golden))]
    if any(map(wrong_size, sides)):
        return False
    ratios = np.divide(*(wide(side.elements(0, min(side.layout.size, 256))) for side in sides))
    return bool(2 * np.sum(np.abs(ratios - 1) > 2**-20) > np.isfinite(ratios).sum())


def _int4(right: _Kernel, case: Listing, m: int, n: int) -> Changes:
    clamps: dict[str, Step] = {
        "the codes are clamped at -7, not at -8": partial(np.clip, min=-7, max=7),
        "the codes are not clamped, and wrap around": lambda code: (code + 8) % 16 - 8,
        "the codes are clamped at 8, which wraps to -8": lambda c: (c.clip(-8, 8) + 8) % 16 - 8,
    }
    yield from (("clamp", text, {"clamp": clamp}) for text, clamp in clamps.items())
    yield "rounding", "rounding: Y over the scale is not rounded to float16", {"z": same}
    for text, power in {"ignored": 0, "applied twice": 2, "inverted": -1}.items():
        yield "scale", f"the clip ratio is {text}", {"ratio": right.ratio**power}
    for top in (8, 7.5, 15, 127):
        yield "scale", f"wrong scale: the peak is divided by {top}, not by 7", {"top": top}

    def only(part: Any, flat: bool = False) -> Step:
        return lambda y: np.abs(y.reshape(len(y), 1, -1) if flat else y)[part]

    for name, size, axis in (("rows", m, 1), ("columns", n, 2), ("elements", m * n, 2)):
        blocks = [1 << power for power in range(3, 14)]
        counts = {1, size // 2, size - 1, *blocks, *(size - size % block for block in blocks)}
        for count in sorted(count for count in counts if 0 < count < size)[::-1]:
            for end, part in (("first", slice(count)), ("last", slice(-count, None))):
                text = f"wrong peak: it covers only the {end} {count} of a token's {size} {name}"
                where = (slice(None),) * axis + (part,)
                yield "scale", text, {"part": only(where, name == "elements")}
    yield "scale", "wrong peak: it covers every second element", {"part": only(np.s_[..., ::2])}

    # The golden's scales give the peaks of other tokens.
    scales = Listing.of(case.folder, case.manifest, first := case.manifest.outputs[0]).raw(
        first.golden
    )
    if (tokens := scales.layout.size) > WINDOW:
        return
    peaks = rounded(wide(scales.elements(0, tokens)) * 7 / right.ratio, _F16)
    share = (first.core or (tokens,))[0]
    by_core = np.pad(peaks, (0, -tokens % min(share, tokens))).reshape(-1, min(share, tokens))
    for text, others in {
        "from a peak that is not reset between tokens": np.maximum.accumulate(peaks),
        "from a peak that is not reset between a core's tokens": np.maximum.accumulate(
            by_core, axis=1
        ),
        "that of the token before": np.roll(peaks, 1),
        "that of the next token": np.roll(peaks, -1),
        "that of the first token": peaks[:1].repeat(tokens),
        "that of the core's first token": by_core[:, 0].repeat(by_core.shape[1]),
        "the largest of all tokens": np.full(tokens, peaks.max()),
    }.items():
        yield "scale", f"wrong scale: it is {text}", {"peaks": others.take}


def _transforms(right: _Transform, m: int, n: int) -> Changes:
    p1, p2 = right.p1, right.p2
    readings: dict[str, dict[str, Any]] = {
        "p1 transposed": {"p1": p1.T},
        "p2 transposed": {"p2": p2.T},
        "both factors transposed": {"p1": p1.T, "p2": p2.T},
        "p1 left out": {"p1": np.eye(m)},
        "p2 left out": {"p2": np.eye(n)},
        "both factors left out": {"p1": np.eye(m), "p2": np.eye(n)},
        "each token of x transposed": {"read": lambda x: x.reshape(-1, n, m).swapaxes(1, 2)},
    }
    if m == n:
        readings["p1 and p2 swapped"] = {"p1": p2, "p2": p1}
        readings["p1 used for both factors"] = {"p2": p1}
        readings["p2 used for both factors"] = {"p1": p2}
    for name, factor, other in (("p1", p1, n), ("p2", p2, m)):
        size = len(factor)
        for pitch in {other, round_up(size, 16), round_up(size, 32)} - {size}:
            place = np.arange(size)[:, None] * pitch + np.arange(size)
            text = f"{name} read with a stride of {pitch}, not {size}"
            readings[text] = {name: factor.take(place, mode="wrap")}
        losses = {1, size // 2, 16, *(size % block for block in (8, 16, 32, 64))}
        for lost, end in itertools.product(sorted(losses & set(range(1, size))), ("last", "first")):
            mask = (np.arange(size) >= lost)[:: -1 if end == "last" else 1]
            text = f"a product with {name} that leaves out its {end} {lost} of {size} terms"
            readings[text] = {name: factor * (mask if name == "p1" else mask[:, None])}
    for text, changes in readings.items():
        yield "misread", f"misread input: the output fits {text}", changes

    first = "rounding: U, the first product, is"
    yield "rounding", f"{first} not rounded to 16 bits", {"u": same}
    yield (
        "rounding",
        "rounding: p1 is applied before p2, so another product is rounded",
        {"p1_first": True},
    )
    for dtype in NARROW:
        yield "rounding", f"{first} rounded to {dtype.name}", {"u": partial(rounded, dtype=dtype)}
    for text, how in ROUNDINGS.items():
        change = partial(rounded, dtype=right.x.layout.dtype, how=how)
        yield "rounding", f"{first} {text}", {"u": change}
    for terms in (_F32, dtype := right.x.layout.dtype):
        narrow = partial(_narrow_product, dtype, terms)
        one = {"first product": ["right"], "second product": ["left"]}
        for text, sides in (one | {"products": ["left", "right"]}).items():
            text = f"narrow accumulator: {dtype.name} holds the sums of the {text}"
            yield "accumulator", text, dict.fromkeys(sides, narrow)


def _narrow_product(sums: np.dtype, terms: np.dtype, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total = np.zeros((), sums)
    for k in range(a.shape[-1]):
        term = (a[..., k, None] * b[..., k, None, :]).astype(terms)
        total = (total.astype(_F32) + term.astype(_F32)).astype(sums)
    return wide(total)
