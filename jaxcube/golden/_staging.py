"""New files are made in a hidden folder, and take their places only once all are complete.

Taking their places is a list of renames that sets the old files aside, the manifest first, and
brings the new ones in, the manifest last. The list is saved beforehand, so that a run which is
killed in that instant can be undone.
"""

import contextlib
import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcube.golden._manifest import MANIFEST, inside

STAGING = ".jaxcube-partial"
_JOURNAL = "journal"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def staged(folder: Path, path: str, suffix: str = "new") -> Path:
    """Where `path` waits, under a name that no search for `*.bin` finds."""
    return folder / STAGING / f"{path.replace('/', '-')}.{suffix}"


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[None]:
    """Sole use of an empty staging folder, which is gone afterwards, whatever happens."""
    area = folder / STAGING
    if area.is_symlink():
        raise ValueError(f"{area} is a link, and that name is needed for files in progress")
    try:
        with _folders([folder]), _locked(area):
            _clear(folder)
            try:
                yield
            finally:
                _clear(folder)
                shutil.rmtree(area, ignore_errors=True)
    except OSError as error:
        if error.errno and (error.errno in _FULL or STAGING in str(error.filename)):
            raise OSError(error.errno, f"cannot write to {folder}: {error.strerror}") from error
        raise


@contextlib.contextmanager
def _folders(paths: Sequence[Path]) -> Iterator[None]:
    """Make the folders, and on failure take away those that are new."""
    new = {each for path in paths for each in (path, *path.parents) if not os.path.lexists(each)}
    try:
        for path in paths:
            if os.path.lexists(path) and not path.is_dir():
                raise ValueError(f"{path} is not a folder, and files must go into it")
            path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for path in sorted(new, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def _locked(area: Path) -> Iterator[None]:
    with _folders([area]), open(area / "lock", "wb") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = os.fstat(lock.fileno()).st_nlink > 0  # a run that ends removes its lock
            except BlockingIOError:
                free = False
            if not free:
                raise OSError(f"another `jaxcube golden` is writing to {area.parent}")
        yield


def publish(
    folder: Path, paths: Sequence[str], obsolete: Sequence[str], awaited: Sequence[str]
) -> None:
    """Put the staged `paths` and manifest in place, and retire `obsolete`: all, or nothing.

    The files that are `awaited` from a kernel get their folders too.
    """
    journal = staged(folder, _JOURNAL)
    journal.write_text(json.dumps([paths, obsolete]), encoding="utf-8")
    with _folders([(folder / path).parent for path in (*paths, *awaited)]):
        journal.rename(folder / STAGING / _JOURNAL)
        for source, target in _renames(folder, paths, obsolete):
            if os.path.lexists(source):
                os.replace(source, target)


def recover(folder: Path) -> None:
    """Bring back the earlier run, if a later one was killed while it replaced the files."""
    if (folder / STAGING / _JOURNAL).exists():
        with staging(folder):
            pass


def _renames(
    folder: Path, paths: Sequence[str], obsolete: Sequence[str]
) -> list[tuple[Path, Path]]:
    leaving = [
        (folder / path, staged(folder, path, "old")) for path in (MANIFEST, *paths, *obsolete)
    ]
    return leaving + [(staged(folder, path), folder / path) for path in (*paths, MANIFEST)]


def _clear(folder: Path) -> None:
    journal = folder / STAGING / _JOURNAL
    if journal.exists() and staged(folder, MANIFEST).exists():
        lists = ([inside(path) for path in paths] for paths in json.loads(journal.read_bytes()))
        for source, target in reversed(_renames(folder, *lists)):
            if os.path.lexists(target) and not os.path.lexists(source):
                os.replace(target, source)
    journal.unlink(missing_ok=True)
    for file in (folder / STAGING).iterdir():
        if file.suffix in (".new", ".old"):
            file.unlink()
