"""`manifest.json`: what a folder holds, and how a kernel's results are to be judged."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcube.core.arguments import one_of
from jaxcube.core.dtypes import UINT8, parse_dtype
from jaxcube.core.files import inside
from jaxcube.golden._arguments import parse_block, parse_shape, whole
from jaxcube.golden.files._checksums import checksums
from jaxcube.golden.files._storage import Layout

MANIFEST = "manifest.json"
FORMAT = "jaxcube-golden"
VERSION = 1
FORMATS = ("ND", "NZ", "ZZ", "ZN", "NN")
_SELDOM = {
    "given": False,
    "format": "ND",
    "atol": 0.0,
    "share": 0.0,
}  # keys that are left out at these values
_MOST_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class File:
    """One file, by its path within the folder.

    `role` is "input" or "golden". `non_finite` counts the NaNs and infinities of a golden.
    `users_own` marks an input that was in place already, which no later run may replace.
    `given` marks one that holds the user's values, which no command can make again.
    In a cube `format`, the last four axes of `layout` are those of the fractals, as stored.
    """

    path: str
    role: str
    layout: Layout
    sha256: str = ""
    non_finite: int = 0
    users_own: bool = False
    format: str = "ND"
    given: bool = dataclasses.field(default=False, compare=False)

    @property
    def numeric(self) -> Layout:
        """`layout` as numbers with an axis: a bool is a byte, and a scalar a vector of one."""
        dtype = UINT8 if self.layout.dtype == bool else self.layout.dtype
        return Layout(dtype, self.layout.shape or (1,), self.layout.guard)


@dataclasses.dataclass(frozen=True)
class Output:
    """A file that the kernel should write, with its golden and its default rule.

    `tile` and `core` are the rows and columns of a base block and of one core's share, where
    known. `scales` names the output that holds the block scales of FP4 codes. `optional` marks one
    that upstream's harness does not save; its absence still fails unless the user allows it.
    Under the rule tolerance, at most `share` of the elements may be beyond `rtol` and `atol`.
    """

    name: str
    path: str
    golden: str
    rule: str
    rtol: float = 0.0
    optional: bool = False
    tile: tuple[int, ...] | None = None
    core: tuple[int, ...] | None = None
    scales: str | None = None
    atol: float = 0.0
    share: float = 0.0


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`command` makes the same files again. `launch` holds what a harness needs to run them."""

    op: str
    command: str
    options: dict[str, Any]
    files: tuple[File, ...]
    outputs: tuple[Output, ...]
    launch: dict[str, int] = dataclasses.field(default_factory=dict)

    def file(self, path: str) -> File:
        return {file.path: file for file in self.files}[path]

    def to_json(self) -> str:
        files = [_file_to_json(file) for file in self.files]
        outputs = [_record(output) for output in self.outputs]
        record = {"format": FORMAT, "format_version": VERSION, **vars(self)}
        return json.dumps(record | {"files": files, "outputs": outputs}, indent=2) + "\n"

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """The manifest of a folder that `jaxcube golden` completed."""
        path = Path(folder) / MANIFEST
        if not path.is_file():
            raise ValueError(f"{path} is missing: no run of `jaxcube golden` was completed there")
        try:
            whole("its size", path.stat().st_size, 0, _MOST_BYTES)
            return cls._from_json(json.loads(path.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not a manifest of `jaxcube golden`: {error}") from None

    @classmethod
    def _from_json(cls, record: Any) -> Self:
        name, version = _fields(record, format=str, format_version=int).values()
        if (name, version) != (FORMAT, VERSION):
            raise ValueError(
                f"its format is {name} version {version}, "
                f"and this release reads {FORMAT} version {VERSION}"
            )
        own = _fields(record, op=str, command=str, options=dict, launch=dict)
        lists = _fields(record, files=list, outputs=list)
        files = tuple(map(_file_from_json, lists["files"]))
        outputs = tuple(map(_output_from_json, lists["outputs"]))
        if all(output.optional for output in outputs):
            raise ValueError("it lists no output to check")
        if unknown := {each.golden for each in outputs} - {file.path for file in files}:
            raise ValueError(f"the golden {unknown.pop()!r} is not among its files")
        if unknown := {o.scales for o in outputs if o.scales} - {each.name for each in outputs}:
            raise ValueError(f"it takes scales from {unknown.pop()!r}, which is no output")
        return cls(files=files, outputs=outputs, **own)


@contextlib.contextmanager
def flaws(folder: Path, files: Sequence[File]) -> Iterator[Iterator[str | None]]:
    """For each file in turn, why it is not the one that was written, if it is not."""

    def flaw(file: File, checksum: Future[str] | str) -> str | None:
        if isinstance(checksum, str):
            return checksum
        if (found := checksum.result()) == file.sha256:
            return None
        return (
            f"{folder / file.path} has changed since it was written: its checksum is "
            f"{found[:16]}..., and the manifest says {file.sha256[:16]}..."
        )

    with checksums() as start:
        checks = [size_flaw(folder / f.path, f.numeric) or start(folder / f.path) for f in files]
        yield map(flaw, files, checks, strict=True)


def size_flaw(path: Path, layout: Layout, header: int = 0) -> str | None:
    """What is wrong with the size of a file, with both sizes, if anything is."""
    found, expected = path.stat().st_size if path.is_file() else 0, header + layout.nbytes
    if found == expected and path.is_file():
        return None
    state = "too long" if found > expected else "too short" if found else "empty"
    state = state if path.is_file() else "missing"
    return f"{path} is {state}: {found} bytes, expected {expected} for {layout}"


def tolerances(**given: float | None) -> dict[str, float]:
    """Those of `rtol`, `atol` and `share` that are given, once checked."""
    numbers = {key: value for key, value in given.items() if value is not None}
    for key, value in numbers.items():
        if not 0 <= value <= sys.float_info.max:
            raise ValueError(f"{key} must be a finite number, 0 or more; got {value}")
    if numbers.get("share", 0) >= 1:
        raise ValueError(f"share must be below 1, as 0.01 is for 1%; got {numbers['share']}")
    return numbers


def _record(item: File | Output) -> dict[str, Any]:
    return {key: value for key, value in vars(item).items() if (key, value) not in _SELDOM.items()}


def _file_to_json(file: File) -> dict[str, Any]:
    record = _record(file)
    layout = record.pop("layout")
    sizes = {"shape": layout.shape, "guard": layout.guard, "bytes": file.numeric.nbytes}
    return record | {"dtype": layout.dtype.name} | sizes


def _file_from_json(record: Any) -> File:
    dtype, shape, guard = _fields(record, dtype=str, shape=list, guard=int).values()
    layout = Layout(
        np.dtype(bool) if dtype == "bool" else parse_dtype(dtype),
        parse_shape(shape, low=0) if shape else (),
        whole("guard", guard, 0),
    )
    if layout.guard and (dtype == "bool" or layout.packed):
        raise ValueError(f"a file of {dtype} has no guard, got {guard}")
    own = _fields(record, path=str, role=str, sha256=str, non_finite=int, users_own=bool)
    own |= _fields(_SELDOM | record, given=bool)
    inside(own["path"])
    own["role"] = one_of("role", own["role"], ("input", "golden"))
    own["format"] = one_of("format", (_SELDOM | record)["format"], FORMATS)
    if own["format"] != "ND" and (len(shape) < 4 or guard):
        raise ValueError(f"a file in {own['format']} has four axes of fractals, got {layout}")
    return File(layout=layout, **own)


def _output_from_json(record: Any) -> Output:
    own = _fields(record, name=str, path=str, golden=str, rule=str, optional=bool)
    own |= _fields(record, scales=str | None)
    numbers = dict.fromkeys(("rtol", "atol", "share"), float | int)
    own |= tolerances(**_fields(_SELDOM | record, **numbers))
    inside(own["path"])
    for key, sizes in _fields(record, tile=list | None, core=list | None).items():
        own[key] = parse_block(key, sizes)
    return Output(**own)


def _fields(record: Any, **types: Any) -> dict[str, Any]:
    """Those fields of a JSON object, each of which must have its type."""
    for key, kind in types.items():
        if not isinstance(record, dict) or key not in record:
            raise ValueError(f"{key!r} is missing")
        if not isinstance(record[key], kind):
            name = getattr(kind, "__name__", kind)
            raise ValueError(f"{key!r} must be of type {name}, got {record[key]!r:.60}")
    return {key: record[key] for key in types}
