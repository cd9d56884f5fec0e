"""Choosing among layers for the same weights, by their errors on tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.learn._arguments import on_host
from jaxcube.learn._chunks import chunks, padded
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._refine import log_noise
from jaxcube.learn._statistics import Sample
from jaxcube.ops import quant_matmul


def choose(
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
            tokens, rows = on_host(_squared_errors(candidate, chunk, wanted))
            by_token[i].append(tokens[:size])
            by_row[i] += rows
    by_weight = np.add.reduceat(by_row, [0, *ends[:-1]], axis=1)
    allowed = [0, *np.flatnonzero((by_weight <= by_weight[0]).all(1))]
    weights = padded(sample.weights)
    noise = on_host([log_noise(padded(np.concatenate(errors)), weights) for errors in by_token])
    return candidates[min(allowed, key=noise.__getitem__)]


@jax.jit
def _exact(x: Array, w: Array) -> Array:
    return x.astype(jnp.float32) @ w.T


@jax.jit
def _squared_errors(layer: QuantLinear, sample: Sample, wanted: Array) -> tuple[Array, Array]:
    errors = jnp.square(quant_matmul(layer.transform.quantize(sample.x), layer.weight) - wanted)
    return errors.sum(1), sample.weights @ errors
