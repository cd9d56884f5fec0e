"""The planner's search: core grid, then base block, then L1 tiles, keeping the best at each stage.

Candidates are rows of a table whose columns are named like the fields of a CubeTiling, so one
pass of the cost model over NumPy arrays prices thousands of them.
"""

import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from jaxcube.core.integers import Ints, ceil_div, round_up
from jaxcube.tiling._buffers import (
    ACCUMULATOR_BYTES,
    CONVERTS_IN_UB,
    SCALE_WORD_BYTES,
    block_bytes,
    buffers,
    column_bytes,
    uses_bias_table,
)
from jaxcube.tiling._cost import turns
from jaxcube.tiling._l1_tiles import FEW_RECIPES, MANY_RECIPES, Recipes, with_l1_tiles
from jaxcube.tiling._problem import FRACTAL, SECTOR
from jaxcube.tiling._request import Bounds, Request
from jaxcube.tiling._rules import k_tiles_nest
from jaxcube.tiling._score import score
from jaxcube.tiling._table import Table, cross, distinct, evenly, select

_LADDER = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 1024)
_FEW_BLOCKS = ((128, 256), (256, 128), (128, 128), (256, 256))
_MANY_BLOCKS = tuple(itertools.product(_LADDER, _LADDER))
_SHARES = ("single_core_m", "single_core_n", "single_core_k")
_BLOCKS = (*_SHARES, "base_m", "base_n")
_GRIDS_TRIED, _GRIDS_KEPT, _BLOCKS_KEPT = 48, 6, 12


def search(request: Request) -> dict[str, int] | None:
    """The fields of the best tiling found, or None if none is legal."""
    grids = _grids(request)
    if not len(grids["used_core_num"]):
        return None
    rough = _with_base_k(_with_blocks(grids, request, _FEW_BLOCKS), request, (1,))
    likeliest = select(grids, slice(_GRIDS_KEPT))  # for an L1 too small for the usual blocks
    grids = _best(rough, request, FEW_RECIPES, _SHARES, _GRIDS_KEPT) or likeliest
    blocks = _with_base_k(_with_blocks(grids, request, _MANY_BLOCKS), request, (1,))
    finalists = _best(blocks, request, FEW_RECIPES, _BLOCKS, _BLOCKS_KEPT)
    if finalists is None:
        return None
    best = _best(_with_base_k(finalists, request, (1, 2, 4)), request, MANY_RECIPES, _BLOCKS, 1)
    return {field: int(column[0]) for field, column in (best or finalists).items()}


def given_fields(request: Request) -> dict[str, int]:
    """The fields that the search has no say in."""
    stored = dict(zip(("m", "n", "ka", "kb"), request.stored, strict=True))
    return stored | {"is_bias": int(request.problem.bias), "share_mode": 0}


def _grids(request: Request) -> Table:
    """Ways to share the problem among the cores: those that give the busiest core the least."""
    cores, extents = request.problem.cores, request.extents
    most = cores
    if request.problem.caller_loops:
        most *= math.prod(ceil_div(x, b.high) for x, b in zip(extents, request.shares, strict=True))
    table: Table = {"shares": np.ones(1)}
    for name, extent, bounds in zip(_SHARES, extents, request.shares, strict=True):
        even = ceil_div(extent, np.arange(1, cores + 1))
        sizes = np.concatenate([even, np.minimum(round_up(even, FRACTAL), extent)])
        table, (size,) = cross(table, np.unique(bounds.clip(sizes))[:, None])
        table |= {name: size, "shares": table["shares"] * ceil_div(extent, size)}
        table = select(table, table["shares"] <= float(most))
    shares = table.pop("shares")
    table["used_core_num"] = used = np.minimum(shares, cores).astype(np.int64)
    m, n, k = (1.0 * table[name] for name in _SHARES)
    # Roughly the time to read a share once, multiply it and write it, in elements read.
    burden = (k * (m + n) + m * n * (k / 85 + 2)) * turns(shares, used, request.problem)
    return select(table, np.argsort(burden, kind="stable")[:_GRIDS_TRIED])


def _block_size(share: Ints, most: Ints, bounds: Bounds, padding: int) -> Ints:
    """The smallest allowed block that cuts `share` into no more pieces than one of `most` does."""
    most, padded = np.minimum(most, bounds.high), math.lcm(bounds.multiple, padding)
    unit = np.where(most >= padded, padded, bounds.multiple)
    most = np.maximum(most // unit * unit, bounds.low)
    return bounds.clip(np.where(share <= most, share, round_up(evenly(share, most), unit)))


def _with_blocks(grids: Table, request: Request, sizes: Sequence[tuple[int, int]]) -> Table:
    """Each grid with blocks near each of `sizes`, cut down to what the buffers hold."""
    problem, chip = request.problem, request.problem.platform
    bounds_m, bounds_n, bounds_k = request.bases
    table, (most_m, most_n) = cross(grids, sizes)
    copies_a, copies_b, copies_c = (2 if double else 1 for double in request.double)
    cells = chip.l0c_size // (ACCUMULATOR_BYTES * copies_c)
    tallest = min(
        cells // bounds_n.low, chip.l0a_size // block_bytes(problem.a, copies_a, bounds_k.low)
    )
    widest = chip.l0b_size // block_bytes(problem.b, copies_b, bounds_k.low)
    if uses_bias_table(problem.bias, problem):
        widest = min(widest, chip.bt_size // ACCUMULATOR_BYTES)
    if problem.per_column_scale and chip.fixpipe_size:
        widest = min(widest, chip.fixpipe_size // SCALE_WORD_BYTES)
    m, n = map(np.minimum, (table["single_core_m"], table["single_core_n"]), request.extents)
    base_m = _block_size(m, np.minimum(most_m, tallest), bounds_m, problem.a.free_multiple)
    most_n = np.minimum(np.minimum(most_n, widest), cells // base_m)
    base_n = _block_size(n, most_n, bounds_n, problem.b.free_multiple)
    return distinct(table | {"base_m": base_m, "base_n": base_n}, _BLOCKS)


def _with_base_k(table: Table, request: Request, divisors: Sequence[int]) -> Table:
    """Each block at the greatest depth that L0 and L1 hold twice, divided by each divisor."""
    problem, chip = request.problem, request.problem.platform
    table, (divisor,) = cross(table, [(divisor,) for divisor in divisors])
    m, n = table["base_m"], table["base_n"]
    a_bits = round_up(m, problem.a.free_multiple) * problem.a.bits
    b_bits = round_up(n, problem.b.free_multiple) * problem.b.bits
    copies_a, copies_b, _ = (1 if double is False else 2 for double in request.double)
    l1_room = chip.usable_l1_size - n * column_bytes(problem.bias, problem)
    most = np.minimum.reduce(
        [
            8 * chip.l0a_size // (copies_a * a_bits),
            8 * chip.l0b_size // (copies_b * b_bits),
            8 * l1_room // (copies_a * a_bits + copies_b * b_bits),
        ]
    )
    if chip.family in CONVERTS_IN_UB:  # mending ragged rows takes a sector of UB for each
        most = np.minimum(most, chip.usable_ub_size // (4 * SECTOR))
    k = np.minimum(table["single_core_k"], request.extents[2])
    most = np.minimum(most, round_up(k, problem.k_multiple)) // divisor
    table["base_k"] = base_k = _block_size(k, most, request.bases[2], 1)
    copies = {
        "db_l0a": chip.l0a_size // block_bytes(problem.a, m, base_k),
        "db_l0b": chip.l0b_size // block_bytes(problem.b, n, base_k),
        "db_l0c": chip.l0c_size // (m * n * ACCUMULATOR_BYTES),
    }
    for (flag, room), double in zip(copies.items(), request.double, strict=True):
        table[flag] = 1 + (room >= 2 if double is None else np.full(len(room), double))
    return distinct(table, (*_BLOCKS, "base_k")) if len(divisors) > 1 else table


def _best(
    table: Table, request: Request, recipes: Recipes, key: Sequence[str], count: int
) -> Table | None:
    """The `count` best legal candidates that differ in `key`, each with its best L1 tiles."""
    table = with_l1_tiles(table, request, recipes)
    t = SimpleNamespace(**table, **given_fields(request))
    problem = request.problem
    use = buffers(t, problem)
    legal = k_tiles_nest(t)
    for needed, available in use.values():
        legal &= needed <= available
    if problem.per_column_scale and not problem.b.in_l1:  # leave room for a whole tile's scales
        more_scales = (t.step_n - 1) * t.base_n * SCALE_WORD_BYTES
        legal &= use["L1"].needed + more_scales <= use["L1"].available
    if not legal.any():
        return None
    table = select(table, legal)
    scores = score(SimpleNamespace(**table, **given_fields(request)), request)
    if count == 1:
        return select(table, [np.argmin(scores)])
    return select(distinct(select(table, np.argsort(scores, kind="stable")), key), slice(count))
