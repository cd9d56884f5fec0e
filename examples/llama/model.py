"""A LLaMA-family forward pass whose linears are any callable pytrees."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download

from jaxcube.learn.storage import read_shards

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDE_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]

# A block maps its checkpoint names, such as "mlp.up_proj", to a norm's gain or a linear.
Block = dict[str, Any]


class Linear(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.einsum("...i,oi->...o", x, self.weight.astype(x.dtype))
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)


class Branch(NamedTuple):
    """One residual branch: a norm, linears that share it, a mixing step, and a last linear."""

    norm: str
    first: tuple[str, ...]  # the mixing step is linear in the last of these
    last: str


ATTENTION = Branch(
    "input_layernorm",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
)
MLP = Branch("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
BRANCHES = (ATTENTION, MLP)


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int
    longest_window: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied_head: bool  # whether the head may share the embedding's tensor
    biased: tuple[str, ...]  # the linears of a block that must have a bias

    @property
    def head_dim(self) -> int:
        return 2 * len(self.rope_frequencies)


class Model(NamedTuple):
    config: Config
    embedding: jax.Array
    blocks: list[Block]
    norm: jax.Array
    head: Linear


def rms_norm(config: Config, gain: jax.Array, h: jax.Array) -> jax.Array:
    return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + config.norm_epsilon) * gain[None]


def attend(config: Config, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal grouped-query attention with rotary positions, over one window."""
    tokens, dim = len(q), config.head_dim
    angle = np.outer(np.arange(tokens), config.rope_frequencies)[None]
    cos, sin = np.cos(angle).astype(np.float32), np.sin(angle).astype(np.float32)

    def heads(x: jax.Array) -> jax.Array:
        return x.reshape(tokens, -1, dim).swapaxes(0, 1)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def one_head(qkv: tuple[jax.Array, ...]) -> jax.Array:
        q, k, v = qkv
        scores = jnp.where(jnp.tri(tokens, dtype=bool), q @ k.T, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        return weights @ v / weights.sum(-1, keepdims=True)

    q, k, v = rotate(heads(q)) * dim**-0.5, rotate(heads(k)), heads(v)
    k, v = (jnp.repeat(x, len(q) // len(x), 0) for x in (k, v))
    # Head by head, the scores stay in the cache.
    return jax.lax.map(one_head, (q, k, v)).swapaxes(0, 1).reshape(tokens, -1)


def mix(config: Config, branch: Branch, *outputs: jax.Array) -> jax.Array:
    """From the outputs of a branch's first linears to the input of its last."""
    if branch == ATTENTION:
        return attend(config, *outputs)
    gate, up = outputs
    return jax.nn.silu(gate) * up


@functools.partial(jax.jit, static_argnums=0)
def run_block(config: Config, block: Block, h: jax.Array) -> jax.Array:
    """One block on one window's residual stream, `[tokens, hidden]`."""
    for branch in BRANCHES:
        x = rms_norm(config, block[branch.norm], h)
        h = h + block[branch.last](mix(config, branch, *(block[name](x) for name in branch.first)))
    return h


@functools.partial(jax.jit, static_argnums=0)
def linear_inputs(config: Config, block: Block, h: jax.Array) -> dict[tuple[str, ...], jax.Array]:
    """What the linears of a block read, by the names of those that read the same."""
    inputs = {}
    for branch in BRANCHES:
        x = inputs[branch.first] = rms_norm(config, block[branch.norm], h)
        x = inputs[branch.last,] = mix(config, branch, *(block[name](x) for name in branch.first))
        h = h + block[branch.last](x)
    return inputs


def embed(model: Model, window: np.ndarray) -> jax.Array:
    return model.embedding[window].astype(jnp.float32)


def logits(model: Model, window: np.ndarray) -> jax.Array:
    h = embed(model, window)
    for block in model.blocks:
        h = run_block(model.config, block, h)
    return model.head(rms_norm(model.config, model.norm, h))


def perplexity(model: Model, windows: np.ndarray) -> float:
    losses = [_loss(logits(model, window), window) for window in windows]
    return float(np.exp(np.mean(losses)))


@jax.jit
def _loss(logits: jax.Array, window: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits[:-1], window[1:, None], -1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, -1)[:-1] - chosen)


def fetch(name: str) -> Path:
    """The folder of that name, or else that model from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    weights = ["model*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(name, allow_patterns=[*SIDE_FILES, *weights]))


def read_config(folder: Path) -> Config:
    """The settings of a Hugging Face model folder."""
    raw = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    for key, seen, accepted in [
        ("model_type", raw.get("model_type"), ("llama", "mistral", "qwen2")),
        ("hidden_act", raw.get("hidden_act", "silu"), ("silu",)),
        ("rope_type", rope_type, ("default", "llama3")),
    ]:
        if seen not in accepted:
            raise ValueError(f"{folder}: {key} is {seen!r}; accepted: {', '.join(accepted)}")
    dim = raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
    frequencies = rope.get("rope_theta", raw.get("rope_theta", 1e4)) ** (
        -np.arange(0, dim, 2) / dim
    )
    if rope_type == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        band = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
    return Config(
        depth=raw["num_hidden_layers"],
        longest_window=raw.get("sliding_window") or raw["max_position_embeddings"],
        norm_epsilon=raw["rms_norm_eps"],
        rope_frequencies=tuple(frequencies.tolist()),
        tied_head=bool(raw.get("tie_word_embeddings")),
        biased=_biased_linears(raw),
    )


def _biased_linears(raw: dict[str, Any]) -> tuple[str, ...]:
    if raw["model_type"] == "qwen2":
        return ATTENTION.first
    flags = {ATTENTION: raw.get("attention_bias"), MLP: raw.get("mlp_bias")}
    return tuple(name for b in BRANCHES if flags[b] for name in (*b.first, b.last))


def read_model(folder: Path) -> Model:
    return from_entries(read_config(folder), read_shards(folder))


def from_entries(config: Config, entries: dict[str, Any]) -> Model:
    """A model from a checkpoint's arrays and quantized layers, by their Hugging Face names."""

    def array(name: str, dtype: Any = jnp.float32) -> jax.Array:
        if name not in entries:
            raise ValueError(f"the model's safetensors files lack the tensor {name}")
        return jnp.asarray(entries[name], dtype)

    def linear(name: str) -> Any:
        if name in entries:
            return entries[name]
        has_bias = name.endswith(config.biased) or f"{name}.bias" in entries
        return Linear(array(f"{name}.weight"), array(f"{name}.bias") if has_bias else None)

    def block(prefix: str) -> Block:
        norms = {b.norm: array(f"{prefix}.{b.norm}.weight") for b in BRANCHES}
        return norms | {n: linear(f"{prefix}.{n}") for b in BRANCHES for n in (*b.first, b.last)}

    # The two vocabulary tables keep their dtype, or they would outweigh the rest of a checkpoint.
    embedding = array("model.embed_tokens.weight", None)
    is_tied = config.tied_head and "lm_head.weight" not in entries
    head = embedding if is_tied else array("lm_head.weight", None)
    blocks = [block(f"model.layers.{i}") for i in range(config.depth)]
    return Model(config, embedding, blocks, array("model.norm.weight"), Linear(head))


def to_entries(model: Model) -> dict[str, Any]:
    """The inverse of `from_entries`, for a model whose blocks are quantized."""
    entries = {"model.embed_tokens.weight": model.embedding, "model.norm.weight": model.norm}
    if model.head.weight is not model.embedding:
        entries["lm_head.weight"] = model.head.weight
    for i, block in enumerate(model.blocks):
        for name, part in block.items():
            entries[f"model.layers.{i}.{name}" + ("" if callable(part) else ".weight")] = part
    return entries
