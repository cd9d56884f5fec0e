"""`manifest.json`: what a folder holds, and how a kernel's results are to be judged."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from jaxcube.core.dtypes import parse_dtype
from jaxcube.golden._arguments import one_of, parse_block, parse_shape, whole
from jaxcube.golden.files._checksums import checksums
from jaxcube.golden.files._storage import Layout

MANIFEST = "manifest.json"
FORMAT = "jaxcube-golden"
VERSION = 1
_MOST_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class File:
    """One file, by its path within the folder.

    `role` is "input" or "golden". `non_finite` counts the NaNs and infinities of a golden.
    `users_own` marks an input that was in place already, which no later run may replace.
    """

    path: str
    role: str
    layout: Layout
    sha256: str = ""
    non_finite: int = 0
    users_own: bool = False


@dataclasses.dataclass(frozen=True)
class Output:
    """A file that the kernel should write, with its golden and its default rule.

    `tile` and `core` are the rows and columns of a base block and of one core's share, where
    known. `scales` names the output that holds the block scales of FP4 codes. `optional` marks one
    that upstream's harness does not save; its absence still fails unless the user allows it.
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
        outputs = [vars(output) for output in self.outputs]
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
        checks = [size_flaw(folder / f.path, f.layout) or start(folder / f.path) for f in files]
        yield map(flaw, files, checks, strict=True)


def size_flaw(path: Path, layout: Layout, header: int = 0) -> str | None:
    """What is wrong with the size of a file, with both sizes, if anything is."""
    found, expected = path.stat().st_size if path.is_file() else 0, header + layout.nbytes
    if found == expected > 0:
        return None
    state = "too long" if found > expected else "too short" if found else "empty"
    state = state if path.is_file() else "missing"
    return f"{path} is {state}: {found} bytes, expected {expected} for {layout}"


def inside(path: str) -> str:
    """`path`, if it stays within its folder: a later run replaces the files that are listed."""
    place = PureWindowsPath(path)  # which knows both kinds of slash
    if place.anchor or ".." in place.parts or not place.parts:
        raise ValueError(f"the path {path!r} leaves the folder")
    return path


def _file_to_json(file: File) -> dict[str, Any]:
    record = dict(vars(file))
    layout = record.pop("layout")
    sizes = {"shape": layout.shape, "guard": layout.guard, "bytes": layout.nbytes}
    return record | {"dtype": layout.dtype.name} | sizes


def _file_from_json(record: Any) -> File:
    dtype, shape, guard = _fields(record, dtype=str, shape=list, guard=int).values()
    layout = Layout(parse_dtype(dtype), parse_shape(shape), whole("guard", guard, 0))
    if layout.packed and layout.guard:
        raise ValueError(f"a file of {dtype} has no guard, got {guard}")
    own = _fields(record, path=str, role=str, sha256=str, non_finite=int, users_own=bool)
    inside(own["path"])
    own["role"] = one_of("role", own["role"], ("input", "golden"))
    return File(layout=layout, **own)


def _output_from_json(record: Any) -> Output:
    own = _fields(record, name=str, path=str, golden=str, rule=str, optional=bool)
    own |= _fields(record, rtol=float | int, scales=str | None)
    if not 0 <= own["rtol"] <= sys.float_info.max:
        raise ValueError(f"rtol must be a finite number, 0 or more; got {own['rtol']}")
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
