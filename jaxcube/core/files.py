"""Replaces a file, or a set of files in a folder, whole or not at all. Every writer uses this.

New files are made in a hidden staging folder that only its owner can enter, and are renamed into
place once they are complete. A running writer holds a lock there, so a staging folder whose lock
is free was left by a killed run, and the next writer clears it.

A new file takes the mode and the owner of the file that it replaces. A write-protected file is
refused.
"""

import contextlib
import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO

STAGING = ".jaxcube-partial"
_SINGLE_STAGING = f".{'[0-9a-f]' * 16}.partial"
_JOURNAL, _LOCK = "journal", "lock"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to fill, which takes the place of `path` if the block ends well.

    A link stays a link, and the file that it points to is replaced. A pipe or a device is written
    directly. Any number of writers may run at once, and the last to finish wins.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    try:
        check_replaceable(target)
        with _own_area(target.parent) as area:
            draft = area / "draft"
            draft.touch(target.stat().st_mode & 0o666 if target.exists() else 0o666)
            yield draft
            _inherit(draft, target)
            os.replace(draft, target)
    except OSError as error:
        if error.errno:  # the name of the draft would mean nothing to the user
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[None]:
    """Sole use of `folder`, to fill the paths that `staged` gives and then `publish` them."""
    area = folder / STAGING
    try:
        with making_folders([folder]), _holding(area):
            _roll_back(folder)
            try:
                yield
            finally:
                _roll_back(folder)
    except OSError as error:
        if error.errno and (error.errno in _FULL or STAGING in str(error.filename)):
            raise OSError(error.errno, f"cannot write to {folder}: {error.strerror}") from error
        raise


def staged(folder: Path, name: str, suffix: str = "new") -> Path:
    """Where the file `name` waits, under a suffix that no search for the real files finds."""
    return folder / STAGING / f"{name.replace('/', '-')}.{suffix}"


def publish(folder: Path, names: Sequence[str], obsolete: Sequence[str], index: str) -> None:
    """Put the staged files `names` and `index` in place and remove `obsolete`: all, or nothing.

    `index` is the file that describes the others. It leaves first and arrives last, so no reader
    takes a mix of two runs for a whole one. The renames are recorded beforehand in a journal, from
    which they are undone after a failure or a kill.

    A writer may give a staged file a mode, and the result is then no more open than that mode.
    The user named only the folder, so a file in it that is a link is replaced itself, and nothing
    is removed from a subfolder that is a link to another place.
    """
    obsolete = [name for name in obsolete if _really_in(folder, (folder / name).parent)]
    for name in (index, *names, *obsolete):
        check_replaceable(folder / inside(name))
    journal = staged(folder, _JOURNAL, "draft")
    journal.write_text(json.dumps([names, obsolete, index]), encoding="utf-8")
    usual = journal.stat().st_mode
    for name in (*names, index):
        given = staged(folder, name).stat().st_mode
        _inherit(staged(folder, name), folder / name, 0o777 if given == usual else given)
    with making_folders([(folder / name).parent for name in names]):
        journal.rename(folder / STAGING / _JOURNAL)
        for source, target in _renames(folder, names, obsolete, index):
            if os.path.lexists(source):
                os.replace(source, target)


def recover(folder: Path) -> None:
    """Bring back the earlier files, if a run was killed while it published. Readers call this."""
    if os.path.exists(folder / STAGING / _JOURNAL):
        with staging(folder):
            pass


def check_replaceable(path: Path) -> None:
    """Refuse a folder or a write-protected file. The mode decides, so root is refused too."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if stat.S_ISDIR(mode) and not path.is_symlink():
        raise IsADirectoryError(errno.EISDIR, "a folder is in the way", str(path))
    if not (mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is write-protected", str(path))


def inside(name: str) -> str:
    """`name`, if it is a path that stays within its folder."""
    place = PureWindowsPath(name)  # which knows both kinds of slash
    if place.anchor or ".." in place.parts or not place.parts:
        raise ValueError(f"the path {name!r} leaves the folder")
    return name


@contextlib.contextmanager
def making_folders(paths: Sequence[Path]) -> Iterator[None]:
    """Make the folders, and if the block fails, remove those that are new and still empty."""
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


def _really_in(folder: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _inherit(new: Path, old: Path, allowed: int = 0o777) -> None:
    """Make `new` fit to replace `old`: safely on the disk, and with the same owner and mode."""
    if not old.is_file():
        return
    with new.open("rb+" if sys.platform == "win32" else "rb") as file:
        os.fsync(file.fileno())
    status = old.stat()
    if sys.platform != "win32":
        for owner in (-1, status.st_uid):  # anyone may keep the group, but only root the owner
            with contextlib.suppress(OSError):
                os.chown(new, owner, status.st_gid)
    if new.stat().st_gid != status.st_gid:  # the old group's rights must not pass to another
        allowed &= 0o707 | (status.st_mode & 0o007) << 3
    new.chmod(status.st_mode & allowed & 0o777)


def _renames(
    folder: Path, names: Sequence[str], obsolete: Sequence[str], index: str = "manifest.json"
) -> list[tuple[Path, Path]]:
    """The steps that a journal stands for. Journals of version 0.1.0 name no index."""
    old, new = map(inside, (index, *names, *obsolete)), (*names, index)
    leaving = [(folder / name, staged(folder, name, "old")) for name in old]
    return leaving + [(staged(folder, name), folder / name) for name in new]


def _roll_back(folder: Path) -> None:
    """Undo a `publish` that did not reach its last rename, and empty the staging folder."""
    journal = folder / STAGING / _JOURNAL
    if journal.exists():
        try:
            renames = _renames(folder, *json.loads(journal.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{journal} is damaged, so no file was moved: {error}") from None
        if renames[-1][0].exists():
            for source, target in reversed(renames):
                if os.path.lexists(target) and not os.path.lexists(source):
                    os.replace(target, source)
        journal.unlink()
    _empty(journal.parent)


@contextlib.contextmanager
def _own_area(folder: Path) -> Iterator[Path]:
    """A staging folder for one file, made after those of killed runs are cleared."""
    for leftover in folder.glob(_SINGLE_STAGING):
        with contextlib.suppress(OSError, ValueError):  # it is in use, or is another user's
            if leftover.is_file():  # as version 0.1.0 left them
                leftover.unlink()
                continue
            with _holding(leftover) as locked:
                if locked:
                    _empty(leftover)
    with contextlib.ExitStack() as stack:
        while True:
            area = folder / f".{os.urandom(8).hex()}.partial"
            with contextlib.suppress(BlockingIOError):  # another writer took it for a leftover
                stack.enter_context(_holding(area))
                break
        stack.callback(_empty, area)
        yield area


@contextlib.contextmanager
def _holding(area: Path) -> Iterator[bool]:
    """Make or take over a private staging folder, and remove it afterwards if it is empty.

    Yields whether it is locked, since some file systems have no locks.
    """
    if area.is_symlink() or (area / _LOCK).is_symlink():
        raise ValueError(f"{area} is a link or holds one, and is needed for files in progress")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, area)
        while True:
            with contextlib.suppress(FileExistsError):
                area.mkdir(0o700)
            with contextlib.suppress(FileNotFoundError):  # its last holder has just removed it
                lock = stack.enter_context(open(area / _LOCK, "ab"))
                locked = _lock(lock)
                if os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    break
        stack.callback((area / _LOCK).unlink, missing_ok=True)
        if not locked:
            stack.callback(lock.close)  # Windows cannot remove an open file
        elif (mode := area.stat().st_mode) & 0o077:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                area.chmod(mode & ~0o077)
        yield locked


def _lock(file: IO[bytes]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BlockingIOError(f"another run is writing to {Path(file.name).parents[1]}") from None
    except OSError:
        return False
    return True


def _empty(area: Path) -> None:
    for path in area.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def _remove_if_empty(area: Path) -> None:
    with contextlib.suppress(OSError):
        area.rmdir()
