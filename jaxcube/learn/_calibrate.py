"""From a weight and its input to a W4A4 layer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.learn import _arguments as check
from jaxcube.learn._closed_form import CLIP, closed_form
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._refine import descend, log_noise, search_clip
from jaxcube.learn._rounding import for_noisy_input, quantize, row_clips, weight_rows
from jaxcube.learn._statistics import Sample, Statistics, chunks
from jaxcube.learn._transform import Transform, check_invertible, deployable
from jaxcube.ops import Quantized, quant_matmul

_SEARCH_TOKENS = 256


def calibrate(
    x: ArrayLike | Iterable[ArrayLike] | Statistics,
    w: Any,
    *,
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
    ratios of 0.8. No layer returned has a larger squared error than that on the calibration tokens:
    on all of them if `x` is an array, and otherwise on the weighted sample of the statistics.

    Args:
        x: activations `[..., in]`, an iterable of such batches, or their `Statistics`.
        w: `[out, in]`. A list, tuple or dict of weights gives the like of layers, which share one
            transform and one activation clip.
        bias: `[out]`, or one for each weight, in the same form as `w`; any may be None.
        search: search the clip ratios: one for the activations, and one for each row of `w`.
        gptq: round the weights by GPTQ, and not to nearest.
        steps: gradient steps on the transform, through `fake_flat_quant`.
        learning_rate: Adam's rate at the first of those steps.
        channel_scale: False where the scale could be neither folded nor applied.
        ties: `[in]` integers. Channels with equal ones get one scale, so that `fold` can put it
            into the single output that feeds them, as under grouped-query attention.
        start: a transform to start from, in place of the closed form.
    """
    steps = check.count("steps", steps, 0)
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}")
    statistics = x if isinstance(x, Statistics) else Statistics.of(x)
    if not statistics.count:
        raise ValueError("x must hold at least one token, got none")
    width = statistics.width
    names, weights, biases = _linears(w, bias, width)
    tied = None if ties is None else jnp.asarray(check.ties(ties, width))

    # Each weight counts alike, and none is so large or small that its squares leave float32.
    units = [_unit(weight) for weight in weights]
    stacked = jnp.concatenate([weight / unit for weight, unit in zip(weights, units, strict=True)])
    ends = np.cumsum([len(weight) for weight in weights])

    with check.offline():
        if start is None:
            start = closed_form(statistics, stacked, tied, channel_scale)
        else:
            start = _checked_start(start, width)
        transforms = [start]
        if steps:
            sample = statistics.sample()
            transforms.append(descend(start, stacked, sample, tied, learning_rate, steps))
        candidates = list(_candidates(transforms, stacked, statistics, search, gptq))
        if isinstance(x, np.ndarray | Array):
            tokens = check.floats("x", x).reshape(-1, width)
            best = _best(
                candidates, stacked, ends, Sample(tokens, jnp.ones(len(tokens), "float32"))
            )
        else:
            best = _best(candidates, stacked, ends, statistics.sample())

    values, scales = (jnp.split(part, ends[:-1]) for part in best.weight)
    layers = [
        QuantLinear(best.transform, Quantized(values[i], scales[i] * units[i]), biases[i])
        for i in range(len(names))
    ]
    if isinstance(w, Mapping):
        return dict(zip(names, layers, strict=True))
    return layers[0] if names == [None] else tuple(layers) if isinstance(w, tuple) else layers


def _candidates(
    transforms: list[Transform], w: Array, statistics: Statistics, search: bool, gptq: bool
) -> Iterator[QuantLinear]:
    """The starting point, and then whatever may improve on it."""
    few = statistics.sample(_SEARCH_TOKENS)
    fixed = np.full(len(w), CLIP, np.float32)
    for transform in transforms:
        rows = weight_rows(transform, w)
        if transform is transforms[0] or not search:
            yield QuantLinear(transform, quantize(rows, fixed))
        if search:
            transform = search_clip(transform, rows, few)
            yield QuantLinear(transform, quantize(rows, row_clips(rows)))
        if gptq:
            rows, feedback = for_noisy_input(transform, rows, statistics, few)
            clips = row_clips(rows) if search else fixed
            yield QuantLinear(transform, quantize(rows, clips, feedback))


def _best(candidates: list[QuantLinear], w: Array, ends: np.ndarray, sample: Sample) -> QuantLinear:
    """The least noisy of the candidates that serve every weight as well as the first one does."""
    if len(candidates) == 1:
        return candidates[0]
    by_token: list[list[np.ndarray]] = [[] for _ in candidates]
    by_row = np.zeros((len(candidates), len(w)))
    for size, chunk in chunks(sample):
        wanted = jnp.inner(chunk.x.astype(jnp.float32), w)
        for i, candidate in enumerate(candidates):
            tokens, rows = _squared_errors(candidate, chunk, wanted)
            by_token[i].append(np.asarray(tokens)[:size])
            by_row[i] += np.asarray(rows)
    by_weight = np.add.reduceat(by_row, [0, *ends[:-1]], axis=1)
    allowed = [0, *np.flatnonzero((by_weight <= by_weight[0]).all(1))]
    return candidates[
        min(allowed, key=lambda i: float(log_noise(np.concatenate(by_token[i]), sample.weights)))
    ]


@jax.jit
def _squared_errors(layer: QuantLinear, sample: Sample, wanted: Array) -> tuple[Array, Array]:
    errors = jnp.square(quant_matmul(layer.transform.quantize(sample.x), layer.weight) - wanted)
    return errors.sum(1), sample.weights @ errors


def _linears(w: Any, bias: Any, width: int) -> tuple[list[Any], list[Array], list[Array | None]]:
    """The keys of the weights (None for a lone one), and the weights and biases, checked."""
    weights, biases = _by_key(w), _by_key(bias, 1)
    if not weights:
        raise ValueError("w must hold at least one weight, got none")
    if bias is not None and not biases.keys() <= weights.keys():
        raise ValueError("bias must have the form of w: one for each weight, or None")
    checked: list[Array | None] = []
    for key in weights:
        suffix = "" if key is None else f"[{key!r}]"
        weights[key] = check.weight(f"w{suffix}", weights[key], width)
        b = None if biases.get(key) is None else check.finite(f"bias{suffix}", biases[key])
        if b is not None and b.shape != weights[key].shape[:1]:
            raise ValueError(f"bias{suffix} must be [{len(weights[key])}], got shape {b.shape}")
        checked.append(b)
    return list(weights), list(weights.values()), checked


def _by_key(value: Any, rank: int = 2) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and all(v is None or np.ndim(v) >= rank for v in value):
        return dict(enumerate(value))
    return {None: value}


@jax.jit
def _unit(w: Array) -> Array:
    largest = jnp.abs(w).max()
    return jnp.where(largest > 0, largest * jnp.sqrt(jnp.square(w / largest).mean()), 1)


def _checked_start(start: Transform, width: int) -> Transform:
    if not isinstance(start, Transform):
        raise TypeError(f"start must be a Transform, got {type(start).__name__}")
    check_invertible(start)
    if start.width != width:
        raise ValueError(f"start must take the {width} channels of x, got {start.width}")
    if np.ndim(start.clip_ratio) or not 0 < start.clip_ratio <= 1:
        raise ValueError(f"start must have one clip ratio in (0, 1], got {start.clip_ratio}")
    start = deployable(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), start))
    check_invertible(start)
    return start
