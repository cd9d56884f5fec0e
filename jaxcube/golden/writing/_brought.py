"""Accounts for every file in the `--inputs` folder, so that none is passed over or misread."""

import os
from pathlib import Path

from jaxcube.golden.files._manifest import MANIFEST, Manifest, flaws, size_flaw
from jaxcube.golden.files._storage import CHUNK_SIZE, RawFile, spans
from jaxcube.golden.writing._case import Case, Input, remarks

_DATA = (".bin", ".dat", ".raw", ".npy", ".npz", ".pt")
_LAYOUT_OPTIONS = ("transpose_a", "transpose_b")
_RESULT_OPTIONS = ("scale", "offset", "hf32", "saturate", "full_scale", "out_dtype", "soc")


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
    listed = [file for file in earlier.files if root / file.path == tiling.resolve()]
    with flaws(root, listed) as found:
        return list(found) == [None]


def holds(path: Path, given: Input) -> bool:
    """Whether the file at `path` has exactly the bytes of that input."""
    file = RawFile(path, given.layout)
    return not size_flaw(path, given.layout) and all(
        file.read(span.start, span.stop).tobytes() == given.source(span.start, span.stop).tobytes()
        for span in spans(given.layout.units, CHUNK_SIZE)
    )


def require_all_used(case: Case, output: Path) -> None:
    if "inputs" not in case.options:
        return
    folder = Path(case.options["inputs"])
    if unused := _unused(case, folder, output):
        used = ", ".join(each.origin.name for each in case.inputs if each.origin)
        raise ValueError(
            f"{', '.join(map(str, unused))} would not be used, since this command reads {used}: "
            "give the option that needs it, such as --bias, or move it out of the inputs"
        )
    for root in (folder, folder.resolve().parent):  # the inputs may be a case's own input/
        if earlier := earlier_case(root):
            _require_same_reading(case, root, earlier)


def _unused(case: Case, folder: Path, output: Path) -> list[Path]:
    earlier = earlier_case(folder)
    known = {each.origin or each.basis for each in case.inputs}
    results = {Path(path).name for path in (*case.goldens, *(o.path for o in case.outputs))}
    if earlier:
        known |= {folder / file.path for file in earlier.files if file.role == "golden"}
    if earlier and "inputs" in earlier.options:
        # An earlier run's copy of a user's file is no second input, if it agrees or is replaced.
        copies = {file.path for file in earlier.files if not file.users_own}
        in_place = output.resolve() == folder.resolve()
        known |= {
            folder / each.path
            for each in case.inputs
            if each.path in copies and (in_place or holds(folder / each.path, each))
        }
    places = {folder, *((folder / each.path).parent for each in case.inputs)}
    return sorted(
        path
        for place in places
        for path in place.glob("[!.]*")
        if path.suffix.lower() in _DATA and path not in known and not path.is_dir()
        if path.name not in results and not {"golden", "output"} & set(path.stem.split("_"))
    )


def _require_same_reading(case: Case, root: Path, earlier: Manifest) -> None:
    listed = {os.path.realpath(root / file.path): file.layout for file in earlier.files}
    taken = [(e, listed.get(os.path.realpath(e.origin))) for e in case.inputs if e.origin]
    if not any(layout for _, layout in taken):
        return
    conflicts = [
        f"{each.origin} as {layout}, not {each.layout}"
        for each, layout in taken
        if layout and layout != each.layout and not size_flaw(Path(str(each.origin)), layout)
    ]
    for name in (*_LAYOUT_OPTIONS, *_RESULT_OPTIONS):
        was, now, flag = earlier.options.get(name), case.options.get(name), name.replace("_", "-")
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
