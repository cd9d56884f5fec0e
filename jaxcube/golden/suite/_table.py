"""Reads a CSV file as people and spreadsheets save it."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

# The tab comes first, so that a list of one column keeps the commas in its cells.
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows, since a title may stand above the header
_MOST_BYTES = 64 << 20
_NOTES = ("#", "```")  # how a line that is no row begins
_END = "\0end"


@dataclasses.dataclass(frozen=True)
class Row:
    """`cells` holds those that are not empty, and `surplus` those that are under no heading."""

    line: int
    cells: dict[str, str]
    surplus: tuple[str, ...]

    def text(self, column: str) -> str:
        cell = self.cells.get(column, "")
        if "\N{REPLACEMENT CHARACTER}" in cell:
            raise ValueError(f"{column} is not UTF-8 text: save the list as CSV in UTF-8")
        return cell


@dataclasses.dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    separator: str


def read_table(path: Path, known: Collection[str]) -> Table:
    """The rows under the header, which is the row that names the most `known` columns.

    A known column gets its spelling in `known`, and any other keeps its own.
    """
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is larger than the {_MOST_BYTES >> 20} MiB that a list may have")
    # Remarks in another encoding do no harm. `Row.text` refuses such a cell if it is needed.
    text = data.decode("utf-8-sig", errors="replace")
    try:
        separator, top, header = _find_header(text, known)
        records = [record for record in _records(text, separator) if record[0] > top]
        if not records or records.pop()[1] != [_END]:
            raise ValueError("a quotation mark is never closed")
        columns = [_column(cell, known) for cell in header]
        if twice := next((each for each in columns if each and columns.count(each) > 1), None):
            raise ValueError(f"the column {twice!r} appears twice")
    except (csv.Error, ValueError) as error:
        raise ValueError(f"cannot read the list {path}: {error}") from None
    rows = (
        _row(line, columns, cells)
        for line, cells in records
        if cells != header and not (cells[0].startswith(_NOTES) and not any(cells[1:]))
    )
    return Table(tuple(filter(None, columns)), tuple(rows), separator)


def _find_header(text: str, known: Collection[str]) -> tuple[str, int, list[str]]:
    candidates = [
        (sum(_column(cell, known) in known for cell in cells), separator, line, cells)
        for separator in _SEPARATORS
        for line, cells in itertools.islice(_records(text, separator), _HEADER_WITHIN)
    ]
    score, separator, line, cells = max(candidates, key=lambda candidate: candidate[0])
    if not score:
        raise ValueError(
            f"it must be CSV in UTF-8, with a header that names some of {', '.join(known)}; "
            f"it begins with {text[:60]!r}"
        )
    return separator, line, cells


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that has any. `_END` follows, unless a quote hides it."""
    lines = io.StringIO(f"{text}\n{_END}", newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for record in reader:
        if any(cells := [cell.strip() for cell in record]):
            yield line, cells
        line = reader.line_num + 1


def _row(line: int, columns: list[str], cells: list[str]) -> Row:
    pairs = [pair for pair in itertools.zip_longest(columns, cells) if pair[1]]
    surplus = tuple(cell for column, cell in pairs if not column)
    return Row(line, {column: cell for column, cell in pairs if column}, surplus)


def _column(heading: str, known: Collection[str]) -> str:
    """An op may have both `N` and `n`, so letter case is ignored only where that is safe."""
    matches = [name for name in known if _plain(name) == _plain(heading)]
    return matches[0] if len(matches) == 1 else heading


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()
