"""GPTQ, from float rows to codes. With no feedback between columns, it rounds to nearest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from jaxcube.core.integers import ceil_div, round_up
from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.quantizer import Quantizer
from jaxcube.kernels.quantizers import codes
from jaxcube.learn._grid import grid_for
from jaxcube.learn._schemes import SCHEMES
from jaxcube.learn._statistics import Sample, Statistics, trusted
from jaxcube.learn._transform import Transform
from jaxcube.ops import Quantized

_GAUSSIANS = 2**16  # values, which measure the noise of a quantizer to about 1%
_BLOCKS = 128, 16  # GPTQ passes errors on by matrix products between blocks of so many columns
# Damping, in units of a typical token's energy: a floor, and a share for each channel per token.
_DAMPING, _DAMPING_IF_FEW = 0.01, 0.6


class _Columns(NamedTuple):
    """`[in, out]`: values in steps, what earlier errors add to them, and the steps' sizes."""

    steps: Array
    shifts: Array
    sizes: Array | None


@jax.jit(static_argnums=1)
def quantize(
    rows: Array, quantizer: Quantizer, clip_ratio: ArrayLike | None, feedback: Array | None = None
) -> Quantized:
    """Round to nearest, or with the `feedback` of `for_noisy_input`, by GPTQ (arXiv:2210.17323).

    With no `clip_ratio`, each scale is searched.
    """
    grid = grid_for(rows, quantizer, clip_ratio)
    steps = grid.in_steps(rows)
    if feedback is not None:
        # Within a row, only MX has steps of different sizes.
        sizes = grid.step.T if quantizer.is_mx else None
        columns = _Columns(steps.T, jnp.zeros_like(steps.T), sizes)
        errors = _errors(columns, feedback, quantizer, _BLOCKS).T
        steps -= grid.in_steps(errors) if quantizer.is_mx else errors
    return grid.quantized(steps)


def for_noisy_input(
    transform: Transform, rows: Array, statistics: Statistics, sample: Sample
) -> tuple[Array, Array]:
    """The best float rows for quantized tokens, and how each column can offset later ones' errors.

    A quantized token is taken to be the token times a gain, plus white noise. The best rows for
    such input are a Wiener filter of the given ones.
    """
    # In several programs, each of which reuses its input, fewer such matrices are held at once.
    moments, doubt = trusted(statistics)
    moments = jnp.pad(moments, (0, transform.padding)) if transform.padding else moments
    for _ in range(2):
        moments = jax.block_until_ready(_transposed(transform.replace(padding=0), moments))
    return _filtered(transform, rows, moments, doubt.tokens, sample)


@jax.jit(donate_argnames="moments")
def _transposed(transform: Transform, moments: Array) -> Array:
    return transform(moments).T


@jax.jit(donate_argnames="moments")
def _filtered(
    transform: Transform, rows: Array, moments: Array, tokens: Array, sample: Sample
) -> tuple[Array, Array]:
    gain, noise = quantizer_model(transform)
    mean = jnp.diagonal(moments).mean()
    # A few huge tokens must not set the level of noise and damping for all the rest.
    unit = jnp.clip(2 * _median_energy(transform, sample), mean / 100, mean)
    damping = _DAMPING + _DAMPING_IF_FEW * transform.size / tokens
    eye = jnp.eye(transform.size, dtype=jnp.float32)
    lower = jnp.linalg.cholesky(moments / unit + (noise + damping) * eye)
    rows = (rows - noise * cho_solve((lower, True), rows.T).T) / gain
    return rows, lower / jnp.diagonal(lower)[None]


def quantizer_model(transform: Transform) -> tuple[Array, Array]:
    """The gain and the relative noise of the transform's quantizer on Gaussian tokens.

    A transformed token is close to Gaussian. The tokens seen are no safe guide: with one live
    channel, say, all of their values have the same magnitude.
    """
    size, quantizer = transform.size, SCHEMES[transform.scheme].quantizer
    z = np.random.default_rng(0).standard_normal((ceil_div(_GAUSSIANS, size), size), np.float32)
    if quantizer.is_mx:  # whose noise depends on where a token lies between two powers of two
        z *= np.geomspace(1, 2, len(z), endpoint=False, dtype=np.float32)[:, None]
    tokens = jnp.asarray(z)
    q = grid_for(tokens, quantizer, transform.clip_ratio).nearest(tokens)
    energy = np.square(z).mean()
    gain = (q * z).mean() / energy
    return gain, jnp.square(q / gain - z).mean() / energy


def _median_energy(transform: Transform, sample: Sample) -> Array:
    energy = jnp.square(transform(sample.x.astype(jnp.float32))).mean(1)
    order = jnp.argsort(energy)
    below = jnp.cumsum(sample.weights[order])
    return energy[order[jnp.argmax(below >= below[-1] / 2)]]


def _errors(
    columns: _Columns, feedback: Array, quantizer: Quantizer, blocks: tuple[int, ...]
) -> Array:
    """The errors of rounding columns from last to first, each shifted to offset those so far."""

    def round_column(shifts: Array, at: tuple[Any, ...]) -> tuple[Array, Array]:
        index, steps, sizes, shares = at
        if sizes is None:
            error = steps - codes.levels(steps + shifts[index], quantizer)
        else:
            error = (steps - codes.levels(steps + shifts[index] / sizes, quantizer)) * sizes
        return shifts + jnp.outer(shares, error), error

    size = len(feedback)
    if not blocks:
        each = jnp.arange(size), columns.steps, columns.sizes, feedback
        return lax.scan(round_column, columns.shifts, each, reverse=True)[1]

    block = min(blocks[0], round_up(size, blocks[-1]))
    count = ceil_div(size, block)
    columns, feedback = jax.tree.map(
        lambda a: pad_to_multiple(a, block, 0).reshape(count, block, -1),
        (columns, pad_to_multiple(feedback, block)),
    )
    if columns.sizes is not None:  # which the padding has left as zeros
        columns = columns._replace(sizes=jnp.where(columns.sizes > 0, columns.sizes, 1))

    def round_block(done: Array, errors: Array) -> Array:
        i = count - 1 - done
        own = jax.tree.map(lambda a: a[i], columns)

        def square(j: Array) -> Array:
            return lax.dynamic_slice_in_dim(feedback[j], i * block, block, 1)

        shifts = lax.fori_loop(i + 1, count, lambda j, s: s + square(j).T @ errors[j], own.shifts)
        own = own._replace(shifts=shifts)
        return errors.at[i].set(_errors(own, square(i), quantizer, blocks[1:]))

    errors = lax.fori_loop(0, count, round_block, jnp.zeros_like(columns.steps))
    return errors.reshape(count * block, -1)[:size]
