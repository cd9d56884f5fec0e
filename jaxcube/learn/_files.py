"""What both kinds of checkpoint share: whole files or none, and layers checked on the way."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcube.learn._extra import safetensors
from jaxcube.learn._layers import FakeQuantLinear, QuantLinear
from jaxcube.learn._transform import check_invertible

Folder = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    partial.touch()
    mode = partial.stat().st_mode  # as the umask gives it; safetensors makes its files private
    try:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, path, metadata)


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}") from None


def split_entries(entries: Mapping[str, Any]) -> tuple[dict[str, QuantLinear], dict[str, Any]]:
    """The layers and the plain arrays among what a user asked to write."""
    if not isinstance(entries, Mapping):
        raise TypeError(f"layers must be a dict by name, got {type(entries).__name__}")
    layers, arrays = {}, {}
    for name, entry in entries.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"names must be strings other than __metadata__, got {name!r}")
        if isinstance(entry, QuantLinear):
            layers[name] = checked(name, entry)
        elif isinstance(entry, np.ndarray | jax.Array):
            arrays[name] = entry
        else:
            advice = ": pack it first" if isinstance(entry, FakeQuantLinear) else ""
            raise TypeError(
                f"{name} must be a QuantLinear or an array, got {type(entry).__name__}{advice}"
            )
    return layers, arrays


def add_parts(tensors: dict[str, Any], layer: str, parts: Mapping[str, Any]) -> None:
    for part, tensor in parts.items():
        if (name := f"{layer}.{part}") in tensors:
            raise ValueError(f"the name {name} is taken by both an array and the layer {layer}")
        if tensor is not None:
            tensors[name] = tensor


def take(tensors: dict[str, Any], name: str) -> Any:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks the tensor {name}")
    return tensors.pop(name)


def checked(name: str, layer: QuantLinear) -> QuantLinear:
    """The layer with JAX arrays, if it can run. Leading axes, as of experts, are allowed."""
    layer = jax.tree.map(jnp.asarray, layer)
    try:
        _check(layer)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return layer


def _check(layer: QuantLinear) -> None:
    transform, (values, scale) = layer.transform, layer.weight
    check_invertible(transform)
    rows = (*transform.p1.shape[:-2], *scale.shape[-1:])
    expected = (*rows, transform.size // 2)
    if values.dtype != np.uint8 or values.shape != expected or transform.size % 2:
        raise ValueError(
            f"weight must be uint8 {expected}, two codes a byte, to match its scales and "
            f"factors; got {values.dtype} {values.shape}"
        )
    for part, array in {"weight_scale": scale, "bias": layer.bias}.items():
        if array is not None and array.shape != rows:
            raise ValueError(f"{part} must have shape {rows}, got {array.shape}")
        if array is not None and not np.isfinite(np.asarray(array)).all():
            raise ValueError(f"{part} must be finite; it holds NaN or infinity")
    clip = np.asarray(transform.clip_ratio, np.float32)
    if clip.shape not in ((), rows[:-1]) or not ((clip > 0) & (clip <= 1)).all():
        raise ValueError(f"clip_ratio must be one ratio in (0, 1], got {clip}")
