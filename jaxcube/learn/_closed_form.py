"""A good transform from second moments alone, with no training.

Once a rotation has flattened both sides, the noise of the product is proportional to the energy of
the transformed tokens times that of the transformed weights. The channel scale and each factor in
turn have a closed form for the least such product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.padding import pad_to_multiple
from jaxcube.learn._factors import hadamard
from jaxcube.learn._parameters import tie
from jaxcube.learn._schemes import W4A4
from jaxcube.learn._statistics import Statistics, relative, trusted
from jaxcube.learn._transform import Transform, deployable

_ROUNDS = 3
_LONGEST = 2.0**14  # of a scaled token: the operator's float16 results then stay well below 65504


class _Roots(NamedTuple):
    """The square root of a positive definite matrix, and the inverse of that root."""

    root: Array
    inverse: Array


def usual_clip(transform: Transform) -> float:
    """A good ratio for a token of Gaussian values in int4. Few values have no tail to cut."""
    return max(0.8, 1 - transform.size / 240) if transform.scheme == W4A4.name else 1.0


@jax.jit(static_argnames=("scaled", "scheme"))
def closed_form(
    statistics: Statistics, w: Array, ties: Array | None, scaled: bool, scheme: str
) -> Transform:
    """Only `w.T @ w` matters, so the rows of `w` may also be gradients with respect to tokens."""
    rotation = Transform.hadamard(statistics.width, scheme=scheme)
    size = rotation.size
    gram, w = jnp.pad(trusted(statistics)[0], (0, rotation.padding)), pad_to_multiple(w, size)

    scale = None
    if scaled:
        of_x, of_w = (relative(tie(e, ties)) for e in (jnp.diagonal(gram), jnp.square(w).sum(0)))
        log_scale = jnp.log(of_w / of_x) / 4
        scale = jnp.exp(log_scale - log_scale.mean())
        kept = pad_to_multiple(statistics.kept, size).astype(jnp.float32) * scale[None]
        scale *= jnp.minimum(_LONGEST / jnp.linalg.norm(kept, axis=1).max(), 1)
        gram, w = gram * scale[None] * scale[:, None], w / scale[None]

    start = rotation.replace(channel_scale=scale, clip_ratio=jnp.float32(usual_clip(rotation)))
    if rotation.p1 is None:
        return start
    m, n = len(rotation.p1), len(rotation.p2)

    # As [M, M, N, N], one product sums over either pair of axes.
    gram = gram.reshape(m, n, m, n).swapaxes(1, 2)
    by_rows = w.reshape(-1, m, n).swapaxes(0, 1)  # [M, out, N]

    def alternate(_: int, factors: tuple[Array, _Roots]) -> tuple[Array, _Roots]:
        """Each factor in turn, given the other."""
        right = factors[1]
        rows = (by_rows @ right.inverse).reshape(m, -1)
        left = _balance(jnp.tensordot(gram, right.root @ right.root), rows @ rows.T)
        rows = (left.inverse @ by_rows.reshape(m, -1)).reshape(-1, n)
        return left.root, _balance(jnp.tensordot(left.root @ left.root, gram), rows.T @ rows)

    eye_m, eye_n = jnp.eye(m, dtype=jnp.float32), jnp.eye(n, dtype=jnp.float32)
    left, right = lax.fori_loop(0, _ROUNDS, alternate, (eye_m, _Roots(eye_n, eye_n)))
    return deployable(start.replace(p1=rotation.p1 @ left, p2=right.root @ rotation.p2))


def balanced_rotation(of_x: Array, of_w: Array) -> tuple[Array, Array]:
    """The best dense transform `x @ p` for small second moments `[n, n]`, and its inverse."""
    roots, rotation = _balance(of_x, of_w), hadamard(len(of_x), seed=0)
    return roots.root @ rotation, rotation.T @ roots.inverse


def _balance(of_x: Array, of_w: Array) -> _Roots:
    """The roots of the positive definite `g` with `g @ of_x @ g` proportional to `of_w`."""
    a, b = _roots(of_x, 1e-4), _roots(of_w, 1e-4)
    both = b.root @ a.root
    return _roots(a.inverse @ _roots(both.T @ both, 0).root @ a.inverse, 1e-5)


def _roots(a: Array, damping: Array | float) -> _Roots:
    """Of `a` scaled to a mean eigenvalue of 1, and damped."""
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    values = jnp.maximum(values, 0)
    mean = values.mean()
    roots = jnp.sqrt(jnp.where(mean > 0, values / mean, 0) + damping)[None]
    return _Roots(vectors * roots @ vectors.T, vectors / roots @ vectors.T)
