"""Lists of numbers as people type them, or as Python passes them."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcube.core.integers import integer

Shape = str | int | Sequence[int]
Block = tuple[int, ...] | None  # rows and columns
Bounds = str | Sequence[float]
_LARGEST = 2**62


def whole(name: str, value: Any, low: int = 1, high: int = _LARGEST) -> int:
    """One integer, given as such or as decimal or 0x text."""
    if isinstance(value, str):
        try:
            value = int(value, 16 if "x" in value.lower() else 10)
        except ValueError:
            raise ValueError(f"{name} must be an integer, got {value!r}") from None
    return integer(name, value, low, high)


def parse_integers(name: str, value: Any, low: int = 0, high: int = _LARGEST) -> tuple[int, ...]:
    return _each(value, r"[\s,]+", lambda item: whole(name, item, low, high))


def parse_shape(shape: Shape, name: str = "shape", low: int = 1) -> tuple[int, ...]:
    """The sizes in `4,16,16`, `4x16x16`, `(4, 16, 16)` or a sequence."""
    try:
        sizes = _each(shape, r"\s*[,xX*\u00d7]\s*|\s+", lambda item: whole(name, item, low))
    except ValueError:
        sizes = ()
    if not sizes:
        kind = "positive sizes" if low else "sizes"
        raise ValueError(
            f"{name} must be {kind} up to 2^62, as in 4,16,16 or 4x16x16; got {shape!r}"
        )
    return sizes


def parse_block(name: str, shape: Shape | None) -> Block:
    """Rows and columns. Rows alone span all columns."""
    if shape is None:
        return None
    if len(sizes := parse_shape(shape, name)) > 2:
        raise ValueError(f"{name} must be ROWS or ROWSxCOLUMNS, got {shape!r}")
    return (*sizes, _LARGEST)[:2]


def parse_bounds(name: str, value: Bounds | None) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        low, high = _each(value, r"[\s,:]+", _real)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{name} must be two finite numbers LOW,HIGH in order; got {value!r}")
    return low, high


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    """The choice that `value` spells, in any case and with `_` or `-`."""
    for choice in choices:
        if str(value).strip().lower().replace("_", "-") == choice.lower():
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _real(value: Any) -> float:
    """Whole numbers stay integers, since float64 cannot hold every int64."""
    return int(value) if str(value).lstrip("+-").isdecimal() else float(value)


def _each[Number](
    value: Any, separator: str, convert: Callable[[Any], Number]
) -> tuple[Number, ...]:
    if not isinstance(value, str):
        return tuple(map(convert, np.array(value, dtype=object).reshape(-1)))
    # NFKC turns the full-width commas and brackets of a Chinese keyboard into plain ones.
    text = re.sub(r"[()\[\]'\"]", " ", unicodedata.normalize("NFKC", value))
    text = text.strip().removesuffix(",").strip()
    return tuple(map(convert, re.split(separator, text))) if text else ()
