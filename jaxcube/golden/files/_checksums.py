"""SHA-256 of whole files, computed beside other work."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

_BLOCK = 1 << 18
_THREADS = 8


@contextlib.contextmanager
def checksums() -> Iterator[Callable[[Path], Future[str]]]:
    """A function that starts on a file. Leaving abandons the rest, so Ctrl-C need not wait."""
    stop = threading.Event()

    def checksum(path: Path) -> str:
        digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK))
        with open(path, "rb") as file:
            while (size := file.readinto(block)) and not stop.is_set():
                digest.update(block[:size])
        return "" if size else digest.hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield lambda path: pool.submit(checksum, path)
        finally:
            stop.set()
