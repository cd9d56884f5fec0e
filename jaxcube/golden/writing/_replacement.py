"""Decides which of a folder's files a new case may replace: only what can be made again."""

import os
from pathlib import Path
from typing import NamedTuple

from jaxcube.core.files import check_replaceable
from jaxcube.golden.files._manifest import MANIFEST, File, Manifest, flaws
from jaxcube.golden.writing._brought import earlier_case, holds
from jaxcube.golden.writing._job import Job, remarks


class Replacement(NamedTuple):
    """Paths within the folder. `kept` are the earlier case's files that stay, unlisted."""

    earlier: Manifest | None
    replaced: list[str]
    removed: list[str]
    kept: list[str]

    def report(self) -> None:
        if self.earlier:
            remarks.info("The earlier case here was: %s", self.earlier.command)
        for verb, paths in zip(("Replaced", "Removed", "Kept"), self[1:], strict=True):
            if paths:
                remarks.info("%s %s", verb, ", ".join(paths))


def plan_replacement(folder: Path, job: Job, planned: list[File], force: bool) -> Replacement:
    """Unless `force`, refuses to replace a file that no command can make again."""
    earlier = earlier_case(folder)
    reasons = _reasons_to_keep(folder, earlier) if earlier else {}
    inputs = {each.path: each for each in job.inputs}
    written = (MANIFEST, *(file.path for file in planned if not file.users_own))
    replaced = [path for path in written if os.path.lexists(folder / path)]
    obstacles = []
    for path in replaced:
        if (folder / path).is_dir():
            raise ValueError(f"{folder / path} is a folder, and a file must go there")
        check_replaceable(folder / path)
        reason = reasons.get(path, "`jaxcube golden` did not write it")
        if reason == _COPIED and path in inputs and holds(folder / path, inputs[path]):
            continue
        if reason and not force:
            obstacles.append(f"{folder / path} is in the way, and {reason}")
    if obstacles:
        raise ValueError(
            f"{'; '.join(obstacles)}. Move what is in the way, choose another folder, or replace "
            "it with --force"
        )
    left = reasons.keys() - {MANIFEST, *(file.path for file in planned)}
    left = {path for path in left if os.path.lexists(folder / path)}
    removed = sorted(path for path in left if not reasons[path])
    return Replacement(earlier, replaced, removed, sorted(left - {*removed}))


_COPIED = "it came from --inputs, so no seed can make it again"


def _reasons_to_keep(folder: Path, earlier: Manifest) -> dict[str, str | None]:
    """For each file that the earlier run wrote, why it must not be lost, if there is a reason."""

    def reason(file: File, flaw: str | None) -> str | None:
        place = folder / file.path
        if not place.parent.resolve().is_relative_to(folder.resolve()):
            return f"it lies outside {folder}, since {place.parent} is a link"
        if flaw:
            empty = place.is_file() and not place.stat().st_size
            return None if empty else "it was changed after `jaxcube golden` wrote it"
        # Version 0.1.0 marked no file as given. There only a tiling follows from the options.
        copied = unmarked and file.role == "input" and "tiling" not in file.path
        return _COPIED if file.given or copied else None

    unmarked = "inputs" in earlier.options and not any(file.given for file in earlier.files)
    files = [file for file in earlier.files if not file.users_own]
    with flaws(folder, files) as found:
        reasons = {file.path: reason(file, flaw) for file, flaw in zip(files, found, strict=True)}
    return reasons | {MANIFEST: None}
