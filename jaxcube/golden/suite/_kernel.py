"""Runs the user's command once: with no shell, within a time limit, and with its output bounded."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO

_HEAD, _TAIL = 8 << 10, 24 << 10  # bytes of output that are kept


@dataclasses.dataclass(frozen=True)
class Run:
    """`code` is the exit status, the negative number of a signal, or None after the time limit."""

    code: int | None
    log: str

    @property
    def ending(self) -> str:
        if self.code is not None and self.code < 0:
            return f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with status {self.code}"


def find_command(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    """The command with the full path of its program, which is to run in other folders."""
    if isinstance(command, str | os.PathLike):
        raise TypeError(f"the command must be a list of words, such as [{str(command)!r}]")
    if not command:
        raise ValueError("give the kernel's command after --, as in: -- ./kernel")
    name, *arguments = (os.fspath(word) for word in command)
    if program := shutil.which(name):
        return [str(Path(program).absolute()), *arguments]
    if not os.path.isfile(name):
        hint = ". No shell runs it, so give each word on its own" if " " in name else ""
        raise ValueError(f"the command {name!r} was not found{hint}")
    if os.access(name, os.X_OK):
        raise ValueError(f"the command {name!r} is not on the PATH: write ./{name}")
    raise ValueError(f"the command {name!r} is not executable")


def anchored(command: Sequence[str], own: Collection[str]) -> list[str]:
    """The command, with full paths for what it names in the working directory, as `kernel.py`.

    `own` are the paths of the case's files, which keep their meaning in the case's folder. So
    does a word with no dot or slash, which may be a number or a subcommand.
    """
    inside = {place for path in own for place in (Path(path), *Path(path).parents)}

    def anchor(word: str) -> str:
        is_path = {".", "/"} & set(word) and os.path.exists(word) and Path(word) not in inside
        return os.path.join(os.getcwd(), word) if is_path else word

    return list(map(anchor, command))


def run_command(command: Sequence[str], folder: Path, timeout: float) -> Run:
    """Run `command` in `folder`. However that ends, none of its process group is left running."""
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"PWD": os.path.abspath(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    )
    log = _Log()
    reader = threading.Thread(target=log.read, args=[process.stdout], daemon=True)
    try:
        reader.start()
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        code = None
    finally:
        _end(process)
    reader.join(1)  # a daemon that left the group may hold the pipe open for ever
    return Run(code, str(log))


def _end(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
            os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a driver does not end, even when it is killed.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


class _Log:
    """The start and the end of a stream."""

    def __init__(self) -> None:
        self.kept, self.dropped = bytearray(), 0

    def read(self, stream: IO[bytes]) -> None:
        with stream:
            while block := stream.read(1 << 16):
                self.kept += block
                self.dropped += max(len(self.kept) - _HEAD - _TAIL, 0)
                del self.kept[_HEAD:-_TAIL]

    def __str__(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self.kept[:_HEAD] + gap + self.kept[_HEAD:]).decode(errors="backslashreplace")
