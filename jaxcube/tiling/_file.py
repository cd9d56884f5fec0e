"""Tilings on disk: the kernel's 200 bytes, or JSON that also says what the tiling is for."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._problem import describe
from jaxcube.tiling._record import CubeTiling

FORMAT_VERSION = 1
_LARGEST_FILE = 2**20


def save(path: str | os.PathLike[str], tiling: CubeTiling, **options: Any) -> None:
    """Write the 200 bytes or, if `path` ends in .json, the fields and the problem's `options`."""
    path = Path(path)
    if _is_json(path):
        path.write_text(json.dumps(as_document(tiling, **options), indent=2) + "\n", "utf-8")
    else:
        path.write_bytes(tiling.to_bytes())


def load(path: str | os.PathLike[str]) -> tuple[CubeTiling, dict[str, Any]]:
    """The tiling in a file, and the options for `check` and `estimate` that were saved with it.

    A .json file may also be a bare object of fields, as `CubeTiling.from_dict` takes.
    """
    path = Path(path)
    with path.open("rb") as file:
        raw = file.read(_LARGEST_FILE + 1)
    try:
        if len(raw) > _LARGEST_FILE:
            raise ValueError("a tiling is 200 bytes or a little JSON, got more than 1 MiB")
        if _is_json(path):
            return _from_document(json.loads(raw))
        return CubeTiling.from_bytes(raw), {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def as_document(tiling: CubeTiling, **options: Any) -> dict[str, Any]:
    """What `save` writes as JSON. The chip is written out in full, so the file stands alone."""
    problem = describe(**options)
    plain = {"platform": dataclasses.asdict(problem.platform)}
    for name, value in options.items():
        if name.endswith("dtype") and value is not None:
            value = parse_dtype(value).name
        if name != "platform":  # enums go by name; NumPy's integers and tuples become JSON's
            plain[name] = np.asarray(getattr(value, "name", value)).tolist()
    return {"format_version": FORMAT_VERSION, "problem": plain, "tiling": tiling.to_dict()}


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _from_document(document: Any) -> tuple[CubeTiling, dict[str, Any]]:
    if isinstance(document, dict) and "tiling" not in document:
        document = {"tiling": document}
    if not isinstance(document, dict) or not isinstance(document["tiling"], dict):
        raise ValueError('expected an object of fields, such as {"M": 256, "baseM": 128, ...}')
    if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, but this release reads {FORMAT_VERSION}")
    options = dict(document.get("problem", {}))
    if isinstance(options.get("platform"), dict):
        options["platform"] = PlatformInfo(**options["platform"])
    describe(**options)
    return CubeTiling.from_dict(document["tiling"]), options
