"""Token after token, with a KV cache."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.padding import pad_to_multiple
from jaxcube.models._folder import EMBEDDING, Model
from jaxcube.models._forward import Block, Past, continue_block, logits

_LEAST_ROOM = 32
_GROUP = 256


def room_for(tokens: int) -> int:
    """A cache is read in sizes that are powers of two, since each size is compiled anew."""
    return max(1 << (tokens - 1).bit_length(), _LEAST_ROOM)


@dataclasses.dataclass
class Decoder:
    """Sequences that grow in step. Blocks and caches come from callables, so both may be on disk.

    A block's cache is `[2, room, batch, kv_heads, head_dim]`, and starts as zeros.
    """

    model: Model
    block: Callable[[int], Block]
    cache: Callable[[int], np.ndarray]
    rough: bool = False
    count: int = 0

    def __post_init__(self) -> None:
        self.table, self.head = self.model.tensor(EMBEDDING), self.model.head(self.rough)

    def feed(self, tokens: np.ndarray) -> Array:
        """The logits `[batch, vocabulary]` of what follows `tokens`, `[batch, new]`."""
        h, start = jnp.asarray(self.table[tokens].astype(np.float32)), self.count
        self.count += tokens.shape[1]
        for index in range(self.model.config.depth):
            block, cache = self.block(index), self.cache(index)
            keys, values = cache[:, : room_for(start)]
            past = Past(keys, values, np.int32(start)) if start or h.shape[1] == 1 else None
            h, new = jax.block_until_ready(continue_block(block, h, past))
            cache[:, start : self.count] = np.asarray(new)
        return logits(self.model.config, *self.head, h[:, -1])


@jax.jit
def draw(logits: Array, temperature: Array, uniform: Array) -> Array:
    """A token for each row, with its own temperature and its own number from [0, 1)."""
    weights = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature[:, None])
    # A running sum over the whole vocabulary is slow, so a group is drawn first.
    groups = pad_to_multiple(weights, _GROUP).reshape(len(weights), -1, _GROUP)
    group, uniform = _choice(groups.sum(2), uniform)
    within, _ = _choice(jnp.take_along_axis(groups, group[:, None, None], 1)[:, 0], uniform)
    return group * _GROUP + within


def _choice(weights: Array, uniform: Array) -> tuple[Array, Array]:
    """The index that `uniform` falls into, and where it falls within that one's weight."""
    ends = jnp.cumsum(weights, 1)
    point, starts = uniform[:, None] * ends[:, -1:], ends - weights
    indices = jnp.arange(weights.shape[1], dtype=jnp.int32)[None]
    index = jnp.where((weights > 0) & (starts <= point), indices, 0).max(1)
    return index, jnp.take_along_axis((point - starts) / weights, index[:, None], 1)[:, 0]
