"""Finds the case that a golden file belongs to."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.golden.comparing._pair import is_path, is_raw, open_operand, same_file
from jaxcube.golden.files._manifest import FORMAT, MANIFEST, File, Manifest, Output, size_flaw
from jaxcube.golden.files._storage import Elements, RawFile

_DEPTH = 3  # folders above a file in which its manifest may lie


@dataclasses.dataclass(frozen=True)
class Listing:
    """A golden as its manifest lists it, and the output that is judged against it."""

    folder: Path
    manifest: Manifest
    file: File
    output: Output


def listing(source: Any) -> Listing | None:
    """That of a golden, through links too. Any other file, or an array, has none."""
    if not is_path(source) or not Path(source).is_file():
        return None
    path = Path(source)
    for folder in (*path.absolute().parents[:_DEPTH], *path.resolve().parents[:_DEPTH]):
        if not (manifest := _manifest_in(folder)):
            continue
        for file in manifest.files:
            listed = file.role == "golden" and same_file(folder / file.path, path)
            if listed and not size_flaw(path, file.numeric):
                # W4A8 has a second golden, of its one output before the last rounding.
                own = (output for output in manifest.outputs if output.golden == file.path)
                return Listing(folder, manifest, file, next(own, manifest.outputs[0]))
    return None


def open_listed(
    output: Any,
    found: Listing,
    dtype: np.dtype | None,
    golden_dtype: np.dtype | None,
    default_rule: bool,
) -> tuple[Elements, RawFile] | None:
    """Both sides as the manifest lays them out, or None if the output is something else.

    The default rule is that of the manifest's dtype, whatever the user calls the same bytes.
    """
    # Against a golden from before the last rounding, the output's own is the one that it can equal.
    for file in (found.file, found.manifest.file(found.output.golden)):
        layout, golden = file.numeric, RawFile(found.folder / file.path, file.numeric)
        if not default_rule and {dtype, golden_dtype} - {None, layout.dtype}:
            continue
        if is_raw(output):
            if not size_flaw(Path(output), layout):
                return RawFile(Path(output), layout), golden
            continue
        with contextlib.suppress(TypeError, ValueError):
            shape = (layout.size,) if layout.guard else layout.shape
            return open_operand("output", output, layout.dtype, shape), golden
    if is_raw(output) and dtype is None:  # to be failed for its size
        return RawFile(Path(output), layout), golden
    return None


def _manifest_in(folder: Path) -> Manifest | None:
    """Another tool's manifest is passed over. One of ours that is damaged raises."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            ours = FORMAT.encode() in file.read(1 << 20)
    except OSError:
        return None
    return Manifest.read(folder) if ours else None
