"""Free parameters for an optimiser: any finite values give an invertible transform."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.arguments import flag
from jaxcube.core.arrays import entry_point, is_traced
from jaxcube.learn import _arguments as check
from jaxcube.learn._schemes import W4A4
from jaxcube.learn._transform import Transform, single

_REACH = 3.0  # a parameter is squashed to this bound, so that no exp or solve can overflow
_STRETCH = 0.9  # a factor's singular values move by less than this share
# Clip ratios have further to go than entries of a factor, and so one rate suits everything.
_CLIP_PACE = 4.0


class Parameters(NamedTuple):
    """A move away from a starting transform. All zeros is no move, so weight decay is harmless.

    Each factor is multiplied by a rotation (the Cayley map of a skew matrix) and by a symmetric
    matrix with eigenvalues between 0.1 and 1.9. The channel scale is multiplied by an exponential,
    and the clip ratio stays in (0, 1]. A field that is None does not move.
    """

    rotation: tuple[Array, Array] | None
    stretch: tuple[Array, Array] | None
    log_scale: Array | None
    log_clip: Array | None

    @classmethod
    def zeros(cls, start: Transform, *, orthogonal: bool = False) -> Parameters:
        """With `orthogonal`, the factors only rotate, and keep their condition numbers."""
        return _zeros(single(start), flag("orthogonal", orthogonal))

    def move(self, start: Transform, *, ties: ArrayLike | None = None) -> Transform:
        """The transform at these parameters. Channels with equal `ties` are scaled alike."""
        start = single(start)
        if ties is not None and not is_traced(ties):
            ties = check.ties(ties, start.width)
        return _move(self, start, ties)


def tie(values: Array, ties: ArrayLike | None) -> Array:
    """Each value replaced by the mean of those it is tied to. Padding is tied to nothing."""
    if ties is None:
        return values
    _, groups = jnp.unique(jnp.asarray(ties), return_inverse=True, size=len(values))
    own = values[: len(groups)]
    sums, sizes = (jnp.zeros_like(values).at[groups].add(v) for v in (own, jnp.ones_like(own)))
    return values.at[: len(groups)].set(sums[groups] / sizes[groups])


@jax.jit(static_argnums=1)
def _zeros(start: Transform, orthogonal: bool) -> Parameters:
    factors = None
    if start.p1 is not None:
        factors = jnp.zeros(start.p1.shape, jnp.float32), jnp.zeros(start.p2.shape, jnp.float32)
    scale = None if start.channel_scale is None else jnp.zeros(start.size, jnp.float32)
    clip = jnp.float32(0) if start.scheme == W4A4.name else None
    return Parameters(factors, None if orthogonal else factors, scale, clip)


@entry_point()
def _move(parameters: Parameters, start: Transform, ties: Array | None) -> Transform:
    free = jax.tree.map(lambda p: _REACH * jnp.tanh(p.astype(jnp.float32) / _REACH), parameters)
    start = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), start)
    p1, p2, scale, clip = start.p1, start.p2, start.channel_scale, start.clip_ratio
    for matrices, build in (free.rotation, _rotation), (free.stretch, _stretch):
        if matrices is not None:
            p1, p2 = build(matrices[0]) @ p1, p2 @ build(matrices[1])
    if free.log_scale is not None and scale is not None:
        scale *= jnp.exp(tie(free.log_scale, ties))
    if free.log_clip is not None:
        # Reflected at 1, where a clamp would lose the gradient for good.
        clip = jnp.exp(-jnp.abs(jnp.log(clip) + _CLIP_PACE * free.log_clip))
    return start.replace(
        p1=p1, p2=p2, channel_scale=scale, clip_ratio=clip, clip_bits=start.clip_bits
    )


def _rotation(free: Array) -> Array:
    half, eye = (free - free.T) / 4, jnp.eye(len(free), dtype=free.dtype)
    return jnp.linalg.solve(eye - half, eye + half)


def _stretch(free: Array) -> Array:
    symmetric = (free + free.T) / 2
    # The fourth root of the sum of the eigenvalues' fourth powers bounds the largest of them.
    bound = (1 + jnp.square(symmetric @ symmetric).sum()) ** 0.25
    return jnp.eye(len(free), dtype=free.dtype) + _STRETCH * symmetric / bound
