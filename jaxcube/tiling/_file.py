"""Tilings on disk: the kernel's 200 bytes, or JSON that also says what the tiling is for."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.files import replacing
from jaxcube.tiling._disk import reading
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._problem import describe
from jaxcube.tiling._record import CubeTiling, as_record

_FORMAT_VERSION = 1


def save(path: str | os.PathLike[str], tiling: CubeTiling, **options: Any) -> None:
    """Write the 200 bytes or, if `path` ends in .json, the fields and the problem's `options`.

    If the write fails, a file that was at `path` stays as it was.
    """
    raw = as_record(tiling).to_bytes()
    if _is_json(path):
        raw = json.dumps(as_document(tiling, **options), indent=2).encode() + b"\n"
    with replacing(path) as draft:
        draft.write_bytes(raw)


def load(path: str | os.PathLike[str]) -> tuple[CubeTiling, dict[str, Any]]:
    """The tiling in a file, and the options for `check` and `estimate` that were saved with it.

    A .json file may also be a bare object of fields, as `CubeTiling.from_dict` takes.
    """
    with reading(path) as raw:
        if _is_json(path):
            return _from_document(_parse_json(raw))
        return CubeTiling.from_bytes(raw), {}


def as_document(tiling: CubeTiling, **options: Any) -> dict[str, Any]:
    """What `save` writes as JSON. The chip is written out in full, so the file stands alone."""
    problem = {"platform": dataclasses.asdict(describe(**options).platform)}
    for name, value in options.items():
        if name.endswith("dtype") and value is not None:
            value = parse_dtype(value).name
        if name != "platform":  # enums go by name; NumPy's integers and tuples become JSON's
            problem[name] = np.asarray(getattr(value, "name", value)).tolist()
    fields = as_record(tiling).to_dict()
    return {"format_version": _FORMAT_VERSION, "problem": problem, "tiling": fields}


def _is_json(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".json"


def _parse_json(raw: bytes) -> Any:
    try:
        return json.loads(raw, object_pairs_hook=_without_repeats, parse_float=_number)
    except json.JSONDecodeError as error:
        raise ValueError(f"the file is not valid JSON: {error}") from None


def _number(text: str) -> int | float:
    """Tools that hold all numbers as floats, such as pandas, write 128 as 128.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    last = dict(pairs)
    for key, value in pairs:
        if value is not last[key] and value != last[key]:
            raise ValueError(f"{key!r} is given twice, as {value!r} and as {last[key]!r}")
    return last


def _from_document(document: Any) -> tuple[CubeTiling, dict[str, Any]]:
    if not isinstance(document, dict) or not document.keys() & {"tiling", "format_version"}:
        return CubeTiling.from_dict(document), {}
    if (version := document.get("format_version", _FORMAT_VERSION)) != _FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, but this release reads {_FORMAT_VERSION}")
    if "tiling" not in document:
        raise ValueError('the file has no "tiling"')
    if not isinstance(options := document.get("problem", {}), dict):
        raise ValueError(f'"problem" must be an object of options, got {options!r}')
    if isinstance(options.get("platform"), dict):
        options["platform"] = PlatformInfo(**options["platform"])
    elif "platform" in options:
        PlatformInfo.named(options["platform"])  # a file may name a chip, but no other file
    describe(**options)
    return CubeTiling.from_dict(document["tiling"]), options
