"""Lists of numbers as people type them, or as Python passes them."""

import math
from collections.abc import Sequence
from typing import Any

from jaxcube.core.arguments import LARGEST_SIZE, integer, items, parse_sizes
from jaxcube.core.arguments import one_of as one_of

Shape = str | int | Sequence[int]
Block = tuple[int, ...] | None  # rows and columns
Bounds = str | Sequence[float]
_COMMA = r"\s*,\s*"


def whole(name: str, value: Any, low: int = 1, high: int = LARGEST_SIZE) -> int:
    """One integer, given as such or as decimal or 0x text."""
    if isinstance(value, str):
        try:
            value = int(value, 16 if "x" in value.lower() else 10)
        except ValueError:
            raise ValueError(f"{name} must be an integer, got {value!r}") from None
    return integer(name, value, low, high)


def real(name: str, value: Any) -> float:
    """One finite number. A NumPy number becomes Python's, which a manifest can hold."""
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        found = math.nan
    if not math.isfinite(found):
        raise ValueError(f"{name} must be a number and finite, got {value!r}")
    return found


def parse_integers(
    name: str, value: Any, low: int = 0, high: int = LARGEST_SIZE
) -> tuple[int, ...]:
    return tuple(whole(name, item, low, high) for item in items(name, value, _COMMA, r"\s+"))


def parse_shape(shape: Shape, name: str = "shape", low: int = 1) -> tuple[int, ...]:
    """The sizes in `4,16,16`, `4x16x16`, `(4, 16, 16)` or a sequence."""
    try:
        return parse_sizes(name, shape, low)
    except ValueError:
        kind = "positive sizes" if low else "sizes"
        raise ValueError(
            f"{name} must be {kind} up to 2^62, with one kind of separator and none for "
            f"thousands, as in 4,16,16 or 4x16x16; got {shape!r}"
        ) from None


def parse_block(name: str, shape: Shape | None) -> Block:
    """Rows and columns. Rows alone span all columns."""
    if shape is None:
        return None
    if len(sizes := parse_shape(shape, name)) > 2:
        raise ValueError(f"{name} must be ROWS or ROWSxCOLUMNS, got {shape!r}")
    return (*sizes, LARGEST_SIZE)[:2]


def number(name: str, value: Any) -> float:
    """Any number, infinity and NaN too. An integer stays one, since float64 lacks some int64."""
    try:
        if isinstance(value, str):
            value = value.strip()
        return int(value) if str(value).lstrip("+-").isdecimal() else float(value)
    except TypeError, ValueError, OverflowError:
        raise ValueError(f"{name} must be a number, got {value!r}") from None


def parse_range(name: str, value: Bounds | None) -> tuple[float, float] | None:
    """Two ends in order, which may be infinite or NaN."""
    if value is None:
        return None
    try:
        low, high = (number(name, end) for end in items(name, value, r"\s*:\s*", _COMMA, r"\s+"))
    except ValueError:
        low, high = 1, 0
    if low > high:
        raise ValueError(f"{name} must be two numbers LOW,HIGH in order; got {value!r}")
    return low, high


def parse_bounds(name: str, value: Bounds | None) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        low, high = parse_range(name, value) or (0, 0)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{name} must be two finite numbers LOW,HIGH in order; got {value!r}")
    return low, high
