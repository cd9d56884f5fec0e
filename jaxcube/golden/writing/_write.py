"""Turns a case into a complete folder, or leaves the folder as it was."""

import bisect
import contextlib
import itertools
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.files import making_folders, publish, staged, staging
from jaxcube.core.integers import ceil_div, round_up
from jaxcube.golden._arguments import whole
from jaxcube.golden.files._checksums import checksums
from jaxcube.golden.files._manifest import MANIFEST, File, Manifest
from jaxcube.golden.files._storage import CHUNK_SIZE, RawFile
from jaxcube.golden.writing._brought import require_all_used
from jaxcube.golden.writing._case import Case, Files, Input
from jaxcube.golden.writing._replacement import plan_replacement
from jaxcube.golden.writing._survey import census, vet
from jaxcube.golden.writing._workers import in_step, run_steps

Folder = str | os.PathLike[str]
Progress = Callable[[int, int], None]
_LARGEST_CHUNK = 1 << 26  # more gains nothing, and would let an option exhaust the memory


def write(
    build: Callable[[int], Case],
    folder: Folder,
    chunk_size: int = CHUNK_SIZE,
    force: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """Write the case that `build` makes for a chunk size. Every process calls this alike."""
    folder, chunk_size = Path(folder), min(whole("chunk_size", chunk_size, 64), _LARGEST_CHUNK)
    force = flag("force", force)
    leader = jax.process_index() == 0
    # The steps run under a default device too, and so can reuse what the checks have traced.
    with in_step("build"), jax.default_device(jax.local_devices()[0]), np.errstate(all="ignore"):
        case = build(chunk_size)
    planned = _planned_files(case, folder)
    files = {file.path: RawFile(staged(folder, file.path), file.layout) for file in planned}
    together = partial(in_step, f"{case.command} {chunk_size}")
    input_step, input_steps = _input_steps(case, files, chunk_size)
    total, counter = input_steps + case.steps, itertools.count(1)

    def done() -> None:
        if progress:
            progress(min(next(counter) * jax.process_count(), total), total)

    with contextlib.ExitStack() as stack:
        with together():
            if leader:
                stack.enter_context(staging(folder))
                _check_space(folder, sum(file.layout.nbytes for file in planned))
                require_all_used(case, folder)
                replacement = plan_replacement(folder, case, planned, force)
                _create(files)
                _keep_private(case, files)
        checksum = stack.enter_context(checksums())
        with together():
            run_steps(input_step, input_steps, done)
        sums = {each.path: checksum(files[each.path].path) for each in case.inputs if leader}
        with together(), jax.default_device(jax.local_devices()[0]), np.errstate(all="ignore"):
            if leader and case.check:
                case.check(files)
        with together():
            run_steps(partial(case.step, files), case.steps, done)
        with together():
            if leader:
                sums |= {path: checksum(files[path].path) for path in case.goldens}
                found = {path: census(files[path]) for path in case.goldens}
                vet(case, files, found[case.outputs[0].golden])
                counts = {path: each.non_finite for path, each in found.items()}
                sealed = tuple(
                    replace(f, sha256=sums[f.path].result(), non_finite=counts.get(f.path, 0))
                    for f in planned
                )
                _finish(folder, case, sealed, replacement.removed)
                replacement.report()
        return Manifest.read(folder)  # while no other run can replace it


def _create(files: Files) -> None:
    for file in files.values():
        with open(file.path, "wb") as handle:
            handle.truncate(file.layout.nbytes)


def _finish(folder: Path, case: Case, files: tuple[File, ...], obsolete: list[str]) -> None:
    manifest = Manifest(case.op, case.command, case.options, files, case.outputs, case.launch)
    staged(folder, MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
    paths = [file.path for file in files if not file.users_own]
    with making_folders([(folder / output.path).parent for output in case.outputs]):
        publish(folder, paths, obsolete, index=MANIFEST)


def _planned_files(case: Case, folder: Path) -> list[File]:
    inputs = [
        File(each.path, "input", each.layout, users_own=_is_at(each.origin, folder / each.path))
        for each in case.inputs
    ]
    return inputs + [File(path, "golden", layout) for path, layout in case.goldens.items()]


def _is_at(origin: Path | None, place: Path) -> bool:
    return origin is not None and place.exists() and place.samefile(origin)


def _input_steps(case: Case, files: Files, chunk_size: int) -> tuple[Callable[[int], None], int]:
    fillers = [_filler(each, files[each.path], chunk_size) for each in case.inputs]
    firsts = [0, *itertools.accumulate(count for _, count in fillers)]

    def step(number: int) -> None:
        which = bisect.bisect(firsts, number) - 1
        fillers[which][0](number - firsts[which])

    return step, firsts[-1]


def _filler(each: Input, file: RawFile, chunk_size: int) -> tuple[Callable[[int], None], int]:
    units, tensor = chunk_size // each.layout.unit.itemsize, each.tensor

    def run(number: int) -> None:
        start = number * units
        file.write(start, each.source(start, min(start + units, each.layout.units)))

    if not (tensor and each.in_c_order and tensor.format != "ND" and each.layout.units):
        return run, ceil_div(each.layout.units, units)
    *lead, rows, pitch = tensor.plain.stored_shape
    height = round_up(max(units // pitch, 1), tensor.units[-2])

    def band(number: int) -> None:
        matrix, turn = divmod(number, ceil_div(rows, height))
        part = range(turn * height, min((turn + 1) * height, rows))
        values = each.source(
            (matrix * rows + part.start) * pitch, (matrix * rows + part.stop) * pitch
        )
        place = [range(at, at + 1) for at in np.unravel_index(matrix, lead)]
        values = values.reshape(*[1] * len(lead), len(part), pitch)
        tensor.write(file, (*place, part, range(tensor.shape[-1])), values)

    return band, math.prod(lead) * ceil_div(rows, height)


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"not enough free disk space in {folder}: the files need {needed:,} bytes, "
            f"and {free:,} are free"
        )


def _keep_private(case: Case, files: Files) -> None:
    """A copy is no more open than the user's file, and a golden no more than any such file."""
    closed = dict.fromkeys(files, 0)
    for each in case.inputs:
        if each.origin:
            original, copy = each.origin.stat(), files[each.path].path.stat()
            allowed = original.st_mode
            if original.st_gid != copy.st_gid:  # another group gets only what everyone had
                allowed = allowed & 0o707 | (allowed & 0o007) << 3
            for path in (each.path, *case.goldens):
                closed[path] |= ~allowed & 0o066
    for path, bits in closed.items():
        if bits:
            files[path].path.chmod(files[path].path.stat().st_mode & 0o777 & ~bits)
