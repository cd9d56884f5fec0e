"""NumPy's .npy files."""

import tokenize
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import InMemory, RawFile


def open_npy(path: Path, expected: np.dtype | None) -> RawFile | InMemory:
    """The array in `path`, unread. The format has no name for the types of ml_dtypes, so a
    nameless type is taken to be `expected` if it has that size, and else bfloat16."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path} is not a complete .npy file: {error}") from None
    if array.dtype.kind == "V" and not array.dtype.names:
        for dtype in (expected, np.dtype(ml_dtypes.bfloat16)):
            if dtype is not None and dtype.kind == "V" and dtype.itemsize == array.itemsize:
                return _reader(path, array.view(dtype))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{path} must hold integers or floats, got {array.dtype}")
    return _reader(path, array)


def _reader(path: Path, array: Any) -> RawFile | InMemory:
    held = InMemory(np.atleast_1d(array))
    if array.flags.c_contiguous and array.dtype.isnative and not held.layout.packed:
        return RawFile(path, held.layout, array.offset)
    return held
