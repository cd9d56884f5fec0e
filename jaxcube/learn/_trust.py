"""How far second moments can be trusted to describe later tokens.

A channel or a direction that was quiet during calibration may be active later. So every stage works
as if each token also held some white noise, and gains nothing by piling error where no token went.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_DORMANT = 1e-5  # an energy this far below the others says nothing about its channel
_WORST_LOSS = (
    1.25  # a factor of noise, a little less than what clipping gains over a plain rotation
)


class Trust(NamedTuple):
    """The number of distinct tokens seen, and the energy of the noise in each channel."""

    tokens: Array
    floor: Array


@jax.jit
def trust(gram: Array, kept: Array, count: Array) -> Trust:
    """From the moments of `count` tokens that are not zero, and the sample of them."""
    tokens, energies = _distinct(kept, count), jnp.diagonal(gram) / jnp.maximum(count, 1)
    ordinary = _ordinary(energies)
    # With these shares, what a layer loses when the quiet half of its input wakes up is about what
    # clipping gains over a plain rotation. That gain is smaller in a narrow layer.
    share = 0.14 + 4 / len(gram) + 2 / tokens + 0.5 / _rank(gram) ** 2
    floor = share * ordinary + (0.003 + 1 / tokens) * energies.mean()
    floor += jnp.where(energies < _DORMANT * ordinary, ordinary, 0)
    return Trust(tokens, jnp.where(floor > 0, floor, 1))


def evening(energies: Array) -> Array:
    """The least energy to add to all channels that keeps a channel scale's worst case in bounds.

    The scale moves a loud channel's size into its weights, which is paid for if the others wake up.
    Near its best scale a layer's noise hardly changes, so lasting outliers lose little by this.
    """
    candidates = energies.max() * np.r_[0, np.geomspace(1e-6, 1, 61)].astype(np.float32)
    sizes = jnp.sqrt(energies[None] + candidates[:, None])
    return candidates[jnp.argmax(sizes.mean(1) * (1 / sizes).mean(1) <= _WORST_LOSS)]


def _ordinary(energies: Array) -> Array:
    """The energy of a channel that is neither quiet nor an outlier."""
    falling = jnp.sort(energies, descending=True)
    # A handful of channels may be of any size, and a tenth of the live ones may be outliers.
    handful = min(max(len(falling) // 32, 4), len(falling) - 1)
    live = (energies > _DORMANT * falling[handful]).sum()
    # The mean is weighted by size, so that quiet channels do not lower it by their number.
    sizes = jnp.where(energies <= falling[live // 10], jnp.sqrt(energies), 0)
    return sizes / jnp.maximum(sizes.sum(), 1e-30) @ energies


def _rank(gram: Array) -> Array:
    """Over how many directions the tokens are spread, once each channel has the same energy."""
    sizes = jnp.sqrt(jnp.maximum(jnp.diagonal(gram), 1e-30))
    correlation = gram / sizes[None] / sizes[:, None]
    squares = jnp.maximum(jnp.square(correlation).sum(), 1)
    return jnp.maximum(jnp.trace(correlation) ** 2 / squares, 1)


def _distinct(kept: Array, count: Array) -> Array:
    """Good and Turing: a token outside the sample is new as often as one inside it is alone."""
    direction = np.random.default_rng(0).standard_normal((1, kept.shape[1]), np.float32)
    marks = jnp.sort((kept.astype(jnp.float32) * direction).sum(1))
    differs, live = marks[1:] != marks[:-1], marks != 0
    first, last = jnp.append(True, differs) & live, jnp.append(differs, True)
    sampled, distinct, alone = (a.sum(dtype=jnp.float32) for a in (live, first, first & last))
    return jnp.maximum(distinct + (count - sampled) * alone / jnp.maximum(sampled, 1), 1)
