"""Turns the names that users give their cases into names of folders."""

import itertools
import ntpath
import re
import unicodedata
from collections.abc import Iterable, Sequence

_UNFIT = r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]'  # on Linux, macOS or Windows
_MOST_BYTES = 220  # of the 255 that file systems allow, which leaves room for suffixes


def folder_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """A plain name for each, which differs from the others on any file system.

    A name that is fit for a folder stays as it is, unless an earlier case has it.

    >>> folder_names(["a", "A", "../a", "a-2", "nul"])
    ['a', 'A-3', '_a', 'a-2', '_nul']
    """
    taken = {_key(name) for name in reserved}
    folders: dict[int, str] = {}
    counters: dict[str, Iterable[int]] = {}

    def claim(index: int, folder: str) -> bool:
        if free := _key(folder) not in taken:
            taken.add(_key(folder))
            folders[index] = folder
        return free

    for index, name in enumerate(names):
        if _fit(name) == name:
            claim(index, name)
    for index, stem in enumerate(map(_fit, names)):
        if index not in folders and not claim(index, stem):
            numbers = counters.setdefault(_key(stem), itertools.count(2))
            next(number for number in numbers if claim(index, f"{stem}-{number}"))
    return [folders[index] for index in range(len(names))]


def _fit(name: str) -> str:
    name = re.sub(_UNFIT, "_", name).encode()[:_MOST_BYTES].decode(errors="ignore").strip(". ")
    return f"_{name}" if not name or ntpath.isreserved(name) else name


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
