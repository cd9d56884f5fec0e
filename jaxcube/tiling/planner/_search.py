"""The planner's search: core grid, then base block, then L1 tiles, keeping the best at each stage.

The published timings leave open how well a kernel overlaps its units, and what part of a load's
time goes to latency. A plan that wins only under one answer is a gamble. So each candidate is
timed under the model and under cruder readings of the same timings, and the winner is the one
that is never far behind the best.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxcube.core.integers import FRACTAL, Ints
from jaxcube.tiling._buffers import SCALE_WORD_BYTES, buffers, conversion_bytes
from jaxcube.tiling._chips import CONVERTS_IN_UB
from jaxcube.tiling._cost import Cost, Floats, Work, cost, l0_is_double
from jaxcube.tiling._problem import Problem, sides
from jaxcube.tiling._record import SHARES
from jaxcube.tiling._rules import keeps_tile_rules
from jaxcube.tiling.planner._candidates import (
    FEW_BLOCKS,
    MANY_BLOCKS,
    Table,
    core_grids,
    cross,
    distinct,
    length,
    select,
    with_base_k,
    with_blocks,
)
from jaxcube.tiling.planner._l1_tiles import FEW_RECIPES, MANY_RECIPES, Recipes, l1_tiles
from jaxcube.tiling.planner._request import Request

_GRIDS_KEPT, _BLOCKS_KEPT = 6, 12
_BASE_K_DIVISORS = np.array([1, 2, 4])
# A fit with no cost for each row: 85 of the 110 bytes a cycle, and 200 cycles a transfer.
_PLAIN_EFFICIENCY, _PLAIN_LATENCY = 85 / 110, 200
_CAUTION = 6  # the power of each shortfall: the higher, the more the worst one decides
# Among near equals, prefer slack in every unit, fewer cores, two buffers in L1, and aligned cuts:
# shares on fractals, and rows of L1 tiles on 256 bytes, as the vendor's newer tiler has them.
_SLACK_WEIGHT, _CYCLES_PER_CORE = 0.05, 1
_SINGLE_BUFFER_MARGIN, _STALL_MARGIN, _RAGGED_CUT_MARGIN = 0.005, 0.1, 0.01
_RAGGED_ROW_MARGIN, _ROW_BITS = 0.01, 8 * 256


def search(request: Request) -> dict[str, int] | None:
    """The chosen fields of the best tiling found, or None if none is legal."""

    def ranked_blocks(grids: Table, sizes: np.ndarray) -> Table | None:
        blocks = with_base_k(with_blocks(grids, request, sizes), request)
        return _ranked(blocks, request, FEW_RECIPES)

    grids = core_grids(request)
    if not length(grids):
        return None
    # A small L1 may hold none of the few blocks. The grids then stay in their own order.
    if length(grids) > _GRIDS_KEPT and (rough := ranked_blocks(grids, FEW_BLOCKS)):
        grids = distinct(rough, SHARES)
    blocks = ranked_blocks(select(grids, slice(_GRIDS_KEPT)), MANY_BLOCKS)
    if blocks is None:
        return None
    finalists, divisor = cross(select(blocks, slice(_BLOCKS_KEPT)), _BASE_K_DIVISORS)
    best = _ranked(with_base_k(finalists, request, divisor), request, MANY_RECIPES) or blocks
    return {field: int(column[0]) for field, column in best.items()}


def _ranked(table: Table, request: Request, recipes: Recipes) -> Table | None:
    """The candidates that some recipe makes legal, best first, each with its best L1 tiles."""
    tiles = l1_tiles(table, request, recipes)
    t = SimpleNamespace(**request.given_fields | table | tiles)
    legal = _is_legal(t, request.problem)
    if not legal.any():
        return None
    scores = _score(t, request, legal)
    rows = np.argsort(scores.min(axis=0), kind="stable")[: legal.any(axis=0).sum()]
    return select(table, rows) | select(tiles, (scores.argmin(axis=0)[rows], rows))


def _is_legal(t: Any, problem: Problem) -> np.ndarray:
    """Tries only the rules that a candidate does not keep by its making."""
    use = buffers(t, problem)
    legal = keeps_tile_rules(t, problem)
    for needed, available in use.values():
        legal &= needed <= available
    if problem.per_column_scale and not problem.b.in_l1:  # leave room for a whole tile's scales
        more_scales = (t.step_n - 1) * t.base_n * SCALE_WORD_BYTES
        legal &= use["L1"].needed + more_scales <= use["L1"].available
    return legal


def _score(t: Any, request: Request, legal: np.ndarray) -> np.ndarray:
    """Lower is better, and infinite where not `legal`. Scores compare only within one table."""
    c = cost(t, request.problem)
    w = c.busiest
    slack = _SLACK_WEIGHT * (w.load + w.l0_load + w.cube + w.write)
    ddr = np.where(legal, c.ddr, np.inf)
    rereads = ddr - ddr.min()  # every plan pays for the rest of DDR's time alike
    extra = c.turns * slack + rereads + _CYCLES_PER_CORE * t.used_core_num
    shortfall = 0.0
    for weight, cycles in _readings(t, request.problem, c):
        time = c.turns * cycles + extra
        shortfall += weight * (time / time.min()) ** _CAUTION
    return _margin(t, request, w) * shortfall ** (1 / _CAUTION)


def _readings(t: Any, problem: Problem, c: Cost) -> list[tuple[float, Floats]]:
    """Weights, and cycles of one share. In the cruder readings the slowest unit sets the pace."""

    def paced(first: Floats, second: Floats, serial: Ints) -> Floats:
        return np.where(serial, first + second, np.maximum(first, second))

    w, (a, b) = c.busiest, sides(t, problem)
    stalls = w.a.stalls | w.b.stalls
    stream = (w.a.size + w.b.size) / (_PLAIN_EFFICIENCY * problem.platform.l2_read_rate)
    load = stream + _PLAIN_LATENCY * (w.a.transfers + w.b.transfers)
    multiply = paced(w.cube, w.l0_load, ~l0_is_double(t))
    before_write = paced(load, multiply, stalls)
    after_load = paced(multiply, w.write, t.db_l0c == 1)
    return [
        (2, c.core / c.turns),  # the model
        (1, np.maximum(paced(stream, multiply, stalls), w.write)),  # latencies and writes hide
        (1, np.maximum(before_write, w.write)),  # writes hide
        (1, before_write + w.write),  # writes never do
        (1, paced(load, after_load, stalls)),  # they do if L0C has two buffers
        (0.2, paced(load, after_load, a.one_buffer | b.one_buffer)),  # and loads if L1 has too
    ]


def _margin(t: Any, request: Request, w: Work) -> Floats:
    """The factor by which a candidate must be faster than a tidier one, to win."""
    problem = request.problem
    margin = 1 + _STALL_MARGIN * (w.a.stalls | w.b.stalls)
    for side, extent in zip(sides(t, problem), request.extents[:2], strict=True):
        _, row = side.operand.as_stored(side.step * side.base, side.step_k * t.base_k)
        _, whole_row = side.operand.as_stored(side.share, t.single_core_k)
        ragged_row = (row * side.operand.bits % _ROW_BITS != 0) & (row < whole_row)
        ragged_cut = (side.share % FRACTAL != 0) & (side.share < extent)
        margin += _SINGLE_BUFFER_MARGIN * side.one_buffer
        margin += _RAGGED_ROW_MARGIN * ragged_row + _RAGGED_CUT_MARGIN * ragged_cut
    if problem.platform.family in CONVERTS_IN_UB:  # the kernel's owner must find this much UB
        margin += conversion_bytes(t, problem) > problem.platform.usable_ub_size
    return margin
