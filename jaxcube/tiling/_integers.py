"""Integer arithmetic that serves Python integers and NumPy arrays alike, and argument checks."""

import operator
from typing import Any

INT32_MAX = 2**31 - 1

Ints = Any  # an int, or an int64 array with one entry for each candidate of a search


def ceil_div(a: Ints, b: Ints) -> Ints:
    return (a + (b - 1)) // b


def round_up(a: Ints, multiple: Ints) -> Ints:
    return ceil_div(a, multiple) * multiple


def integer(name: str, value: Any, low: int = 1, high: int = INT32_MAX) -> int:
    """`value` as a Python int from `low` to `high`, or an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if not low <= number <= high:
        accepted = f"positive and at most {high}" if low == 1 else f"from {low} to {high}"
        raise ValueError(f"{name} must be {accepted}; got {number}")
    return number
