"""Reads a list of cases: jaxcube's own, whose columns are options, or one of the test kit's."""

import dataclasses
import fnmatch
import functools
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxcube.core.arguments import either
from jaxcube.golden._loading import bare_op, load_op
from jaxcube.golden.declaring._function import name_of
from jaxcube.golden.declaring._op import Op, Option
from jaxcube.golden.suite import _kit_row
from jaxcube.golden.suite._cells import real_text, truth, whole_text
from jaxcube.golden.suite._index import INDEX
from jaxcube.golden.suite._kit_op import kit_op
from jaxcube.golden.suite._names import folder_names
from jaxcube.golden.suite._summary import Outcome, reason_of
from jaxcube.golden.suite._table import Row, Table, read_table

type AnyOp = Op | str | Callable[..., Any]
type Options = dict[str, Any]

BAD_INPUT = (ValueError, TypeError, OSError, MemoryError)
_NAMES = ("name", "testcase_name")
_ABOUT = (*_NAMES, "is_enabled", "remark", "remarks")  # columns that are no options
_KIT_OPTIONS = ("seed", "data", "allow_non_finite", "allow_subnormal", "header")


@dataclasses.dataclass(frozen=True)
class Listed:
    """A case by its folder's name. Its row is only parsed by `prepare`, which may raise.

    `prepare(**options)` gives the op and the keywords for its `write`, or None if the row is
    disabled. The options fill the cells that the row leaves empty.
    """

    name: str
    prepare: Callable[..., tuple[Op, Options] | None]
    line: int = 0
    renaming: str = ""

    def disabled(self) -> Outcome:
        return Outcome(self.name, "skipped", "the row is disabled")

    def not_served(self, error: BaseException) -> Outcome:
        place = ", ".join(filter(None, [f"line {self.line}" * bool(self.line), self.renaming]))
        return Outcome(self.name, "not served", reason_of(error) + f" ({place})" * bool(place))


def as_op(op: AnyOp) -> Op:
    if isinstance(op, Op | str):
        return load_op(op) if isinstance(op, str) else op
    return bare_op(name_of(op), op)


def read_cases(op: Op, path: str | os.PathLike[str], only: str | Sequence[str]) -> list[Listed]:
    """The rows of a list, or those whose names match a pattern in `only`."""
    path = Path(path)
    aliases = (alias for option in op.options.values() for alias in option.aliases)
    known = [*op.options, *(alias for alias in aliases if alias.startswith("--")), *_ABOUT]
    table = read_table(path, list(dict.fromkeys([*known, *_kit_row.COLUMNS])))
    is_kit = "input_shapes" in table.columns
    _check_kit(op, path, table) if is_kit else _check_own(op, path, table)

    # Folders are named before any row is left out, so that a case's folder never depends on that.
    given = [next(filter(None, map(row.cells.get, _NAMES)), "") for row in table.rows]
    numbered = [name or f"{number:03}" for number, name in enumerate(given, 1)]
    folders = folder_names(numbered, reserved=[INDEX, "manifest.json"])

    def prepare(row: Row, folder: str, /, **options: Any) -> tuple[Op, Options] | None:
        if not truth("is_enabled", row.text("is_enabled") or "1"):
            return None
        if row.surplus:
            raise ValueError(
                f"{row.surplus[0]!r:.40} is under no heading: put quotation marks around a cell "
                f"that holds {table.separator!r}"
            )
        for column in _NAMES:
            row.text(column)
        if is_kit:
            command = ["jaxcube", "golden", op.name, "--cases", str(path), "--only", folder]
            return _kit_case(op, row, table.separator, options, command)
        return op, options | _options(op, row, table.separator)

    cases = [
        Listed(
            folder,
            functools.partial(prepare, row, folder),
            row.line,
            f"the list calls it {name!r:.80}" * (name != folder),
        )
        for row, name, folder in zip(table.rows, numbered, folders, strict=True)
    ]
    return _chosen(cases, [only] if isinstance(only, str) else only, path)


def _chosen(cases: list[Listed], patterns: Sequence[str], path: Path) -> list[Listed]:
    names, chosen = [case.name for case in cases], set()
    for pattern in patterns:
        if not (found := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            raise ValueError(f"no case of {path} matches {pattern!r}")
        chosen.update(found)
    return [case for case in cases if not patterns or case.name in chosen]


def _check_own(op: Op, path: Path, table: Table) -> None:
    if not op.declared:
        raise ValueError(
            f"{op.name} is a bare function, so {path} needs the test kit's columns, such as "
            "input_shapes. For a list of options, declare the function with @golden.op"
        )
    if unknown := [each for each in _option_columns(table.columns) if not op.option_named(each)]:
        options = either(name for name in op.options if "." not in name)
        raise ValueError(
            f"{path} has the column {', '.join(map(repr, unknown))}, and {op.name} has no such "
            f"option: choose from {options}. A column of notes is called remark, or starts with #"
        )


def _check_kit(op: Op, path: Path, table: Table) -> None:
    if op.function is None:
        raise ValueError(
            f"{path} is a list of the test kit, which needs a reference function as "
            f"file.py:function. A list for {op.name} has its options as columns"
        )
    needed = ("input_dtypes", "output_shapes", "output_dtypes")
    if missing := [column for column in needed if column not in table.columns]:
        raise ValueError(f"{path} lacks the column {', '.join(missing)}")


def _option_columns(columns: Any) -> list[str]:
    return [each for each in columns if each not in _ABOUT and not each.startswith("#")]


def _options(op: Op, row: Row, separator: str) -> Options:
    texts = {}
    for column in _option_columns(row.cells):
        option = op.options.get(op.option_named(column) or "", Option(type=None))
        text = row.text(column)
        if op.function is None and option.type is str:  # a key or a group list may be one number
            text = re.sub(r"^(\d+)\.0+$", r"\1", text)
        texts[column] = _as_typed(column, text, option, separator)
    return op.parse(texts)


def _as_typed(column: str, text: str, option: Option, separator: str) -> str:
    """A cell as it would be typed on the command line, whatever a spreadsheet made of it."""
    kind = option.type or type(option.default)
    if kind is bool:
        return str(truth(column, text))
    if kind is float:
        return real_text(column, text, separator)
    if kind is int:
        return whole_text(column, text)
    if column.endswith("range") and len(ends := re.split(r"\s*[:;]\s*", text)) == 2:
        return ":".join(real_text(column, end, separator) for end in ends)
    if kind not in (str, tuple, list) and separator == ";" and re.fullmatch(r"-?\d+,\d+", text):
        raise ValueError(f"{column} is {text}: write {text.replace(',', '.')} or ({text})")
    return text


def _kit_case(
    reference: Op, row: Row, separator: str, options: Options, command: list[str]
) -> tuple[Op, Options]:
    for name, value in options.items():
        if name != "header":  # the writer adds that flag
            command += ["--set", f"{name}={value}"]
    own = {name: options.pop(name) for name in _KIT_OPTIONS if name in options}
    inputs, outputs = (_kit_row.operands(row, side, separator) for side in ("input", "output"))
    attributes = options | _kit_row.attributes(row)
    op, recorded = kit_op(reference, inputs, outputs, attributes, shlex.join(command))
    # The row chose its ranges, even if all results then overflow.
    return op, recorded | own | {"allow_non_finite": True}
