"""Free parameters for an optimiser: any finite values give an invertible transform."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcube.learn._transform import Transform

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
    def zeros(cls, start: Transform, *, orthogonal: bool = False) -> "Parameters":
        """With `orthogonal`, the factors only rotate, and keep their condition numbers."""

        def factors() -> tuple[Array, Array]:
            return jnp.zeros(start.p1.shape, jnp.float32), jnp.zeros(start.p2.shape, jnp.float32)

        scale = None if start.channel_scale is None else jnp.zeros(start.size, jnp.float32)
        return cls(factors(), None if orthogonal else factors(), scale, jnp.zeros((), jnp.float32))

    def move(self, start: Transform, *, ties: ArrayLike | None = None) -> Transform:
        """The transform at these parameters. Channels with equal `ties` are scaled alike."""
        free = jax.tree.map(lambda p: _REACH * jnp.tanh(p / _REACH), self)
        p1, p2 = jnp.asarray(start.p1, jnp.float32), jnp.asarray(start.p2, jnp.float32)
        scale, clip = start.channel_scale, jnp.asarray(start.clip_ratio, jnp.float32)
        for matrices, build in (free.rotation, _rotation), (free.stretch, _stretch):
            if matrices is not None:
                p1, p2 = build(matrices[0]) @ p1, p2 @ build(matrices[1])
        if free.log_scale is not None and scale is not None:
            scale = jnp.asarray(scale, jnp.float32) * jnp.exp(tie(free.log_scale, ties))
        if free.log_clip is not None:
            # Reflected at 1, where a clamp would lose the gradient for good.
            clip = jnp.exp(-jnp.abs(jnp.log(clip) + _CLIP_PACE * free.log_clip))
        return Transform(p1, p2, scale, clip, start.padding)


def tie(values: Array, ties: ArrayLike | None) -> Array:
    """Each value replaced by the mean of those it is tied to. Padding is tied to nothing."""
    if ties is None:
        return values
    groups = jnp.asarray(ties)
    own = values[: len(groups)]
    sums, sizes = (jnp.zeros_like(values).at[groups].add(v) for v in (own, jnp.ones_like(own)))
    return values.at[: len(groups)].set(sums[groups] / sizes[groups])


def _rotation(free: Array) -> Array:
    half, eye = (free - free.T) / 4, jnp.eye(len(free), dtype=free.dtype)
    return jnp.linalg.solve(eye - half, eye + half)


def _stretch(free: Array) -> Array:
    symmetric = (free + free.T) / 2
    # The fourth root of the sum of the eigenvalues' fourth powers bounds the largest of them.
    bound = (1 + jnp.square(symmetric @ symmetric).sum()) ** 0.25
    return jnp.eye(len(free), dtype=free.dtype) + _STRETCH * symmetric / bound
