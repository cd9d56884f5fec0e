"""How the planner ranks candidates.

The published timings leave open how well a kernel overlaps its units, and what part of a load's
time goes to latency. A plan that wins only under one answer is a gamble. So each candidate is
timed under the model and under cruder readings of the same timings, and the winner is the one
that is never far behind the best.
"""

from typing import Any

import numpy as np

from jaxcube.core.integers import FRACTAL, Ints
from jaxcube.tiling._buffers import conversion_bytes
from jaxcube.tiling._chips import CONVERTS_IN_UB
from jaxcube.tiling._cost import Cost, Floats, Work, cost, l0_is_double
from jaxcube.tiling._problem import Problem
from jaxcube.tiling._request import Request
from jaxcube.tiling._sides import sides

# A fit with no cost for each row: 85 of the 110 bytes a cycle, and 200 cycles a transfer.
_PLAIN_EFFICIENCY, _PLAIN_LATENCY = 85 / 110, 200
_CAUTION = 6  # the power of each shortfall: the higher, the more the worst one decides
# Among near equals, prefer slack in every unit, fewer cores, two buffers in L1, and aligned cuts:
# shares on fractals, and rows of L1 tiles on 256 bytes, as the vendor's newer tiler has them.
_SLACK_WEIGHT, _CYCLES_PER_CORE = 0.05, 1
_SINGLE_BUFFER_MARGIN, _STALL_MARGIN, _RAGGED_CUT_MARGIN = 0.005, 0.1, 0.01
_RAGGED_ROW_MARGIN, _ROW_BITS = 0.01, 8 * 256


def score(t: Any, request: Request, legal: np.ndarray) -> np.ndarray:
    """Lower is better, and infinite where not `legal`. Scores compare only within one table."""
    c = cost(t, request.problem, request.extents)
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
