"""GPTQ, from float rows to int4 codes. With no feedback between columns, it rounds to nearest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.core.padding import pad_to_multiple
from jaxcube.learn._layers import TOP
from jaxcube.learn._statistics import Sample, Statistics, trusted
from jaxcube.learn._transform import Transform
from jaxcube.ops import Quantized, pack_int4

_ROW_CLIPS = np.linspace(1, 0.55, 10, dtype=np.float32)
_GAUSSIANS = 2**16  # values, which measure the noise of a quantizer to about 1%
_BLOCKS = 128, 16  # GPTQ passes errors on by matrix products between blocks of so many columns
# Damping, in units of a typical token's energy: a floor, and a share for each channel per token.
_DAMPING, _DAMPING_IF_FEW = 0.01, 0.6


@jax.jit
def row_clips(rows: Array) -> Array:
    """For each row, the clip ratio that leaves the least error once it is rounded to nearest."""
    unclipped, _ = _in_steps(rows, 1.0)

    def error(clip: Array) -> Array:
        return jnp.square(_codes(unclipped / clip) * clip - unclipped).sum(1)

    return jnp.asarray(_ROW_CLIPS)[lax.map(error, _ROW_CLIPS).argmin(0)]


@jax.jit
def quantize(rows: Array, clip_ratio: ArrayLike, feedback: Array | None = None) -> Quantized:
    """Round to nearest, or with the `feedback` of `for_noisy_input`, by GPTQ (arXiv:2210.17323)."""
    steps, scale = _in_steps(rows, clip_ratio)
    if feedback is not None:
        steps -= _errors(steps.T, jnp.zeros_like(steps.T), feedback, _BLOCKS).T
    return Quantized(pack_int4(_codes(steps).astype(jnp.int8)), scale)


@jax.jit
def for_noisy_input(
    transform: Transform, rows: Array, statistics: Statistics, sample: Sample
) -> tuple[Array, Array]:
    """The best float rows for quantized tokens, and how each column can offset later ones' errors.

    A quantized token is taken to be the token times a gain, plus white noise. The best rows for
    such input are a Wiener filter of the given ones.
    """
    gain, noise = quantizer_model(transform.size, transform.clip_ratio)
    moments, doubt = trusted(statistics)
    moments = transform(transform(moments).T)
    mean = jnp.diagonal(moments).mean()
    # A few huge tokens must not set the level of noise and damping for all the rest.
    unit = jnp.clip(2 * _median_energy(transform, sample), mean / 100, mean)
    damping = _DAMPING + _DAMPING_IF_FEW * transform.size / doubt.tokens
    eye = jnp.eye(transform.size, dtype=jnp.float32)
    lower = jnp.linalg.cholesky(moments / unit + (noise + damping) * eye)
    rows = (rows - noise * cho_solve((lower, True), rows.T).T) / gain
    return rows, lower / jnp.diagonal(lower)[None]


def quantizer_model(size: int, clip_ratio: ArrayLike) -> tuple[Array, Array]:
    """The gain and the relative noise of quantizing Gaussian tokens of `size` channels.

    A transformed token is close to Gaussian. The tokens seen are no safe guide: with one live
    channel, say, all of their values have the same magnitude.
    """
    z = np.random.default_rng(0).standard_normal((ceil_div(_GAUSSIANS, size), size), np.float32)
    steps, scale = _in_steps(jnp.asarray(z), clip_ratio)
    q, energy = _codes(steps) * scale[:, None], np.square(z).mean()
    gain = (q * z).mean() / energy
    return gain, jnp.square(q / gain - z).mean() / energy


def _median_energy(transform: Transform, sample: Sample) -> Array:
    energy = jnp.square(transform(sample.x.astype(jnp.float32))).mean(1)
    order = jnp.argsort(energy)
    below = jnp.cumsum(sample.weights[order])
    return energy[order[jnp.argmax(below >= below[-1] / 2)]]


def _errors(columns: Array, shifts: Array, feedback: Array, blocks: tuple[int, ...]) -> Array:
    """The errors of rounding columns from last to first, each shifted to offset those so far."""

    def round_column(shifts: Array, at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        index, column, shares = at
        error = column - _codes(column + shifts[index])
        return shifts + jnp.outer(shares, error), error

    size = len(columns)
    if not blocks:
        each = jnp.arange(size), columns, feedback
        return lax.scan(round_column, shifts, each, reverse=True)[1]

    block = min(blocks[0], round_up(size, blocks[-1]))
    count = ceil_div(size, block)
    columns, shifts, feedback = (
        pad_to_multiple(a, block, 0).reshape(count, block, -1)
        for a in (columns, shifts, pad_to_multiple(feedback, block))
    )

    def round_block(done: Array, errors: Array) -> Array:
        i = count - 1 - done

        def square(j: Array) -> Array:
            return lax.dynamic_slice_in_dim(feedback[j], i * block, block, 1)

        shift = lax.fori_loop(i + 1, count, lambda j, s: s + square(j).T @ errors[j], shifts[i])
        return errors.at[i].set(_errors(columns[i], shift, square(i), blocks[1:]))

    errors = lax.fori_loop(0, count, round_block, jnp.zeros_like(columns))
    return errors.reshape(count * block, -1)[:size]


def _in_steps(rows: Array, clip_ratio: ArrayLike) -> tuple[Array, Array]:
    """The rows in units of their scales, and the scales."""
    scale = jnp.abs(rows).max(1) * clip_ratio / TOP
    return jnp.where(scale[:, None] > 0, rows / scale[:, None], 0), scale


def _codes(steps: Array) -> Array:
    return jnp.clip(jnp.round(steps), -TOP - 1, TOP)
