"""The layout that vllm-ascend loads, for one tensor-parallel rank."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcube.core.arguments import either, flag
from jaxcube.core.files import check_replaceable, publish, recover, staged, staging
from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import QuantLinear
from jaxcube.learn._schemes import MXFP4, SCHEMES, W4A4, W8A8, Scheme, as_scheme
from jaxcube.learn._transform import Transform
from jaxcube.learn.storage import _vllm_rules as rules
from jaxcube.learn.storage._entries import add_parts, restored, split_entries, stored_scale, take
from jaxcube.learn.storage._tensors import (
    Folder,
    Shards,
    find_shards,
    naming_failure,
    opened,
    read_object,
    write_tensors,
)
from jaxcube.ops import pack_int4, unpack_int4

WEIGHTS = "quant_model_weights.safetensors"
DESCRIPTION = "quant_model_description.json"
METADATA = {"format": "pt"}
_SERVED = {scheme.served_as: scheme for scheme in SCHEMES.values()}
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
    tensors, schemes = to_tensors(layers)
    with staging(folder):
        obsolete = _files_to_remove(folder, force)
        with naming_failure(folder / WEIGHTS):
            write_tensors(staged(folder, WEIGHTS), tensors, METADATA)
        with naming_failure(folder / DESCRIPTION):
            staged(folder, DESCRIPTION).write_text(description(tensors, schemes), encoding="utf-8")
            publish(folder, [WEIGHTS], obsolete, index=DESCRIPTION)


def to_tensors(
    entries: Mapping[str, Any], dtype: np.dtype | None = None
) -> tuple[dict[str, Any], dict[str, Scheme]]:
    """The loader's tensors for these layers and arrays, and the scheme of each layer.

    `dtype` is the model's. By default it is that of the embedding, or with none, float32.
    """
    quantized, arrays = split_entries(entries)
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be a layer or a float array, got {array.dtype}")
    rules.check_loads(quantized, arrays.keys())
    if dtype is None:
        tables = (a.dtype for name, a in arrays.items() if rules.EMBEDDING.search(name))
        dtype = next(tables, np.dtype(np.float32))
    tensors = dict(arrays)
    for name, layer in quantized.items():
        add_parts(tensors, name, _exported(name, layer, dtype))
    return tensors, {name: SCHEMES[layer.scheme] for name, layer in quantized.items()}


def description(tensors: Collection[str], schemes: Mapping[str, Scheme]) -> str:
    """The text of the file that gives the loader the scheme of each tensor."""
    return _as_text(rules.describe(tensors, schemes) | rules.tied_heads(tensors))


def check_export(
    folder: Folder, widths: Mapping[str, int], *, scheme: str = "w4a4", force: bool = False
) -> None:
    """Raise, before a long calibration, what the export would raise about these after it.

    `widths` has the input width of each linear that will be quantized, by name.
    """
    for name, width in widths.items():
        rules.check_width(name, width, as_scheme(scheme))
    recover(Path(folder))
    _files_to_remove(Path(folder), flag("force", force))


def import_vllm_ascend(folder: Folder) -> dict[str, Any]:
    """A `QuantLinear` for each linear of our schemes, and every other tensor as a NumPy array."""
    shards, schemes = open_export(folder)
    return from_tensors(shards.read(shards.places), schemes)


def open_export(folder: Folder) -> tuple[Shards, dict[str, Scheme]]:
    """Where the tensors are, and which linears are of our schemes."""
    recover(Path(folder))
    served = _served_weights(Path(folder, DESCRIPTION))
    if not (schemes := _schemes(served)):
        raise ValueError(
            f"{Path(folder, DESCRIPTION)} names no weight of the scheme {either(_SERVED)}"
        )
    shards = find_shards(folder, "quant_model_weight")
    shards = shards if shards.places else find_shards(folder)
    if not shards.places:
        raise ValueError(
            f"{folder} holds no tensors: {WEIGHTS}, model.safetensors and their shards are missing"
        )
    for name in served:
        if name not in shards.places and not name.endswith(rules.HEAD):  # a tied head has none
            raise ValueError(f"{folder} lacks the tensor {name}, which its description names")
    return shards, schemes


def from_tensors(tensors: Mapping[str, Any], schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """The inverse of `to_tensors`."""
    rest = dict(tensors)
    layers = {name: _imported(name, scheme, rest) for name, scheme in schemes.items()}
    return jax.device_put(layers) | rest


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
        schemes = _schemes(_served_weights(folder / DESCRIPTION))
    except OSError, ValueError:
        return False
    # Version 0.1.0 listed no tied head.
    texts = description(names, schemes), _as_text(rules.describe(names, schemes))
    return metadata == METADATA and text.strip() in texts


def _as_text(description: dict[str, Any]) -> str:
    return json.dumps(description, indent=2)


def _served_weights(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} is not a vllm-ascend checkpoint: it has no {path.name}")
    return {key: str(value) for key, value in read_object(path).items() if key.endswith(".weight")}


def _schemes(served: dict[str, str]) -> dict[str, Scheme]:
    return {name.removesuffix(".weight"): _SERVED[s] for name, s in served.items() if s in _SERVED}


def _exported(name: str, layer: QuantLinear, dtype: np.dtype) -> dict[str, Any]:
    scheme, transform, codes = SCHEMES[layer.scheme], layer.transform, layer.weight.values
    scale = stored_scale(layer).reshape(len(codes), -1)
    if scheme != MXFP4:
        scale = scale.astype(np.float32 if scheme == W4A4 else dtype)
        check.finite(f"{name}.weight_scale, in {scale.dtype},", scale)
    parts = {"weight": codes, "weight_scale": scale, "weight_offset": np.zeros_like(scale)}
    if scheme.has_factors:
        left, right = np.asarray(transform.p1).T, np.asarray(transform.p2)
        clip_ratio = np.asarray(transform.clip_ratio, np.float32).reshape(1)
        if scheme == MXFP4:
            left, right, clip_ratio = (
                left.astype(dtype),
                right.astype(dtype),
                np.ones(1, np.float32),
            )
        else:
            parts["weight"] = unpack_int4(codes)
        parts |= {"left_trans": left, "right_trans": right, "clip_ratio": clip_ratio}
    return {part: parts[part] for part in rules.PARTS[scheme]} | {"bias": layer.bias}


def _imported(name: str, scheme: Scheme, tensors: dict[str, Any]) -> QuantLinear:
    tensors.pop(f"{name}.weight_offset", None)  # the loader reads it and never uses it
    codes, scale, *rest = (
        take(tensors, f"{name}.{part}") for part in rules.PARTS[scheme] if part != "weight_offset"
    )
    transform = Transform(None, None)
    if scheme != W8A8:
        left, right, clip_ratio = rest
        transform = Transform(left.T, right, None, clip_ratio.astype(np.float32).squeeze())
    if scheme == W4A4:
        is_matrix = codes.dtype == np.int8 and codes.ndim == 2 and codes.size
        if not (is_matrix and codes.min() >= -8 and codes.max() <= 7):
            raise ValueError(f"{name}.weight must be an int8 matrix of codes from -8 to 7")
        codes = pack_int4(codes)
    if scheme != MXFP4:
        scale = scale.astype(np.float32).reshape(-1)
    elif scale.ndim == 2 and scale.shape[1] % 2 == 0:
        scale = scale.reshape(len(scale), -1, 2)
    return restored(name, scheme, transform, codes, scale, tensors.pop(f"{name}.bias", None))
