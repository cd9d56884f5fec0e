"""Checks of plain arguments: flags, names, and sizes as people type them."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcube.core.integers import integer as integer  # the checks are all offered from here

LARGEST_SIZE = 2**62
_TIMES = r"\s*[xX*\u00d7]\s*"
_COMMA = r"\s*,\s*"


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. `bool` alone would take the text "false" for true."""
    if not isinstance(value, int | np.integer | np.bool_ | None) or value not in (0, 1, None):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """The choice that `value` spells, in any case and with `_` or `-`. An enum gives its name."""
    given = getattr(value, "name", value)
    by_spelling = {_plain(choice): choice for choice in choices}
    if (choice := by_spelling.get(_plain(given))) is None:
        raise ValueError(f"{name} must be one of {', '.join(by_spelling.values())}; got {given!r}")
    return choice


def _plain(name: Any) -> str:
    return str(name).strip().lower().replace("_", "-")


def either(choices: Iterable[Any]) -> str:
    """The choices as "a, b or c", for a message."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def parse_sizes(name: str, value: Any, low: int = 1, high: int = LARGEST_SIZE) -> tuple[int, ...]:
    """The sizes in `4,16,16`, `4x16x16`, `4 16 16`, `(4, 16, 16)`, a sequence or one integer."""
    words = items(name, value, _TIMES, _COMMA, r"\s+")
    try:
        sizes = [int(word) if isinstance(word, str) else word for word in words]
    except ValueError:
        sizes = []
    if not sizes:
        raise ValueError(f"{name} must be sizes, as in 4,16,16 or 4x16x16; got {value!r}")
    return tuple(integer(f"each size in {name} {value!r}", size, low, high) for size in sizes)


def items(name: str, value: Any, *separators: str) -> list[Any]:
    """The items of a sequence, or the words of a typed list, with or without brackets.

    A typed list is cut at the first of `separators` that it holds and at no other, so that the
    caller finds no number in the "024 512" of "1,024 512".
    """
    if not isinstance(value, str):
        return list(np.array(value, dtype=object).reshape(-1))
    # NFKC turns the full-width commas and brackets of a Chinese keyboard into plain ones.
    text = re.sub(r"[()\[\]'\"]", " ", unicodedata.normalize("NFKC", value))
    text = text.strip().removesuffix(",").strip()
    if re.search(r"\d,0\d\d\b", text):
        raise ValueError(f"{name} takes numbers with no thousands separator, got {value!r}")
    separator = next((each for each in separators if re.search(each, text)), separators[0])
    return re.split(separator, text) if text else []
