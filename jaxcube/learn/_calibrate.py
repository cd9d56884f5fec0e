"""From a weight and its input to a quantized layer."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.arguments import flag, integer
from jaxcube.core.quantizer import E8M0
from jaxcube.core.rounding import keep_mantissa
from jaxcube.learn import _arguments as check
from jaxcube.learn._chunks import chunks, padded
from jaxcube.learn._closed_form import closed_form, usual_clip
from jaxcube.learn._gptq import for_noisy_input, quantize
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._refine import descend, log_noise, search_clip
from jaxcube.learn._schemes import SCHEMES, W4A4, Scheme, as_scheme
from jaxcube.learn._statistics import Sample, Statistics, batches
from jaxcube.learn._transform import Transform, deployable, single, with_clip_in_range
from jaxcube.ops import quant_matmul

_MOST_STEPS = 10**6
_SEARCH_TOKENS = 256


def calibrate(
    x: ArrayLike | Iterable[ArrayLike] | Statistics,
    w: Any,
    *,
    scheme: str = "w4a4",
    bias: Any = None,
    search: bool = True,
    gptq: bool = True,
    steps: int = 0,
    learning_rate: float = 5e-3,
    channel_scale: bool = True,
    ties: ArrayLike | None = None,
    start: Transform | None = None,
) -> Any:
    """A `QuantLinear` that stands in for `x @ w.T + bias`.

    The starting point, which `search=False, gptq=False` returns, is the closed form with clip
    ratios of 0.8, or more below 48 channels. No layer returned has a larger squared error than that
    on the calibration tokens: on all of them if `x` is an array, and otherwise on the weighted
    sample of the statistics. Every stage allows for later tokens that are active in channels or
    directions where these were quiet.

    Args:
        x: activations `[..., in]`, an iterable of such batches, or their `Statistics`.
        w: `[out, in]`. A list, tuple or dict of weights gives the like of layers, which share one
            transform and one activation clip.
        scheme: "w4a4" for FlatQuant with int4, "mxfp4" for FlatQuant with MXFP4, or "w8a8" for
            int8 with no factors. Only "w4a4" clips its activations.
        bias: `[out]`, or one for each weight, in the same form as `w`; any may be None.
        search: search the clip ratios: one for the activations, and one for each row of `w`. In
            MX, search the scale of each group of `w`.
        gptq: round the weights by GPTQ, and not to nearest.
        steps: gradient steps on the transform, through `fake_flat_quant`.
        learning_rate: Adam's rate at the first of those steps.
        channel_scale: False where the scale could be neither folded nor applied.
        ties: `[in]` integers. Channels with equal ones get one scale, so that `fold` can put it
            into the single output that feeds them, as under grouped-query attention.
        start: a transform to start from, in place of the closed form.
    """
    kind, steps = as_scheme(scheme), integer("steps", steps, 0, _MOST_STEPS)
    search, gptq = flag("search", search), flag("gptq", gptq)
    channel_scale = flag("channel_scale", channel_scale)
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate!r}")
    width, stream = (x.width, iter(())) if isinstance(x, Statistics) else batches(x)
    weights, biases = _linears(w, bias, width)  # all checks come ahead of the costly moments
    tied = None if ties is None else check.ties(ties, width)
    start = None if start is None else _checked_start(start, width, kind)
    so_far = x if isinstance(x, Statistics) else Statistics.empty(width)
    statistics = functools.reduce(Statistics.add, stream, so_far)
    if not statistics.count:
        raise ValueError("x must hold at least one token, got none")
    # Calibration reads neither, and each of their shapes would be compiled anew.
    statistics = dataclasses.replace(statistics, errors=None, opening=None)

    ends = np.cumsum([len(weight) for weight in weights.values()])
    with check.offline():
        stacked, units = stacked_weights(list(weights.values()), kind != W4A4)
        transforms = [start or closed_form(statistics, stacked, tied, channel_scale, kind.name)]
        if steps:
            rate = float(learning_rate)
            transforms.append(descend(transforms[0], stacked, statistics, tied, rate, steps))
        best, *others = _candidates(transforms, stacked, statistics, search, gptq)
        if others:
            best = _choose([best, *others], stacked, ends, _judged_on(x, statistics))

    weight, layers = check.on_host(best.weight), {}
    values, scales = (np.split(part, ends[:-1]) for part in weight)
    for key, codes, scale, unit in zip(weights, values, scales, check.on_host(units), strict=True):
        own = weight._replace(values=codes, scale=_times(scale, unit))
        layers[key] = QuantLinear(best.transform, *jax.device_put((own, biases[key])))
    if isinstance(w, Mapping):
        return layers
    if None in layers:
        return layers[None]
    return tuple(layers.values()) if isinstance(w, tuple) else list(layers.values())


def _times(scale: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The scales in the weight's own unit again. E8M0 has no zero, and stops at 2^-127."""
    least = 2.0**-127 if scale.dtype == E8M0 else 0
    return np.maximum(scale.astype(np.float64) * unit, least).astype(scale.dtype)


@jax.jit(static_argnums=1)
def stacked_weights(weights: list[Array], in_powers_of_two: bool) -> tuple[Array, Array]:
    """The weights in units in which each counts alike, and whose squares float32 holds."""

    def unit(w: Array) -> Array:
        largest = jnp.abs(w).max()
        size = jnp.where(largest > 0, largest * jnp.sqrt(jnp.square(w / largest).mean()), 1)
        return keep_mantissa(size, 0) if in_powers_of_two else size

    weights = [w.astype(jnp.float32) for w in weights]
    units = [unit(w) for w in weights]
    return jnp.concatenate([w / u for w, u in zip(weights, units, strict=True)]), jnp.stack(units)


@jax.jit
def _weight_rows(transform: Transform, w: Array) -> Array:
    return transform.for_weights()(w)


def _candidates(
    transforms: list[Transform], w: Array, statistics: Statistics, search: bool, gptq: bool
) -> Iterator[QuantLinear]:
    """The starting point, and then whatever may improve on it."""
    few = statistics.sample(_SEARCH_TOKENS)
    fixed, scheme = np.float32(usual_clip(transforms[0])), SCHEMES[transforms[0].scheme]
    for transform in transforms:
        rows = _weight_rows(transform, w)
        if transform is transforms[0] or not search:
            yield QuantLinear(transform, quantize(rows, scheme.quantizer, fixed))
        if search:
            transform = search_clip(transform, rows, few) if scheme == W4A4 else transform
            yield QuantLinear(transform, quantize(rows, scheme.quantizer, None))
        if gptq:
            rows, feedback = for_noisy_input(transform, rows, statistics, few)
            clip = None if search else fixed
            yield QuantLinear(transform, quantize(rows, scheme.quantizer, clip, feedback))


def _choose(
    candidates: list[QuantLinear], w: Array, ends: np.ndarray, sample: Sample
) -> QuantLinear:
    """The least noisy of the candidates that serve every weight as well as the first one does.

    `w` is the weights, one below the other, and `ends` the row at which each ends.
    """
    by_token: list[list[np.ndarray]] = [[] for _ in candidates]
    by_row = np.zeros((len(candidates), len(w)))
    for size, chunk in chunks(sample):
        wanted = _exact(chunk.x, w)
        for i, candidate in enumerate(candidates):
            tokens, rows = check.on_host(_squared_errors(candidate, chunk, wanted))
            by_token[i].append(tokens[:size])
            by_row[i] += rows
    by_weight = np.add.reduceat(by_row, [0, *ends[:-1]], axis=1)
    allowed = [0, *np.flatnonzero((by_weight <= by_weight[0]).all(1))]
    weights = padded(sample.weights)
    noise = check.on_host([log_noise(padded(np.concatenate(e)), weights) for e in by_token])
    return candidates[min(allowed, key=noise.__getitem__)]


@jax.jit
def _exact(x: Array, w: Array) -> Array:
    return x.astype(jnp.float32) @ w.T


@jax.jit
def _squared_errors(layer: QuantLinear, sample: Sample, wanted: Array) -> tuple[Array, Array]:
    errors = jnp.square(quant_matmul(layer.transform.quantize(sample.x), layer.weight) - wanted)
    return errors.sum(1), sample.weights @ errors


def _judged_on(x: Any, statistics: Statistics) -> Sample:
    """Every token of an array, and else the sample, on the host."""
    if hasattr(x, "shape"):
        tokens = check.on_host(check.floats("x", x)).reshape(-1, statistics.width)
        return Sample(tokens, np.ones(len(tokens), np.float32))
    return jax.tree.map(lambda a: a[: int(statistics.count)], check.on_host(statistics.sample()))


def _linears(w: Any, bias: Any, width: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The weights and the biases, checked, by key. That of a lone weight is None."""
    weights, biases = _by_key(w, 2), {} if bias is None else _by_key(bias, 1)
    if not weights:
        raise ValueError("w must hold at least one weight, got none")
    if not biases.keys() <= weights.keys():
        raise ValueError("bias must have the form of w: one for each weight, or None")
    for key, weight in weights.items():
        suffix = "" if key is None else f"[{key!r}]"
        weights[key] = weight = check.weight(f"w{suffix}", weight, width)
        if (b := biases.setdefault(key)) is not None:
            biases[key] = b = check.finite(f"bias{suffix}", b).copy()  # the layer keeps it
            if b.shape != weight.shape[:1]:
                raise ValueError(f"bias{suffix} must be [{len(weight)}], got shape {b.shape}")
    return weights, biases


def _by_key(value: Any, rank: int) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and all(v is None or np.ndim(v) >= rank for v in value):
        return dict(enumerate(value))
    return {None: value}


def _checked_start(start: Transform, width: int, scheme: Scheme) -> Transform:
    start = single(with_clip_in_range(start))
    if (start.p1 is not None) != scheme.has_factors:
        raise ValueError(f"start is for {start.scheme}, and does not suit the scheme {scheme.name}")
    start = start.replace(scheme=scheme.name, **({} if scheme == W4A4 else {"clip_ratio": 1.0}))
    if start.width != width:
        raise ValueError(f"start must take the {width} channels of x, got {start.width}")
    if start.size % scheme.quantizer.per_byte:
        raise ValueError(f"start must have an even size to pack codes in twos, got {start.size}")
    if np.ndim(start.clip_ratio):
        raise ValueError(f"start must have one clip ratio, got shape {start.clip_ratio.shape}")
    return single(deployable(jax.tree.map(jnp.array, start)))  # a copy, since the layers keep it
