"""Writes a folder for every case of a list."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcube.core.files import making_folders
from jaxcube.golden.declaring._op import Folder, Progress
from jaxcube.golden.files._storage import CHUNK_SIZE
from jaxcube.golden.suite._index import Entries, write_index
from jaxcube.golden.suite._lists import BAD_INPUT, AnyOp, Listed, as_op, read_cases
from jaxcube.golden.suite._memory import forgetting_programs
from jaxcube.golden.suite._summary import Outcome, Summary, counted


def write_cases(
    op: AnyOp,
    cases: Folder,
    folder: Folder,
    /,
    *,
    only: str | Sequence[str] = (),
    force: bool = False,
    chunk_size: int = CHUNK_SIZE,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Write a folder under `folder` for each row of the CSV file `cases`.

    A row that cannot be served is named in the summary, which is then false, and the others go on.

    Args:
        op: an op or its name; or, for a list of upstream's test kit, a bare reference function.
        only: the names of the rows to write, which may hold `*` and `?`. By default all.
        progress: called with the cases done and the cases in all.
        options: of the op, for the cells that a row leaves empty.
    """
    folder, rows = Path(folder), read_cases(as_op(op), cases, only)

    def record(entries: Entries) -> None:
        if jax.process_index() == 0:
            renewed = {row.name for row in rows} if only else None
            write_index(folder, os.path.relpath(cases, folder), entries, renewed)

    def write(row: Listed) -> Outcome:
        start, place = time.perf_counter(), folder / row.name
        try:
            if not (prepared := row.prepare(**options)):
                return row.disabled()
            if place.is_symlink():
                raise ValueError(f"{place} is a link, and a case must stay within {folder}")
            prepared[0].write(place, force=force, chunk_size=chunk_size, **prepared[1])
        except BAD_INPUT as error:
            return row.not_served(error)
        return Outcome(row.name, "written", row.renaming, place, time.perf_counter() - start)

    with making_folders([folder]):
        # If this run is killed, the cases of an earlier one must not pass for this list's.
        record(dict.fromkeys((row.name for row in rows), "the writing of the list was interrupted"))
    outcomes = tuple(map(write, forgetting_programs(counted(rows, progress))))
    record(
        {
            each.name: None if each.status == "written" else each.reason
            for each in outcomes
            if each.status != "skipped"
        }
    )
    return Summary(outcomes)
