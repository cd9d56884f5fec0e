"""The planner's search: core grid, then base block, then L1 tiles, keeping the best at each stage.

Candidates are rows of a table whose columns are named like the fields of a CubeTiling, so one
pass of the cost model over NumPy arrays prices thousands of them.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxcube.tiling._blocks import FEW_BLOCKS, MANY_BLOCKS, with_base_k, with_blocks
from jaxcube.tiling._buffers import SCALE_WORD_BYTES, buffers
from jaxcube.tiling._grids import core_grids
from jaxcube.tiling._l1_tiles import FEW_RECIPES, MANY_RECIPES, Recipes, l1_tiles
from jaxcube.tiling._problem import Problem
from jaxcube.tiling._request import Request
from jaxcube.tiling._rules import keeps_tile_rules
from jaxcube.tiling._score import score
from jaxcube.tiling._table import SHARES, Table, cross, distinct, length, select

_GRIDS_KEPT, _BLOCKS_KEPT = 6, 12
_BASE_K_DIVISORS = np.array([1, 2, 4])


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
    scores = score(t, request, legal)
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
