"""The `W4A4_FLATQUANT_DYNAMIC` layout that vllm-ascend loads, for one tensor-parallel rank.

Its rules are those of `vllm_ascend/quantization/methods/w4a4_flatquant.py` in
vllm-project/vllm-ascend.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcube.core.files import publish, recover, staged, staging
from jaxcube.learn import _files as files
from jaxcube.learn._factors import LARGEST_FACTOR, factorize
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._transform import Transform
from jaxcube.ops import Quantized, pack_int4, unpack_int4

SCHEME = "W4A4_FLATQUANT_DYNAMIC"
WEIGHTS = "quant_model_weights.safetensors"
DESCRIPTION = "quant_model_description.json"
# vLLM fuses these into one linear, which has one transform.
_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def export_vllm_ascend(folder: files.Folder, layers: Mapping[str, Any]) -> None:
    """Write layers, and the model's float arrays, by name. What would not deploy is refused."""
    quantized, tensors = files.split_entries(layers)
    for name, array in tensors.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be a layer or a float array, got {array.dtype}")
    floats = {*tensors, *(f"{name}.bias" for name in quantized)}
    for name, layer in quantized.items():
        if reason := _obstacle(name, quantized):
            raise ValueError(f"{name} would not deploy: {reason}")
        scale = np.asarray(layer.weight.scale, np.float32)[:, None]
        parts = {
            "weight": unpack_int4(layer.weight.values),
            "weight_scale": scale,
            "weight_offset": np.zeros_like(scale),
            "left_trans": np.asarray(layer.transform.p1).T,
            "right_trans": layer.transform.p2,
            "clip_ratio": np.asarray(layer.transform.clip_ratio, np.float32).reshape(1),
            "bias": layer.bias,
        }
        files.add_parts(tensors, name, parts)
    schemes = {name: "FLOAT" if name in floats else SCHEME for name in sorted(tensors)}
    text = json.dumps({"version": "1.0.0", "model_quant_type": SCHEME} | schemes, indent=2)
    folder = Path(folder)
    with staging(folder):
        with files.naming_failure(folder / WEIGHTS):
            files.write_tensors(staged(folder, WEIGHTS), tensors, {"format": "pt"})
        with files.naming_failure(folder / DESCRIPTION):
            staged(folder, DESCRIPTION).write_text(text, encoding="utf-8")
            publish(folder, [WEIGHTS], [], index=DESCRIPTION)


def import_vllm_ascend(folder: files.Folder) -> dict[str, Any]:
    """A `QuantLinear` for each linear of that scheme, and every other tensor as a NumPy array."""
    recover(Path(folder))
    names = _quantized_names(Path(folder, DESCRIPTION))
    tensors: dict[str, Any] = {}
    for path in sorted(Path(folder).glob("quant_model_weight*.safetensors")):
        shard, _ = files.read_tensors(path)
        if twice := shard.keys() & tensors.keys():
            raise ValueError(f"{min(twice)} is both in {path} and in another file of that folder")
        tensors |= shard
    if not tensors:
        raise ValueError(f"{folder} holds no tensors: {WEIGHTS} or its shards are missing")
    return jax.device_put({name: _imported(name, tensors) for name in names}) | tensors


def _obstacle(name: str, layers: Mapping[str, QuantLinear]) -> str | None:
    transform = layers[name].transform
    sizes, expected = (len(transform.p1), len(transform.p2)), factorize(transform.width)
    parent, dot, own = name.rpartition(".")
    sibling = parent + dot + _FUSED_WITH.get(own, own)
    if transform.p1.ndim != 2:
        return "it is a stack of layers; export each under its own name"
    if transform.channel_scale is not None:
        return "its channel scale is not folded; use fold, or calibrate with channel_scale=False"
    if transform.padding:
        return f"its width, {transform.width}, needs padding, which the loader does not add"
    if sizes != expected:
        return f"its factor sizes are {sizes}, and the loader expects {expected}"
    if sizes[1] % 8:
        return f"N, the size of p2, must be a multiple of 8, got {sizes[1]}"
    if max(sizes) > LARGEST_FACTOR:
        return f"its factor sizes are {sizes}, and the operator takes at most {LARGEST_FACTOR}"
    if sibling in layers and not _same(transform, layers[sibling].transform):
        return f"vLLM fuses it with {sibling}, whose transform differs; calibrate them in one call"
    return None


def _same(a: Transform, b: Transform) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def _quantized_names(path: Path) -> list[str]:
    if not path.is_file():
        raise ValueError(f"{path.parent} is not a vllm-ascend checkpoint: it has no {path.name}")
    try:
        schemes = json.loads(path.read_text(encoding="utf-8-sig")).items()
    except (AttributeError, ValueError) as error:
        raise ValueError(f"{path} is cut short, or is not a JSON object: {error}") from None
    names = [k.removesuffix(".weight") for k, s in schemes if s == SCHEME and k.endswith(".weight")]
    if not names:
        raise ValueError(f"{path} names no weight of the scheme {SCHEME}")
    return names


def _imported(name: str, tensors: dict[str, Any]) -> QuantLinear:
    codes, scale, left, right, clip_ratio = (
        files.take(tensors, f"{name}.{part}")
        for part in ("weight", "weight_scale", "left_trans", "right_trans", "clip_ratio")
    )
    tensors.pop(f"{name}.weight_offset", None)  # the loader reads it and never uses it
    is_matrix = codes.dtype == np.int8 and codes.ndim == 2 and codes.size
    if not (is_matrix and codes.min() >= -8 and codes.max() <= 7):
        raise ValueError(f"{name}.weight must be an int8 matrix of codes from -8 to 7")
    transform = Transform(left.T, right, None, clip_ratio.astype(np.float32).squeeze())
    weight = Quantized(pack_int4(codes), scale.astype(np.float32).reshape(-1))
    return files.checked(name, QuantLinear(transform, weight, tensors.pop(f"{name}.bias", None)))
