"""jaxcube's own checkpoint: one safetensors file, which holds any layer as it is."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxcube.core.files import making_folders, replacing
from jaxcube.learn._schemes import W4A4, Scheme, as_scheme
from jaxcube.learn._transform import Transform
from jaxcube.learn.storage._entries import add_parts, restored, split_entries, stored_scale, take
from jaxcube.learn.storage._tensors import Folder, naming_failure, read_tensors, write_tensors

FILE = "jaxcube.safetensors"
# Format 2 adds the schemes. A file with only W4A4 layers stays in format 1.
VERSIONS = "1", "2"


def save(folder: Folder, layers: Mapping[str, Any]) -> None:
    """Write `QuantLinear` layers, and plain arrays such as folded norms, by name.

    An earlier checkpoint in `folder` is replaced in one step, or if anything fails, kept.
    """
    quantized, tensors = split_entries(layers)
    for name, layer in quantized.items():
        transform = layer.transform
        parts = {
            "weight": layer.weight.values,
            "weight_scale": stored_scale(layer),
            "bias": layer.bias,
            "p1": transform.p1,
            "p2": transform.p2,
            "channel_scale": transform.channel_scale,
            "clip_ratio": transform.clip_ratio,
        }
        add_parts(tensors, name, parts)
    paddings = {name: layer.transform.padding for name, layer in quantized.items()}
    metadata = {"jaxcube_version": VERSIONS[0], "layers": json.dumps(paddings)}
    if schemes := {name: q.scheme for name, q in quantized.items() if q.scheme != W4A4.name}:
        metadata |= {"jaxcube_version": VERSIONS[1], "schemes": json.dumps(schemes)}
    path = Path(folder, FILE)
    with naming_failure(path), making_folders([path.parent]), replacing(path) as draft:
        write_tensors(draft, tensors, metadata)


def load(folder: Folder) -> dict[str, Any]:
    """What `save` wrote: the layers, and the plain arrays as NumPy arrays."""
    path = Path(folder, FILE)
    if not Path(folder).exists():
        raise FileNotFoundError(f"there is no checkpoint folder {folder}")
    if not path.is_file():
        raise ValueError(
            f"{folder} is not a jaxcube checkpoint: it must be a folder that holds {FILE} "
            "(import_vllm_ascend reads vllm-ascend's layout)"
        )
    tensors, metadata = read_tensors(path)
    layers = {}
    for name, (padding, scheme) in _listed(path, metadata).items():
        values, scale, clip_ratio = (
            take(tensors, f"{name}.{part}") for part in ("weight", "weight_scale", "clip_ratio")
        )
        p1, p2 = (
            take(tensors, f"{name}.{p}") if scheme.has_factors else None for p in ("p1", "p2")
        )
        channel_scale, bias = (tensors.pop(f"{name}.{p}", None) for p in ("channel_scale", "bias"))
        transform = Transform(p1, p2, channel_scale, clip_ratio, padding)  # type: ignore[arg-type]
        layers[name] = restored(name, scheme, transform, values, scale, bias)
    return jax.device_put(layers) | tensors


def _listed(path: Path, metadata: dict[str, str]) -> dict[str, tuple[int, Scheme]]:
    """The padding and the scheme of each layer."""
    if "jaxcube_version" not in metadata:
        raise ValueError(f"{path} is not a jaxcube checkpoint: it has no format version")
    if (version := metadata["jaxcube_version"]) not in VERSIONS:
        raise ValueError(f"{path} has format version {version}; this jaxcube reads 1 and 2")
    try:
        paddings, schemes = (
            json.loads(metadata["layers"]),
            json.loads(metadata.get("schemes", "{}")),
        )
        return {name: (n, as_scheme(schemes.get(name, W4A4.name))) for name, n in paddings.items()}
    except AttributeError, KeyError, ValueError:
        raise ValueError(f"{path} is damaged: its list of layers cannot be read") from None
