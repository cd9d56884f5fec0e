"""Accounts for every file in the `--inputs` folder, so that none is passed over or misread."""

import os
from pathlib import Path

from jaxcube.golden.files._manifest import MANIFEST, Manifest, flaws, size_flaw
from jaxcube.golden.files._storage import CHUNK_SIZE, Layout, RawFile
from jaxcube.golden.writing._job import Input, Job, remarks

_DATA = (".bin", ".dat", ".raw", ".npy", ".npz", ".pt")
_LAYOUT_OPTIONS = ("transpose_a", "transpose_b")
_RESULT_OPTIONS = (
    "scale",
    "offset",
    "hf32",
    "saturate",
    "full_scale",
    "out_dtype",
    "activation",
    "soc",
)


def earlier_case(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except ValueError:
        return None


def was_planned(tiling: Path) -> bool:
    """Whether a matmul's tiling file is still the one that a seeded case was written with."""
    root = tiling.resolve().parent.parent
    if (earlier := earlier_case(root)) is None or "inputs" in earlier.options:
        return False
    listed = [
        file for file in earlier.files if root / file.path == tiling.resolve() and not file.given
    ]
    with flaws(root, listed) as found:
        return list(found) == [None]


def holds(path: Path, given: Input) -> bool:
    """Whether the file at `path` has exactly the bytes of that input."""
    return not size_flaw(path, given.layout) and given.is_in(
        RawFile(path, given.layout), CHUNK_SIZE
    )


def require_all_used(job: Job, output: Path) -> None:
    if "inputs" not in job.options:
        return
    folder = Path(job.options["inputs"])
    if unused := _unused(job, folder, output):
        used = ", ".join(each.origin.name for each in job.inputs if each.origin)
        raise ValueError(
            f"{', '.join(map(str, unused))} would not be used, since this command reads {used}: "
            "give the option that needs it, such as --bias, or move it out of the inputs"
        )
    for root in (folder, folder.resolve().parent):  # the inputs may be a case's own input/
        if earlier := earlier_case(root):
            _require_same_reading(job, root, earlier)


def _unused(job: Job, folder: Path, output: Path) -> list[Path]:
    earlier = earlier_case(folder)
    known = {each.origin or each.basis for each in job.inputs}
    results = {Path(path).name for path in job.result_paths}
    if earlier:
        known |= {folder / file.path for file in earlier.files if file.role == "golden"}
    if earlier and "inputs" in earlier.options:
        # An earlier run's copy of a user's file is no second input, if it agrees or is replaced.
        copies = {file.path for file in earlier.files if not file.users_own}
        in_place = output.resolve() == folder.resolve()
        known |= {
            folder / each.path
            for each in job.inputs
            if each.path in copies and (in_place or holds(folder / each.path, each))
        }
    names = {each.tensor.name for each in job.inputs}
    places = {folder, *((folder / each.path).parent for each in job.inputs)}
    return sorted(
        path
        for place in places
        for path in place.glob("[!.]*")
        if path.suffix.lower() in _DATA and path not in known and not path.is_dir()
        if path.stem in names
        or not (path.name in results or {"golden", "output"} & {*path.stem.split("_")})
    )


def _require_same_reading(job: Job, root: Path, earlier: Manifest) -> None:
    listed = {os.path.realpath(root / file.path): file for file in earlier.files}
    taken = [
        (each, listed.get(os.path.realpath(each.origin))) for each in job.inputs if each.origin
    ]
    if not any(file for _, file in taken):
        return
    conflicts = [
        f"{each.origin} as {_described(file.layout, file.format)}, "
        f"not {_described(each.layout, each.tensor.format)}"
        for each, file in taken
        if file and (file.layout, file.format) != (each.layout, each.tensor.format)
        if not size_flaw(Path(str(each.origin)), file.layout)
    ]
    for name in (*_LAYOUT_OPTIONS, *_RESULT_OPTIONS):
        was, now, flag = earlier.options.get(name), job.options.get(name), name.replace("_", "-")
        if (was or None) == (now or None):
            continue
        if name in _LAYOUT_OPTIONS or now is None or now is False:
            conflicts.append(f"a case {'with' if was else 'without'} --{flag}")
        else:
            remarks.info("The inputs' own case has --%s %s, and this one has %s.", flag, was, now)
    if conflicts:
        raise ValueError(
            f"{root / MANIFEST} describes {'; '.join(conflicts)}: give the options of "
            f"`{earlier.command}`, or move the manifest away to use the files differently"
        )


def _described(layout: Layout, format: str) -> str:
    return str(layout) if format == "ND" else f"{layout} in {format}"
