"""Any number of tokens as a few fixed shapes, so that a new number compiles nothing."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_SHORTEST, _LONGEST = 64, 2048


def chunks(arrays: Any) -> Iterator[tuple[int, Any]]:
    """Rows of equally long arrays, a few at a time: how many, and the rows padded with zeros."""
    total = len(jax.tree.leaves(arrays)[0])
    for start in range(0, total, _LONGEST):
        rows = slice(start, start + _LONGEST)
        yield min(_LONGEST, total - start), jax.tree.map(lambda a, r=rows: padded(a[r]), arrays)


def padded(rows: np.ndarray) -> jax.Array:
    """With rows of zeros up to a power of two."""
    missing = (1 << (max(len(rows), _SHORTEST) - 1).bit_length()) - len(rows)
    if missing:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return jax.device_put(rows)
