"""Reads the tensors that a row of upstream's test kit (TTK) describes."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcube.core.arguments import integer
from jaxcube.core.dtypes import c0, parse_dtype
from jaxcube.core.formats import Fractals
from jaxcube.golden.suite._cells import literal, real_text
from jaxcube.golden.suite._table import Row

_SIDES = ("input", "output")
_BINARIES = ("manual_input_binaries", "manual_golden_binaries")
COLUMNS = (
    *(
        f"{side}_{what}"
        for side in _SIDES
        for what in ("shapes", "dtypes", "formats", "ori_shapes")
    ),
    *("attributes", "input_data_ranges", "precision_tolerances", "absolute_precision", *_BINARIES),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor, by its logical shape. `numbers` are its range, or its rtol and share."""

    shape: tuple[int, ...]
    dtype: np.dtype
    nz: bool
    numbers: tuple[float | None, ...]
    atol: float | None


type Operand = Entry | list[Entry] | None  # None is an optional one that is absent


def operands(row: Row, side: str, separator: str) -> list[Operand]:
    """The row's inputs or its outputs, in order."""
    for column in _BINARIES:
        if re.search(r"\w", row.text(column).replace("None", "")):
            raise ValueError(f"{column} names files, and a list's data can only be generated")
    for column in ("shapes", "dtypes"):
        if not row.text(f"{side}_{column}"):
            raise ValueError(f"{side}_{column} is empty")
    shapes = _shapes(row, f"{side}_shapes")

    def spread(column: str, is_one: Callable[[Any], bool], words: bool = False) -> list[Any]:
        text = row.text(column)
        if column == "absolute_precision":
            text = real_text(column, text, separator)
        return _spread(column, literal(column, text or "None", words), shapes, is_one, words)

    numbers = "input_data_ranges" if side == "input" else "precision_tolerances"
    columns = [
        shapes,
        spread(f"{side}_dtypes", _is_scalar, words=True),
        spread(f"{side}_formats", _is_scalar, words=True),
        spread(f"{side}_ori_shapes", lambda value: value is None or _is_shape(value)),
        spread(numbers, _is_flat),
        spread("absolute_precision", _is_scalar),
    ]

    def operand(shape: Any, *others: Any) -> Operand:
        if isinstance(shape, list):
            return list(map(tensor, shape, *others, strict=True))
        return None if shape is None else tensor(shape, *others)

    def tensor(shape: Any, dtype: Any, format: Any, logical: Any, given: Any, atol: Any) -> Entry:
        dtype = parse_dtype(dtype, f"{side}_dtypes")
        if nz := _is_nz(side, format):
            shape = _logical_shape(side, shape, logical, dtype)
        (atol,) = _numbers("absolute_precision", [atol]) if side == "output" else [None]
        return Entry(shape, dtype, nz, _numbers(numbers, given or ()), atol)

    return list(map(operand, *columns, strict=True))


def attributes(row: Row) -> dict[str, Any]:
    given = literal("attributes", row.text("attributes") or "None") or {}
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"attributes must be a dict by name, got {given!r:.80}")
    return given


def _shapes(row: Row, column: str) -> list[Any]:
    """For each operand None, a tuple of sizes, or a list of such tuples."""

    def sizes(value: Any) -> tuple[int, ...]:
        if not _is_shape(value):
            raise ValueError(f"{column} must hold shapes, and {value!r:.80} is none")
        return tuple(integer(f"each size in {column}", size, 0) for size in value)

    def entry(value: Any) -> Any:
        if value is None or _is_scalar(value) or _is_flat(value):
            return None if value is None else sizes(value)
        return list(map(sizes, value))

    given = literal(column, row.text(column))
    # Without its trailing comma, ((4, 8)) is a bare shape.
    return list(map(entry, [given] if _is_scalar(given) or (given and _is_shape(given)) else given))


def _spread(
    column: str, value: Any, shapes: list[Any], is_one: Callable[[Any], bool], exact: bool
) -> list[Any]:
    """One value for each of `shapes`, nested as they are. A short list repeats its last entry.

    If `exact`, a list must have one entry for all or one for each.
    """
    entries = [value] if is_one(value) or _is_scalar(value) else list(value) or [None]
    if exact and len(entries) not in (1, len(shapes)):
        raise ValueError(f"{column} has {len(entries)} entries for {len(shapes)} shapes")
    entries += entries[-1:] * (len(shapes) - len(entries))

    def fitted(entry: Any, shape: Any) -> Any:
        if isinstance(shape, list):
            return _spread(column, entry, shape, is_one, exact)
        if is_one(entry) or _is_scalar(entry):
            return entry
        return fitted(entry[0], shape) if entry else None  # repeated from a list of tensors

    return list(map(fitted, entries, shapes, strict=False))


def _numbers(column: str, values: Any) -> tuple[float | None, ...]:
    if _is_scalar(values) or not all(isinstance(each, int | float | None) for each in values):
        raise ValueError(f"{column} must hold tuples of numbers, and has {values!r:.80}")
    return tuple(values)


def _is_nz(side: str, format: Any) -> bool:
    name = str(format or "ND").upper().removeprefix("FORMAT_")
    if name in ("FRACTAL_NZ", "NZ"):
        return True
    if not re.fullmatch("[NCDHWL]+", name):  # which only name the axes
        raise ValueError(f"{side}_formats must be FRACTAL_NZ or in C order, as ND is; got {name}")
    return False


def _logical_shape(side: str, stored: tuple[int, ...], logical: Any, dtype: np.dtype) -> Any:
    if not _is_shape(logical) or len(logical) < 2:
        raise ValueError(f"FRACTAL_NZ needs a shape of two axes or more in {side}_ori_shapes")
    *batch, rows, columns = logical
    expected = (*batch, *Fractals("NZ", c0(dtype)).shape(rows, columns))
    if stored not in (expected, tuple(logical)):
        raise ValueError(
            f"{side}_shapes has {stored}, and FRACTAL_NZ stores {dtype} {logical} as {expected}"
        )
    return tuple(logical)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, tuple | list)


def _is_flat(value: Any) -> bool:
    return not _is_scalar(value) and all(map(_is_scalar, value))


def _is_shape(value: Any) -> bool:
    return not _is_scalar(value) and all(type(size) is int for size in value)
