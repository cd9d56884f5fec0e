"""Keys and values in four bits, as in the FlatQuant paper. The loader has no such scheme."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube import learn
from jaxcube.core.arguments import integer
from jaxcube.learn import storage
from jaxcube.learn._closed_form import balanced_rotation
from jaxcube.models._config import ATTENTION, O_PROJ
from jaxcube.models._folder import KV_FILE, Model
from jaxcube.models._forward import KV_CACHE, Block, heads, normed
from jaxcube.models._rope import Rope
from jaxcube.ops import Quantizer, fake_quantize

_CLIP = 0.95
_DAMPING = 0.02  # of the mean energy, for directions that later text may use more


class KvQuantizer(NamedTuple):
    """For keys and for values, what is done to each head around its rounding.

    A head has its mean taken out, is multiplied by `forward`, and gets int4 codes with a scale and
    an offset for each token. The mean of the keys is that ahead of their rotation.
    """

    mean: Array  # [2, kv_heads, head_dim]
    forward: Array  # [2, kv_heads, head_dim, head_dim]
    back: Array

    def __call__(self, k: Array, v: Array, rope: Rope, positions: Array) -> tuple[Array, Array]:
        mean = _spread(self.mean, rope, positions)
        z = jnp.einsum("cbthd,chde->cbthe", jnp.stack([k, v]) - mean, self.forward)
        rounded = fake_quantize(z, Quantizer("int4", symmetric=False), clip_ratio=_CLIP)
        # The quantizer has no scale for a head whose values are all alike.
        z = jnp.where(jnp.isnan(rounded), z, rounded)
        k, v = jnp.einsum("cbthe,ched->cbthd", z, self.back) + mean
        return k, v


@jax.jit
def fitted(block: Block, stream: list[Array]) -> KvQuantizer:
    """The closed form that balances keys against queries, and values against `o_proj`."""
    config, h = block.config, jnp.concatenate(stream)
    rope, positions = config.rope, jnp.arange(h.shape[1], dtype=jnp.int32)
    q, k, v = heads(block, normed(block, ATTENTION, h))
    mean = jnp.stack([k, v]).mean((1, 2))
    cached = jnp.stack([rope.rotate(k, positions), v]) - _spread(mean, rope, positions)
    readers = rope.rotate(q, positions), block[O_PROJ].weight.astype(jnp.float32)

    def moments(x: Array, sharing: int) -> Array:
        """For each key head, over the `sharing` heads that go with it."""
        x = x.reshape(-1, config.kv_heads, sharing, config.head_dim)
        gram, eye = (
            jnp.einsum("thgd,thge->hde", x, x),
            jnp.eye(config.head_dim, dtype=x.dtype)[None],
        )
        energy = (gram * eye).sum((1, 2), keepdims=True) / config.head_dim
        return jnp.where(energy > 0, gram / energy, 0) + _DAMPING * eye

    of_x = jnp.concatenate([moments(x, 1) for x in cached])
    of_w = jnp.concatenate([moments(w, config.heads // config.kv_heads) for w in readers])
    matrices = jax.lax.map(lambda pair: balanced_rotation(*pair), (of_x, of_w))
    return KvQuantizer(mean, *(a.reshape(2, -1, *a.shape[1:]) for a in matrices))


def _spread(mean: Array, rope: Rope, positions: Array) -> Array:
    """The means at each position, `[2, 1, tokens, kv_heads, head_dim]`."""
    keys, values = jnp.broadcast_to(mean[:, None, None], (2, 1, len(positions), *mean.shape[1:]))
    return jnp.stack([rope.rotate(keys, positions), values])


def kv_quantizers(model: Model, bits: int | None) -> list[KvQuantizer | None]:
    """For each block. A model that `quantize` did not write gets plain Hadamard rotations."""
    config = model.config
    if bits is None or (bits := integer("kv_bits", bits)) == 16:
        return [None] * config.depth
    if bits != 4:
        raise ValueError(f"kv_bits must be 4, or 16 for a float cache; got {bits}")
    shape = 2, config.kv_heads, config.head_dim
    if not (path := model.folder / KV_FILE).exists():
        rotation = np.broadcast_to(learn.hadamard(shape[-1], seed=0), (*shape, shape[-1]))
        plain = KvQuantizer(*map(jnp.asarray, (np.zeros(shape, np.float32), rotation, rotation.mT)))
        return [plain] * config.depth
    tensors, _ = storage.read_tensors(path)
    shapes = [np.shape(tensors.get(field, ())) for field in KvQuantizer._fields]
    if shapes != [(config.depth, *shape), *[(config.depth, *shape, shape[-1])] * 2]:
        raise ValueError(f"{path} does not belong to the model in its folder")
    stacks = (tensors[field] for field in KvQuantizer._fields)
    return [KvQuantizer(*map(jnp.asarray, each)) for each in zip(*stacks, strict=True)]


def with_cache(block: Block, quantizer: KvQuantizer | None) -> Block:
    return block if quantizer is None else block | {KV_CACHE: quantizer}
