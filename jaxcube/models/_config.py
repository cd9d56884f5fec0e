"""A model's `config.json`, read as `transformers` reads it. What we would ignore is refused."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxcube.core.arguments import either, flag, integer
from jaxcube.learn.storage import read_object
from jaxcube.models._rope import Rope, read_rope

QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
O_PROJ, DOWN_PROJ = "self_attn.o_proj", "mlp.down_proj"
GATE_UP = "mlp.gate_proj", "mlp.up_proj"
HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"


class Branch(NamedTuple):
    """One residual branch: a norm, linears that share it, a mixing step, and a last linear."""

    norm: str
    first: tuple[str, ...]  # the mixing step is linear in the last of these
    last: str


ATTENTION = Branch("input_layernorm", QKV, O_PROJ)
MLP = Branch("post_attention_layernorm", GATE_UP, DOWN_PROJ)
BRANCHES = ATTENTION, MLP
# The linears of a block that read the same input. vLLM fuses each group into one linear.
GROUPS = QKV, (O_PROJ,), GATE_UP, (DOWN_PROJ,)


class _Family(NamedTuple):
    defaults: dict[str, Any]  # of every option that only some families have
    biased: tuple[str, ...] = ()  # whatever the options say
    head_norms: bool = False


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "layer_types": None,
}
_FAMILIES = {
    "llama": _Family({"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}),
    "mistral": _Family(
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    ),
    "qwen2": _Family(_QWEN, biased=QKV),
    "qwen3": _Family(_QWEN | {"head_dim": 128, "attention_bias": False}, head_norms=True),
}
_BIAS_OPTIONS = {"attention_bias": (*QKV, O_PROJ), "mlp_bias": (*GATE_UP, DOWN_PROJ)}

# Configs carry many notes of other tools. An unknown option is refused only if it is switched on,
# and its name says that it changes the arithmetic.
_ARITHMETIC = re.compile(
    "rope|rotary|alibi|attn|attention|qk|kv_|window|layer_types|norm|logit|bias|expert|moe|scal"
    "|multiplier|clip|softcap|activation|residual|parallel_block"
)
_UNDERSTOOD = {
    *("rope_theta", "rope_scaling", "rope_parameters", "rms_norm_eps", "num_attention_heads"),
    *("attention_dropout", "output_attentions", "attn_implementation"),
}
_REQUIRED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "is_causal": (True, None),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """What the forward pass needs to know. It is a static argument of `jit`."""

    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    longest: int  # sequence, in tokens
    norm_epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each block, how many tokens a token attends to
    tied_head: bool
    biased: frozenset[str]
    head_norms: bool

    @property
    def depth(self) -> int:
        return len(self.windows)

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """The shape `[out, in]` of each linear of a block."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = zip(
            (*QKV, *GATE_UP), (queries, keys, keys, *[self.intermediate] * 2), strict=True
        )
        shapes = {name: (size, self.hidden) for name, size in outputs}
        shapes |= {O_PROJ: (self.hidden, queries), DOWN_PROJ: (self.hidden, self.intermediate)}
        return {name: shapes[name] for group in GROUPS for name in group}

    @property
    def norms(self) -> dict[str, int]:
        """The size of each norm of a block."""
        own = dict.fromkeys(HEAD_NORMS if self.head_norms else (), self.head_dim)
        return {branch.norm: self.hidden for branch in BRANCHES} | own


def read_config(folder: Path) -> Config:
    if not (path := folder / "config.json").is_file():
        raise ValueError(f"{folder} is not a Hugging Face model: it has no config.json")
    raw = read_object(path)
    try:
        return _parsed(raw)
    except KeyError as error:
        raise ValueError(f"{path} lacks the option {error.args[0]}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parsed(raw: dict[str, Any]) -> Config:
    if (kind := raw.get("model_type")) not in _FAMILIES:
        raise ValueError(f"the architecture (model_type) must be {either(_FAMILIES)}, got {kind!r}")
    family = _FAMILIES[kind]
    _refuse_unsupported(raw, kind)
    raw = family.defaults | raw

    def size(key: str, default: int | None = None) -> int:
        return default if default and raw.get(key) is None else integer(key, raw[key])

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even; "
            f"got {kv_heads}, {heads} and {head_dim}"
        )
    if not 0 <= (epsilon := float(raw.get("rms_norm_eps", 1e-6))) < math.inf:
        raise ValueError(f"rms_norm_eps must be finite and not negative, got {epsilon}")
    options = [key for key in _BIAS_OPTIONS if key in family.defaults and flag(key, raw[key])]
    return Config(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        longest=size("max_position_embeddings"),
        norm_epsilon=epsilon,
        rope=read_rope(raw, head_dim),
        windows=_windows(
            raw, family, integer("num_hidden_layers", raw["num_hidden_layers"], 1, 999)
        ),
        tied_head=flag("tie_word_embeddings", raw.get("tie_word_embeddings")),
        biased=frozenset(family.biased).union(*map(_BIAS_OPTIONS.get, options)),  # type: ignore[arg-type]
        head_norms=family.head_norms,
    )


def _refuse_unsupported(raw: dict[str, Any], kind: str) -> None:
    if raw.get("quantization_config") or raw.get("compression_config"):
        raise ValueError("the model is already quantized (quantization_config): use its original")
    causal = f"{kind.capitalize()}ForCausalLM"
    if any(str(name).lower() != causal.lower() for name in raw.get("architectures") or ()):
        raise ValueError(f"architectures must be [{causal!r}], got {raw['architectures']}")
    known = _UNDERSTOOD | _FAMILIES[kind].defaults.keys()
    if kind == "qwen2":
        known |= {"attention_bias"}  # which says no more than the family does
    if set(raw.get("layer_types") or ()) == {"full_attention"} and not raw.get("sliding_window"):
        known |= {"layer_types"} if kind == "llama" else set()
    for key, value in raw.items():
        if key in _REQUIRED_VALUES:
            is_ignored = value not in _REQUIRED_VALUES[key]
        else:
            is_unknown = key not in known and key[:1] != "_"
            is_ignored = bool(value and is_unknown and _ARITHMETIC.search(key))
        if is_ignored:
            raise ValueError(f"the option {key} = {value!r} is not supported for {kind} models")


def _windows(raw: dict[str, Any], family: _Family, depth: int) -> tuple[int | None, ...]:
    window = raw.get("sliding_window") if raw.get("use_sliding_window", True) else None
    window = None if window is None else integer("sliding_window", window)
    if "layer_types" not in family.defaults:
        return (window,) * depth
    if (kinds := raw["layer_types"]) is None:
        return tuple(window if i >= raw["max_window_layers"] else None for i in range(depth))
    by_kind = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(kinds) != depth or not set(kinds) <= by_kind.keys():
        raise ValueError(f"layer_types must be {depth} of {either(by_kind)}, got {kinds}")
    return tuple(by_kind[kind] for kind in kinds)
