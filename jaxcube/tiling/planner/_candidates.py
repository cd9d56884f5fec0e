"""Candidate tilings: ways to share a product among the cores, and base blocks that suit a share.

Candidates are the rows of a table, which has one int64 array for each field of a CubeTiling that
has been chosen so far. One pass of the cost model over those arrays prices thousands of them.
"""

import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxcube.core.dtypes import SECTOR
from jaxcube.core.integers import FRACTAL, Ints, ceil_div, even_piece, round_up
from jaxcube.tiling._buffers import (
    ACCUMULATOR_BYTES,
    SCALE_WORD_BYTES,
    accumulator_bytes,
    block_bytes,
    l1_room,
    uses_bias_table,
)
from jaxcube.tiling._chips import CONVERTS_IN_UB
from jaxcube.tiling._cost import largest_share, turns
from jaxcube.tiling._record import SHARES
from jaxcube.tiling.planner._request import Bounds, Request

Table = dict[str, np.ndarray]

_MOST_GRIDS = 48
_MOST_CUTS = 64  # the cores of the largest real chip
# Rough times, in units of that of reading one element.
_MULTIPLY_ADDS_A_READ, _READS_A_WRITE = 85, 2
# Rows of the greatest baseM and baseN to try.
_LADDER = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 1024)
FEW_BLOCKS = np.array([(128, 256), (256, 128), (128, 128), (256, 256)]).T
MANY_BLOCKS = np.array(list(itertools.product(_LADDER, _LADDER))).T


def core_grids(request: Request) -> Table:
    """The shares, and the cores that they use, which leave the busiest core the least to do."""
    cores, extents = request.problem.cores, request.extents
    most_shares = float(cores)
    if request.problem.caller_loops:
        most_shares *= math.prod(map(ceil_div, extents, (b.high for b in request.shares)))
    cuts = np.arange(1, min(cores, _MOST_CUTS) + 1)
    cuts = np.concatenate([cuts, cores // cuts])  # with more cores, one axis may take the rest

    table: Table = {"shares": np.ones(1)}
    for name, extent, bounds in zip(SHARES, extents, request.shares, strict=True):
        even = ceil_div(extent, cuts)
        on_fractals = np.minimum(round_up(even, FRACTAL), extent)
        sizes = sorted({*bounds.clip(np.concatenate([even, on_fractals])).tolist()})
        table, size = cross(table, np.array(sizes))
        table |= {name: size, "shares": table["shares"] * ceil_div(extent, size)}
        table = select(table, table["shares"] <= most_shares)

    shares = table.pop("shares")
    table["used_core_num"] = used = np.minimum(shares, cores).astype(np.int64)
    m, n, k = (table[name].astype(float) for name in SHARES)
    one_share = k * (m + n) + m * n * (k / _MULTIPLY_ADDS_A_READ + _READS_A_WRITE)
    burden = one_share * turns(shares, used, request.problem)
    return select(table, np.argsort(burden, kind="stable")[:_MOST_GRIDS])


def with_blocks(grids: Table, request: Request, sizes: np.ndarray) -> Table:
    """Each grid with baseM and baseN near each of `sizes`, cut down to what the buffers hold."""
    problem, chip = request.problem, request.problem.platform
    bounds_m, bounds_n, bounds_k = request.bases
    copies_a, copies_b, copies_c = (copies or 1 for copies in request.copies)
    cells = chip.l0c_size // (copies_c * ACCUMULATOR_BYTES)
    tallest = chip.l0a_size // (copies_a * block_bytes(problem.a, 1, bounds_k.low))
    tallest = min(tallest, cells // bounds_n.low)
    widest = chip.l0b_size // (copies_b * block_bytes(problem.b, 1, bounds_k.low))
    if uses_bias_table(problem.bias, problem):
        widest = min(widest, chip.bt_size // ACCUMULATOR_BYTES)
    if problem.per_column_scale and chip.fixpipe_size:
        widest = min(widest, chip.fixpipe_size // SCALE_WORD_BYTES)

    table, (most_m, most_n) = cross(grids, sizes)
    m, n, _ = shares_within(table, request.extents)
    base_m = _block_size(m, np.minimum(most_m, tallest), bounds_m, problem.a.free_multiple)
    most_n = np.minimum(np.minimum(most_n, widest), cells // base_m)
    base_n = _block_size(n, most_n, bounds_n, problem.b.free_multiple)
    return distinct(table | {"base_m": base_m, "base_n": base_n}, (*SHARES, "base_m", "base_n"))


def with_base_k(table: Table, request: Request, divisor: Ints = 1) -> Table:
    """Each block at the greatest depth that L0 and L1 hold twice, over `divisor`; and its flags."""
    problem, chip = request.problem, request.problem.platform
    base_m, base_n = table["base_m"], table["base_n"]
    _, _, k = shares_within(table, request.extents)
    copies_a, copies_b, _ = (copies or 2 for copies in request.copies)
    # The bits that one step along K takes.
    a = copies_a * round_up(base_m, problem.a.free_multiple) * problem.a.bits
    b = copies_b * round_up(base_n, problem.b.free_multiple) * problem.b.bits
    most = np.minimum(8 * chip.l0a_size // a, 8 * chip.l0b_size // b)
    most = np.minimum(most, 8 * l1_room(base_n, problem) // (a + b))
    if chip.family in CONVERTS_IN_UB:  # mending takes a sector for each row; allow a quarter of UB
        most = np.minimum(most, chip.usable_ub_size // (4 * SECTOR))
    most = np.minimum(most, round_up(k, problem.k_multiple)) // divisor
    base_k = _block_size(k, most, request.bases[2])

    table = table | {"base_k": base_k}
    fits_twice = {
        "db_l0a": 2 * block_bytes(problem.a, base_m, base_k) <= chip.l0a_size,
        "db_l0b": 2 * block_bytes(problem.b, base_n, base_k) <= chip.l0b_size,
        "db_l0c": 2 * accumulator_bytes(base_m, base_n) <= chip.l0c_size,
    }
    for (flag, fits), copies in zip(fits_twice.items(), request.copies, strict=True):
        table[flag] = np.full(len(fits), copies) if copies else 1 + fits
    return table


def _block_size(share: Ints, most: Ints, bounds: Bounds, padding: int = 1) -> Ints:
    """The smallest allowed block that cuts `share` into no more pieces than one of `most` does.

    Where there is room, it is a multiple of `padding`, to which L1 would pad it anyway.
    """
    most, padded = np.minimum(most, bounds.high), math.lcm(bounds.multiple, padding)
    unit = np.where(most >= padded, padded, bounds.multiple)
    most = np.maximum(most // unit * unit, bounds.low)
    return bounds.clip(np.where(share <= most, share, round_up(even_piece(share, most), unit)))


def shares_within(table: Table, extents: Sequence[int]) -> tuple[Ints, ...]:
    return largest_share(SimpleNamespace(**table), extents)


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
