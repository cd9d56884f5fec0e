"""The `W4A4_FLATQUANT_DYNAMIC` layout that vllm-ascend loads, for one tensor-parallel rank."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.files import check_replaceable, publish, recover, staged, staging
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._transform import Transform
from jaxcube.learn.storage import _vllm_rules as rules
from jaxcube.learn.storage._entries import add_parts, checked, split_entries, take
from jaxcube.learn.storage._tensors import (
    Folder,
    naming_failure,
    opened,
    read_object,
    read_shards,
    write_tensors,
)
from jaxcube.ops import Quantized, pack_int4, unpack_int4

WEIGHTS = "quant_model_weights.safetensors"
DESCRIPTION = "quant_model_description.json"
_METADATA = {"format": "pt"}
_CHECKPOINT_FILES = (
    DESCRIPTION,
    "*.safetensors",
    "*.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
)


def export_vllm_ascend(folder: Folder, layers: Mapping[str, Any], *, force: bool = False) -> None:
    """Write layers, and the model's float arrays, by name. What would not deploy is refused.

    An earlier export in `folder` is replaced. Any other checkpoint there is refused, since vLLM
    would load its files too; `force` removes all of them instead.
    """
    folder, force = Path(folder), flag("force", force)
    quantized, arrays = split_entries(layers)
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be a layer or a float array, got {array.dtype}")
    rules.check_loads(quantized, arrays.keys())
    tensors = dict(arrays)
    for name, layer in quantized.items():
        add_parts(tensors, name, _exported(layer))
    description = rules.describe(tensors, quantized) | rules.tied_heads(tensors)
    with staging(folder):
        obsolete = _files_to_remove(folder, force)
        with naming_failure(folder / WEIGHTS):
            write_tensors(staged(folder, WEIGHTS), tensors, _METADATA)
        with naming_failure(folder / DESCRIPTION):
            staged(folder, DESCRIPTION).write_text(_as_text(description), encoding="utf-8")
            publish(folder, [WEIGHTS], obsolete, index=DESCRIPTION)


def check_export(folder: Folder, widths: Mapping[str, int], *, force: bool = False) -> None:
    """Raise, before a long calibration, what the export would raise about these after it.

    `widths` has the input width of each linear that will be quantized, by name.
    """
    for name, width in widths.items():
        rules.check_width(name, width)
    recover(Path(folder))
    _files_to_remove(Path(folder), flag("force", force))


def import_vllm_ascend(folder: Folder) -> dict[str, Any]:
    """A `QuantLinear` for each linear of that scheme, and every other tensor as a NumPy array."""
    recover(Path(folder))
    schemes = _weight_schemes(Path(folder, DESCRIPTION))
    tensors: dict[str, Any] = read_shards(folder, "quant_model_weight") or read_shards(folder)
    if not tensors:
        raise ValueError(
            f"{folder} holds no tensors: {WEIGHTS}, model.safetensors and their shards are missing"
        )
    for name in schemes:
        if name not in tensors and not name.endswith(rules.HEAD):  # a tied head has no tensor
            raise ValueError(f"{folder} lacks the tensor {name}, which its description names")
    names = [name.removesuffix(".weight") for name in schemes if schemes[name] == rules.SCHEME]
    return jax.device_put({name: _imported(name, tensors) for name in names}) | tensors


def _files_to_remove(folder: Path, force: bool) -> list[str]:
    """The files of another checkpoint, if they may go. The export's own two are replaced."""
    found = {path.name for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)}
    for name in sorted(found):
        with naming_failure(folder / name):
            check_replaceable(folder / name)
    replaced = {WEIGHTS, DESCRIPTION}
    if not force and (foreign := sorted(found - replaced if _holds_an_export(folder) else found)):
        names = ", ".join(foreign[:3]) + (", ..." if foreign[3:] else "")
        raise ValueError(
            f"{folder} holds checkpoint files that are not as export_vllm_ascend wrote them "
            f"({names}): choose another folder, or replace them all with force=True (--force)"
        )
    return sorted(found - replaced)


def _holds_an_export(folder: Path) -> bool:
    """Other tools use the same file names, so ours are known by the description's exact text."""
    try:
        text = (folder / DESCRIPTION).read_text(encoding="utf-8-sig")
        with opened(folder / WEIGHTS) as file:
            names, metadata = file.keys(), file.metadata()
    except OSError, ValueError:
        return False
    layers = {name.removesuffix(".left_trans") for name in names if name.endswith(".left_trans")}
    description = rules.describe(names, layers)  # version 0.1.0 listed no tied head
    texts = _as_text(description), _as_text(description | rules.tied_heads(names))
    return metadata == _METADATA and text.strip() in texts


def _as_text(description: dict[str, str]) -> str:
    return json.dumps(description, indent=2)


def _weight_schemes(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} is not a vllm-ascend checkpoint: it has no {path.name}")
    schemes = {key: value for key, value in read_object(path).items() if key.endswith(".weight")}
    if rules.SCHEME not in schemes.values():
        raise ValueError(f"{path} names no weight of the scheme {rules.SCHEME}")
    return schemes


def _exported(layer: QuantLinear) -> dict[str, Any]:
    scale = np.asarray(layer.weight.scale, np.float32)[:, None]
    return {
        "weight": unpack_int4(layer.weight.values),
        "weight_scale": scale,
        "weight_offset": np.zeros_like(scale),
        "left_trans": np.asarray(layer.transform.p1).T,
        "right_trans": layer.transform.p2,
        "clip_ratio": np.asarray(layer.transform.clip_ratio, np.float32).reshape(1),
        "bias": layer.bias,
    }


def _imported(name: str, tensors: dict[str, Any]) -> QuantLinear:
    codes, scale, left, right, clip_ratio = (
        take(tensors, f"{name}.{part}")
        for part in ("weight", "weight_scale", "left_trans", "right_trans", "clip_ratio")
    )
    tensors.pop(f"{name}.weight_offset", None)  # the loader reads it and never uses it
    is_matrix = codes.dtype == np.int8 and codes.ndim == 2 and codes.size
    if not (is_matrix and codes.min() >= -8 and codes.max() <= 7):
        raise ValueError(f"{name}.weight must be an int8 matrix of codes from -8 to 7")
    transform = Transform(left.T, right, None, clip_ratio.astype(np.float32).squeeze())
    weight = Quantized(pack_int4(codes), scale.astype(np.float32).reshape(-1))
    return checked(name, QuantLinear(transform, weight, tensors.pop(f"{name}.bias", None)))
