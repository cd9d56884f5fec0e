"""`manifest.json`: what a folder holds, and how a kernel's results are to be judged."""

import dataclasses
import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Any, Self

from jaxcube.core.dtypes import parse_dtype
from jaxcube.golden._arguments import parse_shape, whole
from jaxcube.golden._storage import Layout

MANIFEST = "manifest.json"
FORMAT = "jaxcube-golden"
VERSION = 1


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

    def flaw(self, folder: Path) -> str | None:
        """Why the file in `folder` is not the one that was written, if it is not."""
        if flaw := size_flaw(folder / self.path, self.layout):
            return flaw
        if (found := checksum(folder / self.path)) != self.sha256:
            return (
                f"{folder / self.path} has changed since it was written: its checksum is "
                f"{found[:16]}..., and the manifest says {self.sha256[:16]}..."
            )
        return None


@dataclasses.dataclass(frozen=True)
class Output:
    """A file that the kernel should write, with its golden and its default rule.

    `tile` and `core` are the rows and columns of a base block and of one core's share, where
    known. `scales` names the output that holds the block scales of FP4 codes.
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
            return cls._from_json(json.loads(path.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a manifest of `jaxcube golden`: {reason}") from None

    @classmethod
    def _from_json(cls, record: dict[str, Any]) -> Self:
        if (record["format"], record["format_version"]) != (FORMAT, VERSION):
            raise ValueError(
                f"its format is {record['format']} version {record['format_version']}, "
                f"and this release reads {FORMAT} version {VERSION}"
            )
        files = tuple(map(_file_from_json, record["files"]))
        outputs = tuple(map(_output_from_json, record["outputs"]))
        manifest = cls(
            record["op"], record["command"], record["options"], files, outputs, record["launch"]
        )
        if not [manifest.file(output.golden) for output in outputs if not output.optional]:
            raise ValueError("it lists no output to check")
        if unknown := {each.scales for each in outputs} - {None, *(each.name for each in outputs)}:
            raise ValueError(f"it takes scales from {unknown.pop()!r}, which is no output")
        return manifest


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"the path {path!r} leaves the folder")
    return path


def _file_to_json(file: File) -> dict[str, Any]:
    layout = vars(file.layout) | {"dtype": file.layout.dtype.name, "bytes": file.layout.nbytes}
    return {key: value for key, value in vars(file).items() if key != "layout"} | layout


def _file_from_json(record: dict[str, Any]) -> File:
    guard = whole("guard", record["guard"], 0)
    layout = Layout(parse_dtype(record["dtype"]), parse_shape(record["shape"]), guard)
    rest = {key: record[key] for key in ("sha256", "non_finite", "users_own")}
    return File(inside(record["path"]), record["role"], layout, **rest)


def _output_from_json(record: dict[str, Any]) -> Output:
    blocks: dict[str, Any] = {
        key: record[key] and parse_shape(record[key], key) for key in ("tile", "core")
    }
    inside(record["path"])
    return Output(**record | blocks)
