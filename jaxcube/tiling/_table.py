"""A table of candidate tilings: one int64 array for each field that has been chosen so far."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcube.core.integers import Ints, ceil_div

Table = dict[str, np.ndarray]

SHARES = ("single_core_m", "single_core_n", "single_core_k")


def shares_within(table: Table, extents: Sequence[int]) -> list[np.ndarray]:
    """A share that the caller fixed or aligned may exceed the product."""
    return [np.minimum(table[name], extent) for name, extent in zip(SHARES, extents, strict=True)]


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def select(table: Table, rows: Any) -> Table:
    return {field: column[rows] for field, column in table.items()}


def cross(table: Table, options: np.ndarray) -> tuple[Table, np.ndarray]:
    """Each row once for each option, and beside them the options, which lie along the last axis."""
    repeated = {field: column.repeat(options.shape[-1]) for field, column in table.items()}
    return repeated, np.tile(options, length(table))


def distinct(table: Table, key: Sequence[str]) -> Table:
    """The first row of each set that agrees in the fields of `key`, in the table's order."""
    columns = np.array([table[field] for field in key])
    order = np.lexsort(columns)
    is_first = np.diff(columns[:, order], prepend=-1).any(axis=0)
    return select(table, np.sort(order[is_first]))


def evenly(total: Ints, most: Ints) -> Ints:
    """The smallest piece that cuts `total` into no more pieces than one of `most` (or 1) does."""
    return ceil_div(total, ceil_div(total, np.maximum(most, 1)))
