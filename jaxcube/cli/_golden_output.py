"""What `jaxcube golden` shows: progress while it writes, and a summary afterwards."""

import contextlib
import logging
import math
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import Progress

from jaxcube.golden import Manifest


@contextlib.contextmanager
def progress_bar(
    shown: bool = True, label: str = "Writing"
) -> Iterator[Callable[[int, int], None] | None]:
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield None
        return
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def collected_remarks() -> Iterator[list[str]]:
    """What the writers log meanwhile, for the summary."""

    def collect(record: logging.LogRecord) -> bool:
        lines.append("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())
        return False

    lines: list[str] = []
    logger = logging.getLogger("jaxcube.golden")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(collect)
    try:
        yield lines
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)


def summary(manifest: Manifest, folder: Path, remarks: list[str]) -> str:
    width = max(len(each.path) for each in manifest.files + manifest.outputs)

    def describe(path: str, layout: Any) -> str:
        return f"  {path:{width}}  {layout}, {layout.nbytes:,} bytes"

    lines = [manifest.command, f"Wrote to {folder}"]
    for file in manifest.files:
        line = describe(file.path, file.layout)
        if file.role == "golden":
            share = 100 * file.non_finite / math.prod(file.layout.shape)
            line += f", {share:.3g}% non-finite"
        lines.append(line)
    if manifest.launch:
        launch = ", ".join(
            f"{key.replace('_', ' ')} {value}" for key, value in manifest.launch.items()
        )
        lines.append(f"Host: {launch}")
    lines.append("The kernel should write")
    for output in manifest.outputs:
        layout = manifest.file(output.golden).layout
        lines.append(describe(output.path, layout))
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    return "\n".join(
        [*lines, *remarks, f"Then run: {shlex.join(['jaxcube', 'compare', place])}", ""]
    )
