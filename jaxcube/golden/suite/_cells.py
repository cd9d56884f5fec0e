"""The values in a list's cells. They are parsed, and nothing in them is ever run."""

import ast
import decimal
import math
import re
import unicodedata
from typing import Any

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_CONSTANTS |= {"nan": math.nan, "inf": math.inf}  # type: ignore[dict-item]
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
_YES = ("1", "true", "yes", "y", "on", "wahr", "vrai", "\u662f")
_NO = ("0", "false", "no", "n", "off", "falsch", "faux", "\u5426")


def literal(column: str, text: str, words: bool = False) -> Any:
    """A Python literal, in which `nan` and `inf` may stand. With `words`, a bare name is text.

    >>> literal("ranges", "[(-inf, 1.00E-05, float('inf')), TRUE]")
    [(-inf, 1e-05, inf), True]
    """

    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(bool() | int() | float() | str() | None as constant):
                return constant
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(value, items))
            case ast.Dict(keys, items):
                return dict(zip(map(value, keys), map(value, items), strict=True))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -value(operand) if isinstance(sign, ast.USub) else +value(operand)
            case ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy" | "math"), name):
                return _CONSTANTS.get(name.lower(), name) if words else _CONSTANTS[name.lower()]
            case ast.Call(ast.Name("float"), [ast.Constant(str(number))], []):
                return float(number)
        raise ValueError

    try:
        return value(ast.parse(_plain(text), mode="eval").body)
    except SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError:
        raise ValueError(f"{column} must be a Python literal, got {text!r:.80}") from None


def truth(column: str, text: str) -> bool:
    word = re.sub(r"[.,]0+$", "", _plain(text).lower())
    if word not in _YES + _NO:
        raise ValueError(f"{column} must be true or false, or 1 or 0; got {text!r}")
    return word in _YES


def real_text(column: str, text: str, separator: str) -> str:
    """A number's text with a decimal point. `separator` is that of the list's cells.

    Spreadsheets separate cells by semicolons where a comma marks decimals, so 1,500 is then 1.5.
    """
    text = _plain(text)
    if separator != ";" and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise _ambiguous(column, text)
    return text.replace(",", ".") if re.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?", text) else text


def whole_text(column: str, text: str) -> str:
    """The digits of a whole number that a spreadsheet wrote as 64.0, 64,00, 1E+03 or 4 096."""
    text = _plain(text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise _ambiguous(column, text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}([ '.,])\d{3}(\1\d{3})*", text):
        return re.sub(r"[ '.,]", "", text)
    if not re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d\d?)?", text):
        return text
    number = decimal.Decimal(text.replace(",", "."))
    if "e" in text.lower() and number.adjusted() > 10:
        raise ValueError(f"{column} is {text}, which a spreadsheet may have rounded: write it out")
    return str(int(number)) if number == int(number) else text


def _ambiguous(column: str, text: str) -> ValueError:
    return ValueError(
        f"{column} is {text}, which may hold decimals or thousands: write "
        f"{re.sub('[.,]', '', text)} or {float(text.replace(',', '.')):g}"
    )


def _plain(text: str) -> str:
    """Undoes the typography of a Chinese keyboard or a word processor."""
    return unicodedata.normalize("NFKC", text).translate(_QUOTES).strip()
