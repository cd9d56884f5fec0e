"""Reads a tiling or a chip's .ini file whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_LARGEST_FILE = 2**20


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The bytes of a file. A fault that the block finds in them is raised under the file's name."""
    with Path(path).open("rb") as file:
        raw = file.read(_LARGEST_FILE + 1)
    try:
        if len(raw) > _LARGEST_FILE:
            raise ValueError("a tiling or a chip's .ini file is small, but this is more than 1 MiB")
        yield raw
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
