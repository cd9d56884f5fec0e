"""Integer arithmetic that serves Python integers and arrays alike, and the check of one."""

import operator
from typing import Any

import numpy as np

INT32_MAX = 2**31 - 1
FRACTAL = 16  # rows of the cube's smallest block

Ints = Any  # an int, or an array of them


def ceil_div(a: Ints, b: Ints) -> Ints:
    return (a + (b - 1)) // b


def round_up(a: Ints, multiple: Ints) -> Ints:
    return ceil_div(a, multiple) * multiple


def even_piece(total: Ints, most: Ints) -> Ints:
    """The size of the fewest equal pieces of `total` that are each at most `most`, or 1."""
    return ceil_div(total, ceil_div(total, np.maximum(most, 1) if np.ndim(most) else max(most, 1)))


def integer(name: str, value: Any, low: int = 1, high: int = INT32_MAX) -> int:
    """`value` as a Python int from `low` to `high`, or an error that names it."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= number <= high:
        accepted = f"positive and at most {high}" if low == 1 else f"from {low} to {high}"
        raise ValueError(f"{name} must be {accepted}; got {number}")
    return number
