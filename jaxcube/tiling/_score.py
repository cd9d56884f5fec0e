"""How the planner ranks candidates.

The published timings leave open how well a kernel overlaps its units, and what part of a load's
time goes to latency. A plan that wins only under one answer is a gamble. So each candidate is
timed under the model and under cruder readings of the same timings, and the winner is the one
that is never far behind the best.
"""

from typing import Any

import numpy as np

from jaxcube.tiling._buffers import CONVERTS_IN_UB, conversion_bytes
from jaxcube.tiling._cost import Cost, Floats, cost
from jaxcube.tiling._problem import FRACTAL, Problem
from jaxcube.tiling._request import Request

# A fit with no cost for each row: 85 of the 110 bytes a cycle, and 200 cycles a transfer.
_PLAIN_EFFICIENCY, _PLAIN_LATENCY = 85 / 110, 200
_WEIGHTS = np.array([2, 1, 1, 1, 1, 0.2])  # of the readings, in their order
_CAUTION = 6  # the power of each shortfall: the higher, the more the worst one decides
# Among near equals, prefer slack in every unit, fewer cores, two buffers in L1, and aligned cuts:
# shares on fractals, and rows of L1 tiles on 256 bytes, as the vendor's newer tiler has them.
_SLACK_WEIGHT, _CYCLES_PER_CORE = 0.05, 1
_SINGLE_BUFFER_MARGIN, _STALL_MARGIN, _RAGGED_CUT_MARGIN = 0.005, 0.1, 0.01
_RAGGED_ROW_MARGIN, _ROW_BITS = 0.01, 8 * 256


def score(t: Any, request: Request) -> Floats:
    """Lower is better. Scores compare only within one table."""
    problem = request.problem
    c = cost(t, problem, request.extents)
    w = c.busiest
    slack = _SLACK_WEIGHT * (w.load + w.l0_load + w.cube + w.write)
    rereads = c.ddr - c.ddr.min()  # every plan pays for the rest of DDR's time alike
    times = c.turns * (np.stack(_readings(t, problem, c)) + slack)
    times += rereads + _CYCLES_PER_CORE * t.used_core_num
    shortfalls = times / times.min(axis=1, keepdims=True)

    margin = 1 + _STALL_MARGIN * (w.a.stalls | w.b.stalls)
    margin += _SINGLE_BUFFER_MARGIN * _single_buffers(t)
    for share, extent in zip((t.single_core_m, t.single_core_n), request.extents, strict=False):
        margin += _RAGGED_CUT_MARGIN * ((share % FRACTAL != 0) & (share < extent))
    for operand, share, free, depth in (
        (problem.a, t.single_core_m, t.step_m * t.base_m, t.step_ka * t.base_k),
        (problem.b, t.single_core_n, t.step_n * t.base_n, t.step_kb * t.base_k),
    ):
        row, whole = (depth, t.single_core_k) if operand.k_is_inner else (free, share)
        margin += _RAGGED_ROW_MARGIN * ((row * operand.bits % _ROW_BITS != 0) & (row < whole))
    if problem.platform.family in CONVERTS_IN_UB:  # the kernel's owner must find this much UB
        margin += conversion_bytes(t, problem) > problem.platform.usable_ub_size
    return margin * (_WEIGHTS @ shortfalls**_CAUTION) ** (1 / _CAUTION)


def _single_buffers(t: Any) -> Floats:
    return 1.0 * (t.depth_a1 == t.step_m * t.step_ka) + (t.depth_b1 == t.step_n * t.step_kb)


def _readings(t: Any, problem: Problem, c: Cost) -> list[Floats]:
    """The cycles of one share. In the cruder readings, the slowest unit alone sets the pace."""

    def paced(first: Floats, second: Floats, serial: Floats) -> Floats:
        return np.where(serial, first + second, np.maximum(first, second))

    w = c.busiest
    stalls = w.a.stalls | w.b.stalls
    stream = (w.a.size + w.b.size) / (_PLAIN_EFFICIENCY * problem.platform.l2_read_rate)
    load = stream + _PLAIN_LATENCY * (w.a.transfers + w.b.transfers)
    multiply = paced(w.cube, w.l0_load, (t.db_l0a == 1) | (t.db_l0b == 1))
    multiply_and_write = paced(multiply, w.write, t.db_l0c == 1)
    before_write = paced(load, multiply, stalls)
    return [
        c.core / c.turns,
        np.maximum(paced(stream, multiply, stalls), w.write),  # latencies and writes are hidden
        np.maximum(before_write, w.write),  # writes are hidden
        before_write + w.write,  # writes never are
        paced(load, multiply_and_write, stalls),  # they are if L0C has two buffers
        paced(load, multiply_and_write, _single_buffers(t)),  # and loads only if L1 has two of each
    ]
