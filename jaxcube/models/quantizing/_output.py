"""The output folder: whose it is, what a killed run leaves in it, and how it is finished.

The record of the options comes first, then a shard for each block, and the description last. So
no loader takes an unfinished folder for a model, and no run takes another's files for its own.
"""

import fnmatch
import json
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcube.core import files
from jaxcube.learn import storage
from jaxcube.learn._schemes import Scheme
from jaxcube.models._folder import KV_FILE, OTHER_WEIGHTS, RECORD, TEMPLATES, Model

STEM = "quant_model_weights"
INDEX = f"{STEM}.safetensors.index.json"
# It goes when the run ends. vLLM would load it if its name ended in .safetensors.
STATE = "jaxcube_state.tensors"
_HARMLESS = ".*partial", ".DS_Store", ".gitkeep", ".gitignore", "lost+found"
_OWN = RECORD, KV_FILE, STATE, INDEX, storage.DESCRIPTION


def shard_name(model: Model, number: int) -> str:
    """The blocks come first, from 0, and then the other tensors."""
    return f"{STEM}-{number + 1:05}-of-{model.config.depth + 1:05}.safetensors"


def side_files(source: Path) -> list[str]:
    """The config, the tokenizer, the licence: every file that does not hold weights."""
    paths = (path for path in (*source.iterdir(), *source.glob(f"{TEMPLATES}/*")) if path.is_file())
    unwanted = ".*", *OTHER_WEIGHTS, *_OWN
    kept = (path for path in paths if not _is_like(path.name, unwanted))
    return sorted(path.relative_to(source).as_posix() for path in kept)


def _is_like(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def read_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run that owns the folder, or None if it is free. Any other is refused."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder, and files must go into it")
    found = sorted(p.name for p in folder.glob("*") if not _is_like(p.name, _HARMLESS))
    if not found:
        return None
    record = storage.read_object(folder / RECORD) if RECORD in found else {}
    if not isinstance(record.get("options"), dict) or not isinstance(record.get("files"), list):
        names = ", ".join(found[:3]) + (", ..." if found[3:] else "")
        raise ValueError(f"{folder} holds something else ({names}): choose a new or empty folder")
    for name in found:
        if name.endswith(".safetensors") and name not in record["files"]:
            raise ValueError(f"{folder} holds something else ({name}), which vLLM would load too")
    return record


def claim(model: Model, folder: Path, options: dict[str, Any], force: bool) -> dict[str, Any]:
    """The record of the run to resume, or of a new one. `force` removes an earlier run's files."""
    if (record := read_record(folder)) and not force:
        if changed := [key for key in options if record["options"].get(key) != options[key]]:
            differences = "; ".join(
                _difference(k, record["options"].get(k), options[k]) for k in changed
            )
            raise ValueError(
                f"{folder} holds a run with other options ({differences}): repeat those to resume "
                "it, choose another folder, or start again with --force"
            )
        return record
    if record:
        _remove(folder, [storage.DESCRIPTION, STATE, *record["files"]])
    shards = (shard_name(model, number) for number in range(model.config.depth + 1))
    names = [*shards, INDEX, KV_FILE, *side_files(model.folder)]
    record = {"options": options, "files": names}
    write_text(folder / RECORD, json.dumps(record, indent=2))
    return record


def _difference(key: str, old: Any, new: Any) -> str:
    return f"another {key}" if key in ("model", "text") else f"{key} was {old}, and is now {new}"


def _remove(folder: Path, names: list[str]) -> None:
    paths = [folder / files.inside(name) for name in names]
    paths = [path for path in paths if path.parent.resolve().is_relative_to(folder.resolve())]
    for path in paths:
        files.check_replaceable(path)
    for path in paths:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with files.replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_tensors(model: Model, path: Path, tensors: Mapping[str, Any]) -> None:
    with storage.naming_failure(path), files.replacing(path) as draft:
        _as_private_as(next(iter(model.shards.places.values())).path, draft)
        storage.write_tensors(draft, tensors, storage.METADATA)


def copy_side_files(source: Path, folder: Path) -> None:
    for name in side_files(source):
        (folder / name).parent.mkdir(exist_ok=True)
        with files.replacing(folder / name) as draft:
            _as_private_as(source / name, draft)
            shutil.copyfile(source / name, draft)


def _as_private_as(source: Path, draft: Path) -> None:
    """What comes from a private file stays private, but a later run must be able to replace it."""
    draft.chmod(source.stat().st_mode & draft.stat().st_mode & 0o666 | stat.S_IWUSR)


def finish(folder: Path, record: dict[str, Any], schemes: Mapping[str, Scheme], size: int) -> None:
    places = storage.find_shards(folder, STEM).places
    index = {name: place.path.name for name, place in sorted(places.items())}
    text = json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2)
    write_text(folder / INDEX, text)
    write_text(folder / RECORD, json.dumps(record, indent=2))
    write_text(folder / storage.DESCRIPTION, storage.description(places, schemes))


def is_finished(folder: Path) -> bool:
    return (folder / storage.DESCRIPTION).exists()


def tidy(folder: Path) -> None:
    _remove(folder, [STATE])
