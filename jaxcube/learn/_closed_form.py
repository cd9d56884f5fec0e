"""A good transform from second moments alone, with no training.

Once a rotation has flattened both sides, the noise of the product is proportional to the energy of
the transformed tokens times that of the transformed weights. The channel scale and each factor in
turn have a closed form for the least such product.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.core.packing import pad_to_multiple
from jaxcube.learn._parameters import tie
from jaxcube.learn._statistics import Statistics, relative
from jaxcube.learn._transform import Transform, deployable

CLIP = 0.8  # near the best ratio for a few thousand Gaussian values in four bits
_ROUNDS = 3
_LONGEST = 2.0**14  # of a scaled token: the operator's float16 results then stay well below 65504


@jax.jit(static_argnames="scaled")
def closed_form(statistics: Statistics, w: Array, ties: Array | None, scaled: bool) -> Transform:
    rotation = Transform.hadamard(statistics.width)
    m, n = len(rotation.p1), len(rotation.p2)
    gram = pad_to_multiple(pad_to_multiple(statistics.gram, m * n, 0), m * n, 1)
    w = pad_to_multiple(w, m * n)
    doubt = 1 / statistics.count.astype(jnp.float32)  # few tokens say little about a direction

    scale = None
    if scaled:
        of_x, of_w = (relative(tie(e, ties)) for e in (jnp.diag(gram), jnp.square(w).sum(0)))
        log_scale = jnp.log(of_w / (of_x + doubt)) / 4
        scale = jnp.exp(log_scale - log_scale.mean())
        kept = pad_to_multiple(statistics.kept, m * n).astype(jnp.float32) * scale[None]
        scale *= jnp.minimum(_LONGEST / jnp.linalg.norm(kept, axis=1).max(), 1)
        gram, w = gram * scale[None] * scale[:, None], w / scale[None]

    def balance(gram: Array, w: Array, other: Array) -> Array:
        """The metric of the first axis, given that of the second."""
        of_x = jnp.einsum("ikjl,kl->ij", gram, other)
        of_w = jnp.einsum("oik,ojk->ij", w @ jnp.linalg.inv(other), w)
        return _between(_unit(of_x, doubt + 1e-4), _unit(of_w, 1e-4))

    gram, w = gram.reshape(m, n, m, n), w.reshape(-1, m, n)

    def alternate(_: int, metrics: tuple[Array, Array]) -> tuple[Array, Array]:
        left = balance(gram, w, metrics[1])
        return left, balance(gram.transpose(1, 0, 3, 2), w.swapaxes(1, 2), left)

    identities = jnp.eye(m, dtype=jnp.float32), jnp.eye(n, dtype=jnp.float32)
    left, right = lax.fori_loop(0, _ROUNDS, alternate, identities)
    p1, p2 = rotation.p1 @ _root(left), _root(right) @ rotation.p2
    return deployable(Transform(p1, p2, scale, jnp.float32(CLIP), rotation.padding))


def _between(a: Array, b: Array) -> Array:
    """The positive definite `g` with `g @ a @ g` proportional to `b`."""
    lower = jnp.linalg.cholesky(a)
    inverse = jnp.linalg.inv(lower)
    return _unit(inverse.T @ _root(lower.T @ b @ lower) @ inverse, 1e-5)


def _root(a: Array) -> Array:
    values, vectors = jnp.linalg.eigh(a)
    return (vectors * jnp.sqrt(jnp.maximum(values, 0))[None]) @ vectors.T


def _unit(a: Array, damping: Array | float) -> Array:
    mean = jnp.diag(a).mean()
    return jnp.where(mean > 0, a / mean, 0) + damping * jnp.eye(len(a), dtype=a.dtype)
