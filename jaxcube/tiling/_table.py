"""A table of candidate tilings: one int64 array for each field that has been chosen so far."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcube.core.integers import Ints, ceil_div

Table = dict[str, np.ndarray]


def select(table: Table, rows: Any) -> Table:
    return {field: column[rows] for field, column in table.items()}


def cross(
    table: Table, options: Sequence[tuple[int, ...]] | np.ndarray
) -> tuple[Table, np.ndarray]:
    """Each row once for each option, and beside them the columns of the options."""
    rows = len(next(iter(table.values())))
    repeated = {field: column.repeat(len(options)) for field, column in table.items()}
    return repeated, np.tile(np.array(options).T, rows)


def distinct(table: Table, key: Sequence[str]) -> Table:
    """The first row of each set that agrees in the fields of `key`, in the table's order."""
    columns = np.stack([table[field] for field in key])
    order = np.lexsort(columns)
    first = np.diff(columns[:, order], prepend=-1).any(axis=0)
    return select(table, np.sort(order[first]))


def evenly(total: Ints, most: Ints) -> Ints:
    """The smallest piece that cuts `total` into no more pieces than one of `most` (or 1) does."""
    return ceil_div(total, ceil_div(total, np.maximum(most, 1)))
