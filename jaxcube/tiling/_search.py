"""The planner's search: core grid, then base block, then L1 tiles, keeping the best at each stage.

Candidates are rows of a table whose columns are named like the fields of a CubeTiling, so one
pass of the cost model over NumPy arrays prices thousands of them.
"""

import itertools
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxcube.tiling._buffers import (
    ACCUMULATOR_BYTES,
    CONVERTS_IN_UB,
    SCALE_WORD_BYTES,
    block_bytes,
    buffers,
    conversion_bytes,
    uses_bias_table,
)
from jaxcube.tiling._cost import Floats, cost
from jaxcube.tiling._integers import Ints, ceil_div, round_up
from jaxcube.tiling._l1_tiles import FEW_RECIPES, MANY_RECIPES, Recipes, with_l1_tiles
from jaxcube.tiling._problem import FRACTAL
from jaxcube.tiling._request import Bounds, Request
from jaxcube.tiling._rules import core_grid, k_tiles_nest
from jaxcube.tiling._table import Table, cross, distinct, evenly, select

_LADDER = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 1024)
_FEW_BLOCKS = ((128, 256), (256, 128), (128, 128), (256, 256))
_MANY_BLOCKS = tuple(itertools.product(_LADDER, _LADDER))
_SHARES = ("single_core_m", "single_core_n", "single_core_k")
_BLOCKS = (*_SHARES, "base_m", "base_n")
_GRIDS_TRIED, _GRIDS_KEPT, _BLOCKS_KEPT = 48, 6, 12

# The model is only a model. So among plans that it times alike, prefer those that leave every
# unit some slack, keep two buffers in L1 and cut the matrices on fractal boundaries.
_SLACK_WEIGHT = 0.15
_SINGLE_BUFFER_MARGIN, _STALL_MARGIN, _RAGGED_CUT_MARGIN = 0.02, 0.1, 0.015


def search(request: Request) -> dict[str, int] | None:
    """The fields of the best tiling found, or None if none is legal."""
    grids = _grids(request)
    if not len(grids["used_core_num"]):
        return None
    rough = _with_base_k(_with_blocks(grids, request, _FEW_BLOCKS), request, (1,))
    grids = _best(rough, request, FEW_RECIPES, _SHARES, _GRIDS_KEPT) or grids
    blocks = _with_base_k(_with_blocks(grids, request, _MANY_BLOCKS), request, (1,))
    finalists = _best(blocks, request, FEW_RECIPES, _BLOCKS, _BLOCKS_KEPT) or blocks
    best = _best(_with_base_k(finalists, request, (1, 2, 4)), request, MANY_RECIPES, _BLOCKS, 1)
    return best and {field: int(column[0]) for field, column in best.items()}


def given_fields(request: Request) -> dict[str, int]:
    """The fields that the search has no say in."""
    stored = dict(zip(("m", "n", "ka", "kb"), request.stored, strict=True))
    return stored | {"is_bias": int(request.problem.bias), "share_mode": 0}


def _grids(request: Request) -> Table:
    """Ways to share the problem among the cores: those that give the busiest core the least."""
    cores = request.problem.cores
    counts = np.arange(1, cores + 1)
    options = []
    for extent, bounds in zip(request.extents, request.shares, strict=True):
        even = ceil_div(extent, counts)
        shares = bounds.clip(np.concatenate([even, np.minimum(round_up(even, FRACTAL), extent)]))
        options.append(np.unique(shares))
    table = dict(zip(_SHARES, (x.ravel() for x in np.meshgrid(*options)), strict=True))
    along_m, along_n, along_k = core_grid(SimpleNamespace(**table), request.extents)
    used = 1.0 * along_m * along_n * along_k
    table["used_core_num"] = np.minimum(used, cores).astype(np.int64)
    table = select(table, (used <= cores) | bool(request.problem.caller_loops))
    m, n, k = (1.0 * table[name] for name in _SHARES)
    # Roughly the cycles to multiply a share and to read it once, in units of the latter.
    burden = k * (m + n) + m * n * (k / 85 + 2)
    if request.problem.launched_from_vector_cores:
        burden *= np.minimum(table["used_core_num"], 2)
    return select(table, np.argsort(burden, kind="stable")[:_GRIDS_TRIED])


def _block_size(share: Ints, most: Ints, bounds: Bounds, padding: int) -> Ints:
    """The smallest allowed block that cuts `share` into no more pieces than one of `most` does."""
    unit = int(np.lcm(bounds.multiple, padding))
    unit = np.where(np.minimum(most, bounds.high) >= unit, unit, bounds.multiple)
    most = np.maximum(np.minimum(most, bounds.high) // unit * unit, bounds.low)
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
    most = np.minimum(
        np.minimum(
            8 * chip.l0a_size // (copies_a * a_bits), 8 * chip.l0b_size // (copies_b * b_bits)
        ),
        8 * chip.usable_l1_size // (copies_a * a_bits + copies_b * b_bits),
    )
    k = np.minimum(table["single_core_k"], request.extents[2])
    most = np.minimum(most, round_up(k, problem.k_multiple)) // divisor
    table["base_k"] = base_k = _block_size(k, most, request.bases[2], 1)
    for flag, double, size, room in zip(
        ("db_l0a", "db_l0b", "db_l0c"),
        request.double,
        (block_bytes(problem.a, m, base_k), block_bytes(problem.b, n, base_k), m * n * 4),
        (chip.l0a_size, chip.l0b_size, chip.l0c_size),
        strict=True,
    ):
        table[flag] = 1 + (2 * size <= room if double is None else np.full(len(m), double))
    return distinct(table, (*_BLOCKS, "base_k")) if len(divisors) > 1 else table


def _best(
    table: Table, request: Request, recipes: Recipes, key: Sequence[str], count: int
) -> Table | None:
    """The `count` best legal candidates that differ in `key`, each with its best L1 tiles."""
    table = with_l1_tiles(table, request, recipes)
    t = SimpleNamespace(**table, **given_fields(request))
    legal = k_tiles_nest(t)
    for needed, available in buffers(t, request.problem).values():
        legal &= needed <= available
    if not legal.any():
        return None
    table = select(table, legal)
    score = _score(SimpleNamespace(**table, **given_fields(request)), request)
    if count == 1:
        return select(table, [np.argmin(score)])
    return select(distinct(select(table, np.argsort(score, kind="stable")), key), slice(count))


def _score(t: Any, request: Request) -> Floats:
    problem = request.problem
    c = cost(t, problem, request.extents)
    w = c.busiest
    slack = c.waves * (w.load + w.l0_load + w.cube + w.write)
    # Every plan pays for DDR once, so only what a plan reads again can tell plans apart.
    cycles = c.core + _SLACK_WEIGHT * slack + (c.ddr - c.ddr.min())
    margin = 1 + _STALL_MARGIN * (w.a.stalls | w.b.stalls) + 1e-4 * t.used_core_num
    for depth, tile in ((t.depth_a1, t.step_m * t.step_ka), (t.depth_b1, t.step_n * t.step_kb)):
        margin += _SINGLE_BUFFER_MARGIN * (depth == tile)
    for share, extent in zip((t.single_core_m, t.single_core_n), request.extents, strict=False):
        margin += _RAGGED_CUT_MARGIN * ((share % FRACTAL != 0) & (share < extent))
    if problem.platform.family in CONVERTS_IN_UB:  # the kernel's owner must find this much UB
        margin += conversion_bytes(t, problem) > problem.platform.usable_ub_size
    return cycles * margin
