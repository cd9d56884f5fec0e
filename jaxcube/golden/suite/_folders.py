"""Compares every case in a folder of cases."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxcube.core.files import STAGING
from jaxcube.golden.comparing._compare import compare
from jaxcube.golden.files._manifest import MANIFEST
from jaxcube.golden.suite._index import INDEX, read_index
from jaxcube.golden.suite._summary import Outcome, Summary, counted, reason_of

_DATA = (".bin", ".dat", ".raw", ".npy")


def compare_cases(
    folder: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Summary:
    """Judge each case under `folder`, with the `options` of `compare`.

    The summary is true if all pass. A case that is incomplete or missing makes it false, and so
    does a row of the list that was not served.
    """
    folder, outcomes = Path(folder), []
    for place, known in counted(list(_places(folder)), progress):
        name = place.relative_to(folder).as_posix()
        outcomes.append(Outcome(name, *known) if known else judged(name, place, options))
    return Summary(tuple(outcomes))


def judged(name: str, folder: Path, options: dict[str, Any]) -> Outcome:
    start = time.perf_counter()
    try:
        outcome = Outcome.of(name, compare(folder, **options), folder)
    except (ValueError, OSError) as error:
        outcome = Outcome(name, "not checked", reason_of(error), folder)
    return dataclasses.replace(outcome, seconds=time.perf_counter() - start)


def holds_cases(folder: Path) -> bool:
    """Whether `folder` is a folder of cases, and not a single case."""
    if (folder / INDEX).exists():
        return True
    inner = folder.glob("*/")
    return not _is_case(folder) and any(_is_case(e) or os.path.exists(e / INDEX) for e in inner)


def _is_case(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in (MANIFEST, STAGING))


def _places(folder: Path) -> Iterator[tuple[Path, tuple[str, str] | None]]:
    """Each case's folder, with its status and reason where those are known without comparing."""
    listed = {name: why for each in read_index(folder).values() for name, why in each.items()}
    for name, problem in listed.items():
        yield folder / name, ("not served", problem) if problem else None
    if _is_case(folder):
        yield folder, None
        others = filter(_is_case, folder.glob("*/"))  # the rest are this case's own
    else:
        others = filter(os.path.isdir, folder.iterdir())
    for place in sorted(place for place in others if place.name not in listed):
        if holds_cases(place) and not place.is_symlink():
            yield from _places(place)
        elif _is_case(place):
            yield place, None
        elif not place.name.startswith("."):
            yield place, None if _was_case(place) else ("skipped", "it holds no case")


def _was_case(folder: Path) -> bool:
    """Whether a folder with no manifest looks like what a failed run or copy leaves of a case."""
    suffixes = (path.suffix for path in folder.rglob("*") if not path.is_dir())
    first = next(suffixes, None)
    return first is None or first in _DATA or any(suffix in _DATA for suffix in suffixes)
