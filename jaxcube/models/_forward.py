"""The forward pass of every family. The residual stream is float32 `[batch, tokens, hidden]`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcube.models._config import ATTENTION, BRANCHES, HEAD_NORMS, Branch, Config

KV_CACHE = "kv_cache"
_HEAD_ROWS = 8192  # of the head's weight, which are widened at a time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A float linear. A `rough` one multiplies in bfloat16, which is faster on many CPUs."""

    weight: Array
    bias: Array | None = None
    rough: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        dtype = jnp.bfloat16 if self.rough else jnp.float32
        rows = x.reshape(-1, x.shape[-1]).astype(dtype)
        y = _product("ti,oi->to", rows, self.weight.astype(dtype))
        y = y if self.bias is None else y + self.bias.astype(jnp.float32)[None]
        return y.reshape(*x.shape[:-1], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """`parts` has a norm's gain or a callable linear under each name, such as "mlp.up_proj".

    Under `KV_CACHE` it may have a quantizer of keys and values.
    """

    parts: dict[str, Any]
    config: Config = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})

    def __getitem__(self, name: str) -> Any:
        return self.parts[name]

    def __or__(self, parts: dict[str, Any]) -> Block:
        return dataclasses.replace(self, parts=self.parts | parts)

    def rough(self) -> Block:
        linears = {name: part for name, part in self.parts.items() if isinstance(part, Linear)}
        return self | {name: dataclasses.replace(p, rough=True) for name, p in linears.items()}


class Past(NamedTuple):
    """Cached keys and values, `[room, batch, kv_heads, head_dim]`, of which `count` are in use."""

    keys: Any
    values: Any
    count: Any


def rms_norm(config: Config, gain: Array, h: Array) -> Array:
    size = lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + config.norm_epsilon)
    return h * size * lax.broadcast_to_rank(gain.astype(jnp.float32), h.ndim)


def normed(block: Block, branch: Branch, h: Array) -> Array:
    """The input of a branch's first linears."""
    return rms_norm(block.config, block[branch.norm], h)


def mixed(block: Block, branch: Branch, x: Array) -> Array:
    """The input of a branch's last linear, from that of its first ones."""
    if branch == ATTENTION:
        return _attention(block, x, None)[0]
    gate, up = (block[name](x) for name in branch.first)
    return jax.nn.silu(gate) * up


@jax.jit
def run_block(block: Block, h: Array) -> Array:
    return continue_block(block, h, None)[0]


@jax.jit
def continue_block(block: Block, h: Array, past: Past | None) -> tuple[Array, Array]:
    """The stream after the block, and the new keys and values, stacked in the layout of `Past`."""
    attention, mlp = BRANCHES
    x, new = _attention(block, normed(block, attention, h), past)
    h += block[attention.last](x)
    return h + block[mlp.last](mixed(block, mlp, normed(block, mlp, h))), new


@jax.jit(static_argnums=0)
def logits(config: Config, gain: Array, head: Linear, h: Array) -> Array:
    x = rms_norm(config, gain, h)
    starts = range(0, len(head.weight), _HEAD_ROWS)
    pieces = (dataclasses.replace(head, weight=head.weight[i : i + _HEAD_ROWS]) for i in starts)
    return jnp.concatenate([piece(x) for piece in pieces], -1)


def heads(block: Block, x: Array) -> list[Array]:
    """Queries, keys and values ahead of the rotation, each `[batch, tokens, heads, head_dim]`."""
    config = block.config
    qkv = [block[name](x).reshape(*x.shape[:2], -1, config.head_dim) for name in ATTENTION.first]
    for i, name in enumerate(HEAD_NORMS if config.head_norms else ()):
        qkv[i] = rms_norm(config, block[name], qkv[i])
    return qkv


def _attention(block: Block, x: Array, past: Past | None) -> tuple[Array, Array]:
    config, (batch, tokens, _) = block.config, x.shape
    positions = jnp.arange(tokens, dtype=jnp.int32) + (0 if past is None else past.count)
    q, k, v = heads(block, x)
    q, k = (config.rope.rotate(each, positions) for each in (q, k))
    if quantizer := block.parts.get(KV_CACHE):
        k, v = quantizer(k, v, config.rope, positions)
    new = jnp.stack([k, v]).swapaxes(1, 2)

    def sees(others: Array) -> Array:
        distance = positions[:, None] - others[None]
        return (distance >= 0) & (distance < (block.window or config.longest))

    # One row for each pair of a sequence and a key head, with the query heads that share it.
    pairs = batch * config.kv_heads
    q, k, v = (a.swapaxes(1, 2).reshape(pairs, -1, tokens, config.head_dim) for a in (q, k, v))
    q *= config.head_dim**-0.5
    if past is None:  # head by head, the scores stay in the processor's cache

        def one_pair(own: tuple[Array, ...]) -> Array:
            q, k, v = own
            return lax.map(lambda q: _weighted(q, [(k[0], v[0], sees(positions))]), q)

        y = lax.map(one_pair, (q, k, v))
    else:
        slots = jnp.arange(len(past.keys), dtype=jnp.int32)
        in_use = sees(jnp.where(slots < past.count, slots, config.longest))

        def with_past(q: Array, k: Array, v: Array, *old: Array) -> Array:
            sources = [(*old, in_use), (k[0], v[0], sees(positions))]
            return jax.vmap(lambda q: _weighted(q, sources))(q)

        old = (a.reshape(len(a), pairs, -1) for a in (past.keys, past.values))
        y = jax.vmap(with_past, (0, 0, 0, 1, 1))(q, k, v, *old)
    y = y.reshape(batch, config.heads, tokens, -1).swapaxes(1, 2)
    return y.reshape(batch, tokens, -1), new


def _weighted(q: Array, sources: list[Any]) -> Array:
    """One head's attention over several sources of keys, values and a mask, which stay apart."""
    scores = [
        jnp.where(seen, _product("td,sd->ts", q.astype(k.dtype), k), -jnp.inf)
        for k, _, seen in sources
    ]
    top = lax.stop_gradient(jnp.stack([s.max(1, keepdims=True) for s in scores]).max(0))
    weights = [jnp.exp(s - top) for s in scores]
    total = sum(w.sum(1, keepdims=True) for w in weights)
    pairs = zip(weights, sources, strict=True)
    mixed = sum(_product("ts,sd->td", w.astype(v.dtype), v) for w, (_, v, _) in pairs)
    return jnp.divide(mixed, total)


def _product(spec: str, a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 and jax.default_backend() != "cpu" else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)
