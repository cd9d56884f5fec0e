"""The folder in which a kernel runs once. Only what the run made there is ever removed."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from jaxcube.core.files import replacing

_RECORD = ".jaxcube-test"  # marks the folder as ours, and lists what the last run left in it

type Stamps = dict[str, list[int]]


class Workplace:
    """A folder that an earlier run kept is used again. What the user has put into it stays.

    Leaving the `with` block clears the run's files away, unless `keep` was called.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.record, self.kept = folder, folder / _RECORD, False
        if folder.is_symlink() or (folder.exists() and not self._is_free()):
            raise ValueError(
                f"{folder} is in the way, and `jaxcube test` did not make it: move it, or choose "
                "another folder"
            )
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            left = json.loads(self.record.read_bytes())
            self._remove(path for path, stamp in self._stamps().items() if left.get(path) == stamp)
        self.users = set(self._stamps())
        self.record.write_text("{}", encoding="utf-8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.kept:
            return
        self._remove(self._stamps().keys() - self.users)
        if not self._stamps():
            self.record.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def claim(self, paths: Iterable[str]) -> None:
        """These files are the run's, even if some were there before."""
        self.users -= {
            each.as_posix() for path in paths for each in (Path(path), *Path(path).parents)
        }

    def keep(self) -> None:
        ours = {path: stamp for path, stamp in self._stamps().items() if path not in self.users}
        with replacing(self.record) as draft:
            draft.write_text(json.dumps(ours), encoding="utf-8")
        self.kept = True

    def _is_free(self) -> bool:
        return self.folder.is_dir() and (self.record.is_file() or not any(self.folder.iterdir()))

    def _stamps(self) -> Stamps:
        """The size and time of each file, and nothing for a folder. No link is followed."""
        stamps: Stamps = {}
        for parent, folders, files in self.folder.walk():
            place = parent.relative_to(self.folder)
            stamps |= {(place / name).as_posix(): [] for name in folders}
            for name in files:
                status = (parent / name).lstat()
                stamps[(place / name).as_posix()] = [status.st_size, status.st_mtime_ns]
        stamps.pop(_RECORD, None)
        return stamps

    def _remove(self, paths: Iterable[str]) -> None:
        for path in sorted(paths, reverse=True):  # a folder's contents come before it
            place = self.folder / path
            with contextlib.suppress(OSError):  # such as a folder that holds a file of the user's
                (os.rmdir if place.is_dir() and not place.is_symlink() else os.unlink)(place)
