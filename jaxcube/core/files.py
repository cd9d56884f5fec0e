"""Files that are replaced whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to fill, which takes the place and the mode of `path` if the block ends well."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.touch()
        if path.exists():
            path.open("ab").close()  # which refuses a file that is write-protected
            shutil.copymode(path, partial)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors swaps in a private file of its own
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
