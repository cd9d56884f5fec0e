"""Keeps memory flat over many cases, each of which may compile programs for a new shape."""

from collections.abc import Iterable, Iterator

import jax

# A program holds several MiB. Fewer would make a sweep compile those that it shares too often.
_MOST_PROGRAMS = 32


def forgetting_programs[T](cases: Iterable[T]) -> Iterator[T]:
    """The cases. Between two, JAX's caches are emptied if the cases have filled them."""
    before = _programs()
    for case in cases:
        if _programs() - before > _MOST_PROGRAMS:
            jax.clear_caches()
            before = _programs()
        yield case


def _programs() -> int:
    return len(jax.local_devices()[0].client.live_executables())
