"""How a case's files take their places: as one set, with the manifest as its index."""

from collections.abc import Sequence
from pathlib import Path

from jaxcube.core import files
from jaxcube.core.files import STAGING, recover, staged, staging
from jaxcube.golden._manifest import MANIFEST

__all__ = ["STAGING", "publish", "recover", "staged", "staging"]


def publish(
    folder: Path, paths: Sequence[str], obsolete: Sequence[str], awaited: Sequence[str]
) -> None:
    """Put the staged `paths` and manifest in place, and remove `obsolete`: all, or nothing.

    The files that are `awaited` from a kernel get their folders too.
    """
    with files.making_folders([(folder / path).parent for path in awaited]):
        files.publish(folder, paths, obsolete, index=MANIFEST)
