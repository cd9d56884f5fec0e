"""Safetensors files, alone or as the shards of one model."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.files import inside
from jaxcube.learn._extra import safetensors

type Folder = str | os.PathLike[str]

_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


@contextlib.contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"{path} cannot be written, so nothing was replaced: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # safetensors swaps in a private file of its own


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}") from None
    except AttributeError as error:
        raise ValueError(f"{path} holds a dtype that NumPy lacks: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors of a file, and its metadata."""
    with opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}


def read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (AttributeError, ValueError) as error:
        raise ValueError(f"{path} is cut short, or is not a JSON object: {error}") from None


class Place(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Shards(NamedTuple):
    """Where each tensor of a model is, by name."""

    places: dict[str, Place]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Copies of these tensors. No file stays mapped, so memory holds nothing else."""
        tensors: dict[str, np.ndarray] = {}
        for path, group in itertools.groupby(names, lambda name: self.places[name].path):
            with opened(path) as file:
                tensors |= {name: file.get_tensor(name) for name in group}
        return tensors


def read_shards(folder: Folder, stem: str = "model") -> dict[str, np.ndarray]:
    """All the tensors that `find_shards` finds."""
    shards = find_shards(folder, stem)
    return shards.read(shards.places)


def find_shards(folder: Folder, stem: str = "model") -> Shards:
    """The tensors of a model's safetensors files, whose names begin with `stem`.

    If they have an index, it says which files to read. A shard or a tensor that the index or the
    shards' numbering calls for must be there. The result is empty if there are no such files.
    """
    folder = Path(folder)
    shards = sorted(path.name for path in folder.glob(f"{stem}*.safetensors"))
    places: dict[str, str] = {}
    for index in sorted(folder.glob(f"{stem}*.safetensors.index.json")):
        listed = _weight_map(index)
        # Merging shards into one file often leaves their index behind.
        if not shards or any((folder / shard).exists() for shard in {*listed.values()}):
            places |= listed
    shards = sorted({*places.values()}) or shards
    _check_all_present(folder, shards)
    tensors: dict[str, Place] = {}
    for shard in shards:
        with opened(path := folder / shard) as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            found = {n: Place(path, (*v.get_shape(),), v.get_dtype()) for n, v in views.items()}
        if twice := found.keys() & tensors.keys():
            raise ValueError(
                f"{min(twice)} is both in {folder / shard} and in another file of that folder"
            )
        tensors |= found
    if absent := places.keys() - tensors.keys():
        name = min(absent)
        raise ValueError(f"{folder / places[name]} lacks the tensor {name}, which the index names")
    return Shards(tensors)


def _weight_map(index: Path) -> dict[str, str]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise ValueError(f'{index} needs a "weight_map" from tensor names to file names')
    for shard in {*places.values()}:
        inside(shard)
    return places


def _check_all_present(folder: Path, shards: list[str]) -> None:
    for shard in shards:
        if not (folder / shard).is_file():
            raise ValueError(f"{folder} lacks the shard {shard}")
    numbers: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        numbers.setdefault((match[1], match[3]), set()).add(int(match[2]))
    for (stem, total), found in numbers.items():
        if len(found) < int(total):
            gap = next(number for number in itertools.count(1) if number not in found)
            raise ValueError(
                f"{folder} lacks the shard {stem}-{gap:0{len(total)}}-of-{total}.safetensors"
            )
