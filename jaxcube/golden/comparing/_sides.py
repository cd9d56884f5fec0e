"""Opens an output and its golden: raw files, .npy files or arrays, and any manifest nearby."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxcube.core.dtypes import bit_width, parse_dtype
from jaxcube.core.integers import ceil_div
from jaxcube.golden.comparing._fractals import as_matrix
from jaxcube.golden.files._manifest import FORMAT, MANIFEST, File, Manifest, Output, size_flaw
from jaxcube.golden.files._npy import open_npy
from jaxcube.golden.files._storage import Elements, InMemory, Layout, RawFile, is_float, nibbles

Sizes = tuple[int, ...] | None
_DEPTH = 3  # folders above a file in which its manifest may lie


def absence(output: Any, golden: Any) -> str | None:
    """Why the pair cannot even be opened. A raw output's layout follows from its golden's."""
    for source, other in ((golden, output), (output, golden))[: 1 if is_raw(output) else 2]:
        if is_path(source) and not _size(source):
            state = "empty" if Path(source).is_file() else "missing"
            beside = other if is_path(other) else "the array"
            return f"{source} is {state}: 0 bytes, where {beside} has {_size(other)} bytes"
    return None


def open_pair(
    output: Any, golden: Any, dtype: np.dtype | None, golden_dtype: np.dtype | None, shape: Sizes
) -> tuple[Elements, Elements]:
    """A raw file takes what it is not told from the other side, and so do bits kept as integers."""
    if golden_dtype is None and (is_raw(golden) or _packs(dtype)):
        golden_dtype = dtype
    if is_raw(output):
        expected = open_operand("golden", golden, golden_dtype, shape, dtype)
        known = expected.layout.dtype if dtype is None else dtype, expected.layout.shape
        return open_operand("output", output, *known), expected
    if dtype is None and (golden_dtype is not None or not is_raw(golden)):
        likely = open_operand("golden", golden, golden_dtype, shape).layout.dtype
        actual = open_operand("output", output, None, shape, likely)
    else:
        actual = open_operand("output", output, dtype, shape)
    if is_raw(golden):
        golden_dtype = actual.layout.dtype if golden_dtype is None else golden_dtype
        shape = actual.layout.shape
    return actual, open_operand("golden", golden, golden_dtype, shape, actual.layout.dtype)


def open_operand(
    name: str, source: Any, dtype: np.dtype | None, shape: Sizes, likely: np.dtype | None = None
) -> Elements:
    """`likely` is the other side's dtype. If NumPy lacks it, integers of its size are its bits."""
    if is_raw(source):
        if dtype is None:
            raise ValueError(f"dtype is needed to read the raw file {source}")
        count = ceil_div(8 * _size(source), bit_width(dtype))
        return RawFile(Path(source), Layout(dtype, shape or (count,)))
    if is_path(source):
        held: Elements = open_npy(Path(source), likely if dtype is None else dtype)
    else:
        held = InMemory(np.atleast_1d(source.view(np.uint8) if source.dtype == bool else source))
    own = parse_dtype(held.layout.dtype, f"the dtype of {name}")
    if dtype is None and likely is not None and _are_bits(own, likely):
        dtype = own if issubclass(likely.type, np.floating) else likely
    if dtype is not None and dtype != own:
        if _are_bits(own, dtype):
            held = _recast(held, Layout(dtype, held.layout.shape))
        elif _packs(dtype) and own.kind in "iu":
            held = _unpacked(held, dtype, shape)
        else:
            raise TypeError(f"{name} holds {own.name}, not {dtype.name}")
    if shape is None or shape == held.layout.shape:
        return held
    if math.prod(shape) != held.layout.size:
        raise ValueError(f"{name} is {held.layout}, which does not fit the shape {list(shape)}")
    return _recast(held, Layout(held.layout.dtype, shape))


def _are_bits(stored: np.dtype, meant: np.dtype) -> bool:
    return stored.kind in "iu" and is_float(meant) and bit_width(stored) == bit_width(meant)


def _recast(held: Any, layout: Layout) -> Elements:
    """The same bytes under another dtype or shape."""
    if isinstance(held, RawFile):
        return dataclasses.replace(held, layout=layout)
    values = held.elements(0, held.layout.size)
    return InMemory(values.view(layout.dtype).reshape(layout.shape))


def _unpacked(held: Elements, dtype: np.dtype, shape: Sizes) -> InMemory:
    """The codes in bytes or words, less the padding of each row if `shape` leaves that out."""
    words = held.elements(0, held.layout.size).reshape(held.layout.shape)
    codes = nibbles(words.view(np.uint8)).view(dtype)
    if shape and len(shape) == words.ndim and codes.shape[-1] - shape[-1] < 2 * words.itemsize:
        codes = codes[..., : shape[-1]]
    return InMemory(codes)


def wrong_size(source: Elements | None) -> str | None:
    if isinstance(source, RawFile):
        return size_flaw(source.path, source.layout, source.offset)
    return None


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def is_raw(source: Any) -> bool:
    return is_path(source) and Path(source).suffix.lower() != ".npy"


def _packs(dtype: np.dtype | None) -> bool:
    return dtype is not None and bit_width(dtype) == 4


def _size(source: Any) -> int:
    if not is_path(source):
        return source.nbytes
    return Path(source).stat().st_size if Path(source).is_file() else 0


class Listing(NamedTuple):
    """A golden as its manifest lists it, and the output that is judged against it."""

    folder: Path
    manifest: Manifest
    file: File
    output: Output

    def raw(self, path: str) -> RawFile:
        return RawFile(self.folder / path, self.file.numeric)

    def inputs(self) -> dict[str, Elements]:
        """By path, and as matrices if they are stored in fractals. Empty if one is damaged."""
        files = [file for file in self.manifest.files if file.role == "input"]
        if any(size_flaw(self.folder / file.path, file.numeric) for file in files):
            return {}
        return {
            f.path: as_matrix(RawFile(self.folder / f.path, f.numeric), f.format) for f in files
        }

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, output: Output) -> Self:
        return cls(folder, manifest, manifest.file(output.golden), output)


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
