"""The bytes that a tiling takes in each on-chip buffer.

In the formulas, `t` is a CubeTiling, or the search's candidates, whose fields are arrays.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.dtypes import SECTOR
from jaxcube.core.integers import FRACTAL, Ints, ceil_div, round_up
from jaxcube.tiling._chips import CONVERTS_IN_UB, OLDEST_FAMILIES
from jaxcube.tiling._problem import Operand, Problem, sides
from jaxcube.tiling._record import CubeTiling

ACCUMULATOR_BYTES = 4
SCALE_WORD_BYTES = 8
_UB_BANKS = 16


class BufferUse(NamedTuple):
    """Bytes of one buffer of one core."""

    needed: int
    available: int


def block_bytes(operand: Operand, base: Ints, base_k: Ints) -> Ints:
    return base * base_k * operand.bits // 8


def l1_block_bytes(operand: Operand, base: Ints, base_k: Ints) -> Ints:
    """A base block as L1 pads it; nothing for an operand that its owner keeps in L1."""
    if not operand.k_is_inner:
        base, base_k = round_up(base, operand.free_multiple), round_up(base_k, FRACTAL)
    return block_bytes(operand, base, base_k) * (not operand.in_l1)


def accumulator_bytes(base_m: Ints, base_n: Ints) -> Ints:
    return base_m * base_n * ACCUMULATOR_BYTES


def column_bytes(is_bias: int, problem: Problem) -> int:
    """Bytes of bias and scale that go with each column of the result."""
    return is_bias * problem.bias_dtype.itemsize + problem.per_column_scale * SCALE_WORD_BYTES


def l1_room(base_n: Ints, problem: Problem) -> Ints:
    """The bytes of L1 that the bias and the scales leave for A and B."""
    return problem.platform.usable_l1_size - base_n * column_bytes(problem.bias, problem)


def uses_bias_table(is_bias: int, problem: Problem) -> bool:
    return bool(is_bias) and problem.platform.family not in OLDEST_FAMILIES


def buffers(t: Any, problem: Problem) -> dict[str, BufferUse]:
    chip, a, b = problem.platform, problem.a, problem.b
    sharers = 1 + t.share_mode
    l1 = (
        t.depth_a1 * l1_block_bytes(a, t.base_m, t.base_k)
        + t.depth_b1 * l1_block_bytes(b, t.base_n, t.base_k)
        + t.base_n * column_bytes(t.is_bias, problem)
    )
    use = {
        "L1": BufferUse(l1, chip.usable_l1_size),
        "L0A": BufferUse(block_bytes(a, t.base_m, t.base_k) * t.db_l0a, chip.l0a_size // sharers),
        "L0B": BufferUse(block_bytes(b, t.base_n, t.base_k) * t.db_l0b, chip.l0b_size // sharers),
        "L0C": BufferUse(
            accumulator_bytes(t.base_m, t.base_n) * t.db_l0c, chip.l0c_size // sharers
        ),
    }
    if uses_bias_table(t.is_bias, problem):  # it holds the bias in the accumulator's type
        use["BT"] = BufferUse(t.base_n * ACCUMULATOR_BYTES, chip.bt_size)
    if chip.family in CONVERTS_IN_UB:
        use["UB"] = BufferUse(_ub_bytes(t, problem), chip.usable_ub_size)
    return use


def _ub_bytes(t: Any, problem: Problem) -> Ints:
    """The older chips mend ragged rows in UB, and the oldest pass the result through it."""
    mending = [0]
    for side in sides(t, problem):
        operand = side.operand
        if operand.format == "ND" and not operand.in_l1:
            rows, _ = operand.as_stored(side.base, t.base_k)
            _, row = operand.as_stored(side.share, t.single_core_k)
            is_ragged = (side.pitch % operand.c0 != 0) | (row % operand.c0 != 0)
            mending.append(is_ragged * rows * SECTOR)
    if problem.platform.family not in OLDEST_FAMILIES or problem.out_in_ub:
        return _largest(mending)
    ragged_result = problem.out_format == "ND" and t.n % problem.out_c0 != 0
    return _largest(mending) + _result_block_bytes(t, problem) + ragged_result * SECTOR


def conversion_bytes(t: Any, problem: Problem) -> Ints:
    """transLength: the largest piece that an older chip converts between formats at once."""
    pieces = [t.base_n * t.is_bias * problem.bias_dtype.itemsize]
    if problem.a.dtype == np.int8:
        pieces.append(t.base_n * SCALE_WORD_BYTES)
    if problem.out_format == "ND" or not problem.out_in_ub:
        pieces.append(_result_block_bytes(t, problem))
    for side in sides(t, problem):
        if side.operand.format == "ND":
            step, step_k = (side.step, side.step_k) if problem.template == "MDL" else (1, 1)
            rows, row = side.operand.as_stored(step * side.base, step_k * t.base_k)
            # Rows that would all start in one bank of UB are each padded by a fractal's width.
            row = row + FRACTAL * (ceil_div(row, FRACTAL) % _UB_BANKS == 0)
            pieces.append(block_bytes(side.operand, rows, row))
    return _largest(pieces)


def _result_block_bytes(t: Any, problem: Problem) -> Ints:
    return t.base_m * t.base_n * problem.out_dtype.itemsize


def _largest(sizes: list[Ints]) -> Ints:
    """A record's sizes stay Python integers, since an absurd one can pass NumPy's 64 bits."""
    are_plain = all(isinstance(size, int) for size in sizes)
    return functools.reduce(max if are_plain else np.maximum, sizes)


def derive(t: CubeTiling, problem: Problem) -> CubeTiling:
    """`t` with the four fields that follow from the others filled in."""
    unpadded_tiles = sum(
        side.depth * block_bytes(side.operand, side.base, t.base_k)
        for side in sides(t, problem)
        if not side.operand.in_l1
    )
    bias = t.base_n * problem.bias_dtype.itemsize if uses_bias_table(t.is_bias, problem) else 0
    old_chip = problem.platform.family in CONVERTS_IN_UB
    return dataclasses.replace(
        t,
        share_l1_size=unpadded_tiles + bias,
        share_l0c_size=accumulator_bytes(t.base_m, t.base_n),
        share_ub_size=_ub_bytes(t, problem) if old_chip else 0,
        trans_length=conversion_bytes(t, problem) if old_chip else 0,
    )
