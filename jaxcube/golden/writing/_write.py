"""Turns a case into a complete folder, or leaves the folder as it was."""

import bisect
import contextlib
import itertools
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.files import making_folders, publish, staged, staging
from jaxcube.golden._arguments import whole
from jaxcube.golden.files._checksums import checksums
from jaxcube.golden.files._manifest import MANIFEST, File, Manifest
from jaxcube.golden.files._storage import RawFile
from jaxcube.golden.writing._blocks import Files
from jaxcube.golden.writing._brought import require_all_used
from jaxcube.golden.writing._job import Job
from jaxcube.golden.writing._replacement import plan_replacement
from jaxcube.golden.writing._survey import census, vet
from jaxcube.golden.writing._tensor import Tensor
from jaxcube.golden.writing._workers import in_step, run_steps

_LARGEST_CHUNK = 1 << 26  # more gains nothing, and would let an option exhaust the memory


def write(
    build: Callable[[int], Job],
    folder: str | os.PathLike[str],
    chunk_size: int,
    force: bool,
    progress: Callable[[int, int], None] | None,
) -> Manifest:
    """Write the case that `build` makes for a chunk size. Every process calls this alike."""
    folder, chunk_size = Path(folder), min(whole("chunk_size", chunk_size, 64), _LARGEST_CHUNK)
    force = flag("force", force)
    leader = jax.process_index() == 0
    # The steps run under a default device too, and so can reuse what the checks have traced.
    with in_step("build"), jax.default_device(jax.local_devices()[0]), np.errstate(all="ignore"):
        job = build(chunk_size)
    planned = _planned_files(job, folder)
    files = {file.path: RawFile(staged(folder, file.path), file.layout) for file in planned}
    together = partial(in_step, f"{job.command} {chunk_size}")
    input_step, input_steps = _input_steps(job, files, chunk_size)
    total, counter = input_steps + len(job.blocks), itertools.count(1)

    def done() -> None:
        if progress:
            progress(min(next(counter) * jax.process_count(), total), total)

    with contextlib.ExitStack() as stack:
        with together():
            if leader:
                stack.enter_context(staging(folder))
                _check_space(folder, sum(file.layout.nbytes for file in planned))
                require_all_used(job, folder)
                replacement = plan_replacement(folder, job, planned, force)
                _create(files)
                _keep_private(job, files)
        checksum = stack.enter_context(checksums())
        with together():
            run_steps(input_step, input_steps, done)
        sums = {each.path: checksum(files[each.path].path) for each in job.inputs if leader}
        with together(), jax.default_device(jax.local_devices()[0]), np.errstate(all="ignore"):
            if leader and job.check:
                job.check(job.blocks, files)
        with together():
            run_steps(partial(job.blocks.run, files), len(job.blocks), done)
        with together():
            if leader:
                sums |= {each.path: checksum(files[each.path].path) for each in job.goldens}
                found = {each.path: census(files[each.path]) for each in job.goldens}
                vet(job, files, found)
                counts = {path: each.non_finite for path, each in found.items()}
                sealed = tuple(
                    replace(f, sha256=sums[f.path].result(), non_finite=counts.get(f.path, 0))
                    for f in planned
                )
                _finish(folder, job, sealed, replacement.removed)
                replacement.report()
        return Manifest.read(folder)  # while no other run can replace it


def _create(files: Files) -> None:
    for file in files.values():
        with open(file.path, "wb") as handle:
            handle.truncate(file.layout.nbytes)


def _finish(folder: Path, job: Job, files: tuple[File, ...], obsolete: list[str]) -> None:
    manifest = Manifest(job.op, job.command, job.options, files, job.outputs, job.launch)
    staged(folder, MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
    paths = [file.path for file in files if not file.users_own]
    with making_folders([(folder / output.path).parent for output in job.outputs]):
        publish(folder, paths, obsolete, index=MANIFEST)


def _planned_files(job: Job, folder: Path) -> list[File]:
    def listed(tensor: Tensor, role: str, **marks: Any) -> File:
        return File(tensor.path, role, tensor.layout, format=tensor.format, **marks)

    inputs = [
        listed(
            each.tensor,
            "input",
            given=each.given,
            users_own=_is_at(each.origin, folder / each.path),
        )
        for each in job.inputs
    ]
    return inputs + [listed(each, "golden") for each in job.goldens]


def _is_at(origin: Path | None, place: Path) -> bool:
    return origin is not None and place.exists() and place.samefile(origin)


def _input_steps(job: Job, files: Files, chunk_size: int) -> tuple[Callable[[int], None], int]:
    firsts = [0, *itertools.accumulate(each.steps(chunk_size) for each in job.inputs)]

    def step(number: int) -> None:
        which = bisect.bisect(firsts, number) - 1
        each = job.inputs[which]
        each.fill(files[each.path], chunk_size, number - firsts[which])

    return step, firsts[-1]


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"not enough free disk space in {folder}: the files need {needed:,} bytes, "
            f"and {free:,} are free"
        )


def _keep_private(job: Job, files: Files) -> None:
    """A copy is no more open than the user's file, and a golden no more than any such file."""
    closed = dict.fromkeys(files, 0)
    for each in job.inputs:
        if each.origin:
            original, copy = each.origin.stat(), files[each.path].path.stat()
            allowed = original.st_mode
            if original.st_gid != copy.st_gid:  # another group gets only what everyone had
                allowed = allowed & 0o707 | (allowed & 0o007) << 3
            for path in (each.path, *(golden.path for golden in job.goldens)):
                closed[path] |= ~allowed & 0o066
    for path, bits in closed.items():
        if bits:
            files[path].path.chmod(files[path].path.stat().st_mode & 0o777 & ~bits)
