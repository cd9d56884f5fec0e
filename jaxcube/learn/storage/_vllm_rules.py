"""What vllm-ascend's loader takes under each of our schemes.

The rules are those of `modelslim_config.py` and of the files in `methods/`, under
`vllm_ascend/quantization/`, in vllm-project/vllm-ascend at 182b75e.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxcube.core.quantizer import MX_BLOCK
from jaxcube.learn._factors import LARGEST_FACTOR, factorize
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._schemes import MXFP4, SCHEMES, W4A4, W8A8, Scheme
from jaxcube.learn._transform import Transform

FLOAT, HEAD = "FLOAT", "lm_head.weight"
_FLAT_QUANT_PARTS = "left_trans", "right_trans", "clip_ratio"
PARTS = {
    W4A4: ("weight", "weight_scale", "weight_offset", *_FLAT_QUANT_PARTS),
    MXFP4: ("weight", "weight_scale", *_FLAT_QUANT_PARTS),
    W8A8: ("weight", "weight_scale", "weight_offset"),
}
# With one rank at most, the factors are dense and have the sizes of `factorize` in every linear.
_MX_KEYS = {"group_size": MX_BLOCK, "max_supported_tp": 1}
_KEYS = {"version", "model_quant_type", *_MX_KEYS}

# The loader joins each group into one linear, which has one scheme and one transform.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
    ("attn_q_proj", "attn_k_proj", "attn_v_proj"),
    ("q", "k", "v"),
)
_GROUP_OF = {part: group for group in _FUSED for part in group}
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|\w*embeddings?)\.weight$")


def describe(tensors: Collection[str], layers: Mapping[str, Scheme]) -> dict[str, Any]:
    """The loader's description of the named tensors, of which some are parts of `layers`."""
    served = {f"{name}.{part}": s.served_as for name, s in layers.items() for part in PARTS[s]}
    main = next((scheme for scheme in PARTS if scheme in layers.values()), W4A4)
    header: dict[str, Any] = {"version": "1.0.0", "model_quant_type": main.served_as}
    header |= _MX_KEYS if MXFP4 in layers.values() else {}
    return header | {name: served.get(name, FLOAT) for name in sorted(tensors)}


def tied_heads(tensors: Collection[str]) -> dict[str, str]:
    """The loader looks up the head's scheme even if it shares the embedding's tensor."""
    if any(name.endswith(HEAD) for name in tensors):
        return {}
    embeddings = sorted(filter(EMBEDDING.search, tensors))
    # A model of several modalities keeps its head beside its text model: `thinker.model.`.
    nested = (re.match(r"(.+\.)model\.", name) for name in embeddings)
    return {(match[1] if match else "") + HEAD: FLOAT for match in nested}


def check_loads(layers: Mapping[str, QuantLinear], arrays: Collection[str]) -> None:
    """Refuse what the loader would reject, or would load as other layers than these."""
    if taken := _KEYS.intersection(arrays):
        raise ValueError(f"the name {min(taken)} is taken by a key of the description")
    is_whole_model = any(map(EMBEDDING.search, arrays))
    linears = {*layers, *(name.removesuffix(".weight") for name in arrays)}
    for name, layer in layers.items():
        _refuse(name, _name_obstacle(name, layer) or _layer_obstacle(layer))
    for name in layers:
        _refuse(name, _mismatch(name, layers, arrays))
    for name in layers:
        _refuse(name, _absent_part(name, linears, is_whole_model))


def check_width(name: str, width: int, scheme: Scheme) -> None:
    _refuse(name, width_obstacle(width, scheme))


def _refuse(name: str, reason: str | None) -> None:
    if reason:
        raise ValueError(f"{name} would not deploy: {reason}")


def _name_obstacle(name: str, layer: QuantLinear) -> str | None:
    if "experts" in name.split(".") and layer.scheme != W8A8.name:
        return "the loader has no FlatQuant scheme for routed experts; keep them in float"
    if name.endswith(".weight"):
        return "a layer goes by the name of its linear, without .weight"
    if EMBEDDING.search(f"{name}.weight"):
        return "an embedding is looked up, not multiplied; keep it in float"
    return None


def _layer_obstacle(layer: QuantLinear) -> str | None:
    transform = layer.transform
    if transform.stack:
        return "it is a stack of layers, and the loader takes one linear under each name"
    if transform.channel_scale is not None:
        return "its channel scale is not folded; use fold, or calibrate with channel_scale=False"
    if transform.padding:
        return f"its width, {transform.width}, needs padding, which the loader does not add"
    if not len(layer.weight.scale):
        return "it has no outputs"
    reason = width_obstacle(transform.width, SCHEMES[transform.scheme])
    if reason or transform.p1 is None:
        return reason
    sizes, expected = (len(transform.p1), len(transform.p2)), factorize(transform.width)
    if sizes != expected:
        return f"its factor sizes are {sizes}, and the loader expects {expected}"
    return None


def width_obstacle(width: int, scheme: Scheme) -> str | None:
    """Why the loader cannot serve a linear with this many inputs, or None if it can."""
    if not scheme.has_factors:
        return None
    sizes, multiple = factorize(width), 2 * MX_BLOCK if scheme == MXFP4 else 8
    split = f"the loader splits its width, {width}, into factors of sizes {sizes}"
    if width % multiple:
        return f"its width must be a multiple of {multiple}, got {width}"
    if scheme == W4A4 and sizes[1] % 8:
        return f"{split}, and N, the size of p2, must be a multiple of 8, got {sizes[1]}"
    if max(sizes) > LARGEST_FACTOR:
        return f"{split}, and the operator takes at most {LARGEST_FACTOR}"
    return None


def _group(name: str) -> list[str]:
    """The linears that are fused with this one, itself included."""
    parent, dot, own = name.rpartition(".")
    return [parent + dot + part for part in _GROUP_OF.get(own, [own])]


def _mismatch(name: str, layers: Mapping[str, QuantLinear], arrays: Collection[str]) -> str | None:
    group = _group(name)
    for part in group:
        if part in arrays or f"{part}.weight" in arrays:
            return f"vLLM fuses it with {part}, which is in float; quantize all parts or none"
    first = next(part for part in group if part in layers)
    if layers[name].scheme != layers[first].scheme:
        return f"vLLM fuses it with {first}, whose scheme differs; calibrate them in one call"
    if layers[name].scheme != W8A8.name and not _same(
        layers[name].transform, layers[first].transform
    ):
        return f"vLLM fuses it with {first}, whose transform differs; calibrate them in one call"
    return None


def _absent_part(name: str, linears: Collection[str], is_whole_model: bool) -> str | None:
    """One linear by itself may be an excerpt of a model, whose other parts are added later."""
    group = _group(name)
    absent = [part for part in group if part not in linears]
    if not absent:
        return None
    if len(absent) == len(group) - 1 and (not is_whole_model or _stands_alone(name, linears)):
        return None
    return f"vLLM fuses it with {absent[0]}, which is missing"


def _stands_alone(name: str, linears: Collection[str]) -> bool:
    """Some MLPs have no gate, and latent attention may take its queries from a plain `q_proj`."""
    parent, dot, own = name.rpartition(".")
    latent = [parent + dot + part for part in ("q_proj", "kv_a_proj_with_mqa")]
    return own == "up_proj" or (name in latent and all(part in linears for part in latent))


def _same(a: Transform, b: Transform) -> bool:
    pairs = (a.p1, b.p1), (a.p2, b.p2), (a.clip_ratio, b.clip_ratio)
    return all(np.array_equal(np.float32(x), np.float32(y)) for x, y in pairs)
