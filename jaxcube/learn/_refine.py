"""Improving a transform on a sample of tokens: a search for its clip ratio, and gradient steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.integers import ceil_div
from jaxcube.learn._closed_form import usual_clip
from jaxcube.learn._extra import optax
from jaxcube.learn._gptq import quantizer_model
from jaxcube.learn._layers import FakeQuantLinear
from jaxcube.learn._parameters import Parameters
from jaxcube.learn._schemes import SCHEMES
from jaxcube.learn._statistics import Sample, Statistics, trusted
from jaxcube.learn._transform import Transform, deployable

_CLIPS = np.linspace(1, 0.56, 12, dtype=np.float32)
_BATCH = 512
_TINY = 1e-30


def log_noise(errors: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """A loss from each token's squared error: the log of their sum, plus the mean of their logs.

    By the sum alone, one huge token would decide everything; by the logs alone, it would be lost.
    """
    weights = None if weights is None else as_array("weights", weights)
    return _log_noise(as_array("errors", errors), weights)


@entry_point()
def _log_noise(errors: Array, weights: Array | None) -> Array:
    errors = errors.ravel().astype(jnp.float32)
    weights = jnp.ones_like(errors) if weights is None else weights.ravel().astype(jnp.float32)
    typical = weights @ jnp.log(errors + _TINY) / jnp.maximum(weights.sum(), 1)
    return jnp.log(weights @ errors + _TINY) + typical


@jax.jit
def search_clip(transform: Transform, rows: Array, sample: Sample) -> Transform:
    x = sample.x.astype(jnp.float32)
    z = transform(x)

    def noise(clip: Array) -> Array:
        difference = transform.replace(clip_ratio=clip)(x, bits=4) - z
        errors = jnp.square(jnp.einsum("ti,oi->to", difference, rows)).sum(1)
        # The weights' own rounding will add about this, whatever the ratio.
        floor = 0.008 * jnp.square(z).mean(1) * jnp.square(rows).sum()
        # Gaussian tokens count as much as the sample, which may be few or all alike.
        gain, noise = quantizer_model(transform.replace(clip_ratio=clip))
        on_gaussians = jnp.square(1 - gain) + noise * jnp.square(gain) + 0.008
        return log_noise(errors + floor, sample.weights) + 2 * jnp.log(on_gaussians)

    return transform.replace(clip_ratio=jnp.asarray(_CLIPS)[lax.map(noise, _CLIPS).argmin()])


@jax.jit
def descend(
    start: Transform, w: Array, statistics: Statistics, ties: Array | None, rate: float, steps: int
) -> Transform:
    sample, floor = statistics.sample(), trusted(statistics)[1].floor
    x = sample.x.astype(jnp.float32)
    adam = optax.scale_by_adam()
    # Every n-th token by priority, so that each batch holds large and small ones.
    stride = ceil_div(len(x), _BATCH)

    def loss(parameters: Parameters, tokens: Array, weights: Array) -> Array:
        moved, bits = parameters.move(start, ties=ties), SCHEMES[start.scheme].bits
        layer = FakeQuantLinear(moved, w, None, usual_clip(start), bits, bits)
        return log_noise(jnp.square(layer(tokens) - tokens @ w.T).sum(1), weights)

    def step(index: Array, carry: tuple[Parameters, optax.OptState]) -> tuple:
        parameters, state = carry
        batch = index % stride + stride * jnp.arange(len(x) // stride, dtype=jnp.int32)
        # Without the noise, the steps would give up whatever the tokens leave unused.
        noise = jax.random.normal(jax.random.key(index), x[batch].shape, jnp.float32)
        tokens = x[batch] + jnp.sqrt(floor)[None] * noise
        gradient = jax.grad(loss)(parameters, tokens, sample.weights[batch])
        with jax.numpy_dtype_promotion("standard"):  # optax raises floats to integer powers
            direction, state = adam.update(gradient, state)
        decay = (1 + jnp.cos(jnp.pi * jnp.float32(index) / jnp.float32(steps))) / 2
        return jax.tree.map(lambda p, d: p - rate * decay * d, parameters, direction), state

    zeros = Parameters.zeros(start)
    parameters, _ = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, (zeros, adam.init(zeros)))
    return deployable(parameters.move(start, ties=ties))
