"""A model's folder, float or quantized: checked when it is opened, and read a block at a time."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import huggingface_hub

from jaxcube.learn import storage
from jaxcube.learn._schemes import Scheme
from jaxcube.models._config import Config, read_config
from jaxcube.models._forward import Block, Linear

type Name = str | os.PathLike[str]

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
RECORD, KV_FILE = "jaxcube_run.json", "jaxcube_kv_cache.tensors"
# Weights in other formats, most of them pickles. They are neither fetched, opened nor copied.
OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle", "*.gguf", "*.onnx", "*.h5"),
    *("*.msgpack", "*.ot", "*.npz", "*.index.json", "*.safetensors"),
)
TEMPLATES = "additional_chat_templates"
_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    folder: Path
    config: Config
    shards: storage.Shards
    schemes: dict[str, Scheme]  # of the quantized linears, by their full names

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_FLOATS[self.shards.places[EMBEDDING].dtype])

    def tensor(self, name: str) -> np.ndarray:
        return self.shards.read([name])[name]

    def names_in(self, index: int) -> list[str]:
        start = prefix(index)
        return [name for name in self.shards.places if name.startswith(start) and _is_used(name)]

    def block(self, index: int) -> Block:
        start, config = prefix(index), self.config
        schemes = {
            n: self.schemes[n] for name in config.linears if (n := start + name) in self.schemes
        }
        entries = storage.from_tensors(self.shards.read(self.names_in(index)), schemes)
        parts: dict[str, Any] = {name: entries[f"{start}{name}.weight"] for name in config.norms}
        for name in config.linears:
            parts[name] = entries.get(full := start + name) or Linear(
                entries[f"{full}.weight"], entries.get(f"{full}.bias")
            )
        return jax.device_put(Block(parts, config, config.windows[index]))

    def head(self, rough: bool = False) -> tuple[Array, Linear]:
        """The last norm's gain, and the linear that gives the logits."""
        weight = self.tensor(HEAD if HEAD in self.shards.places else EMBEDDING)
        return jax.device_put((self.tensor(NORM), Linear(weight, None, rough)))  # type: ignore[arg-type]

    def embed(self, windows: np.ndarray, batch: int = 1) -> list[Array]:
        """The residual stream, as `[batch, tokens, hidden]` for each batch of windows."""
        table, batches = self.tensor(EMBEDDING), windows.reshape(-1, batch, windows.shape[1])
        return [jnp.asarray(table[tokens].astype(np.float32)) for tokens in batches]


def prefix(index: int) -> str:
    return f"model.layers.{index}."


def _is_used(name: str) -> bool:
    """Old checkpoints hold the rotary frequencies, which follow from the config."""
    return not name.endswith(".inv_freq")


def open_model(name: Name) -> Model:
    """The folder of that name, or else that model of the Hugging Face Hub."""
    folder = Path(name) if Path(name).is_dir() else _fetch(os.fspath(name))
    is_quantized = (folder / storage.DESCRIPTION).exists()
    if (folder / RECORD).exists() and not is_quantized:
        raise ValueError(f"{folder} is unfinished: run the same `jaxcube quantize` again to resume")
    config = read_config(folder)
    shards, schemes = (
        storage.open_export(folder) if is_quantized else (storage.find_shards(folder), {})
    )
    if not shards.places:
        raise ValueError(
            f"{folder} has no model.safetensors, nor shards of it. Other formats, such as "
            "pytorch_model.bin, are pickles that can run code, and are never opened"
        )
    model = Model(folder, config, shards, schemes)
    _check_tensors(model)
    return model


def _fetch(name: str) -> Path:
    if os.path.exists(name):
        raise ValueError(f"{name} is a file: name the model's folder, which holds config.json")
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"there is no model folder {name}")
    download = huggingface_hub.snapshot_download
    try:
        # The config comes first, so that an unknown architecture costs no download of weights.
        read_config(Path(huggingface_hub.hf_hub_download(name, "config.json")).parent)
        download(name, ignore_patterns=[*OTHER_WEIGHTS, "*/*"])
        weights = [f"{stem}*.safetensors*" for stem in ("model", "quant_model_weight")]
        return Path(download(name, allow_patterns=[*weights, f"{TEMPLATES}/*"]))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"{name} is not a folder, and the Hub did not give it: {reason}") from None


def _check_tensors(model: Model) -> None:
    """Every tensor that the config calls for is there, and no other."""
    config, places = model.config, model.shards.places
    table = config.vocabulary, config.hidden
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, NORM: (config.hidden,)}
    if HEAD in places or not config.tied_head:
        shapes[HEAD] = table
    for start in map(prefix, range(config.depth)):
        shapes |= {f"{start}{name}.weight": (size,) for name, size in config.norms.items()}
        shapes |= {f"{start}{name}.weight": shape for name, shape in config.linears.items()}
        shapes |= {f"{start}{name}.bias": config.linears[name][:1] for name in config.biased}
    quantized = {f"{name}.weight" for name in model.schemes}
    for name, shape in shapes.items():
        if name not in places:
            raise ValueError(f"{model.folder} lacks the tensor {name}, which its config calls for")
        _, found, dtype = places[name]
        if name in quantized and name.startswith("model.layers."):
            found = found[:-1] + shape[-1:]  # codes may be packed, and are checked as they are read
        elif dtype not in _FLOATS:
            raise ValueError(f"{model.folder} is already quantized: {name} is of type {dtype}")
        if found != shape:
            raise ValueError(f"{model.folder}: {name} is {found}, but the config calls for {shape}")
    for name in sorted(places.keys() - shapes.keys()):
        linear, _, part = name.rpartition(".")
        if _is_used(name) and not (linear in model.schemes and part != "bias"):
            raise ValueError(f"{model.folder} has the tensor {name}, which its config does not use")
