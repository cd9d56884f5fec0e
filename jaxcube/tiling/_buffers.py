"""The bytes that a tiling takes in each on-chip buffer.

The formulas take a CubeTiling, or the search's table of candidates, whose fields are arrays.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.integers import Ints, ceil_div, round_up
from jaxcube.tiling._problem import FRACTAL, SECTOR, Operand, Problem
from jaxcube.tiling._record import CubeTiling

ACCUMULATOR_BYTES = 4
SCALE_WORD_BYTES = 8
_UB_BANKS = 16
_HAS_BIAS_TABLE = ("310B", "910B", "950")
CONVERTS_IN_UB = ("910", "310P", "310B")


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


def column_bytes(is_bias: int, problem: Problem) -> int:
    """Bytes of bias and scale that go with each column of the result."""
    return is_bias * problem.bias_dtype.itemsize + problem.per_column_scale * SCALE_WORD_BYTES


def uses_bias_table(is_bias: int, problem: Problem) -> bool:
    return bool(is_bias) and problem.platform.family in _HAS_BIAS_TABLE


def buffers(t: Any, problem: Problem) -> dict[str, BufferUse]:
    chip, a, b = problem.platform, problem.a, problem.b
    sharers = 1 + t.share_mode
    l1 = (
        t.depth_a1 * l1_block_bytes(a, t.base_m, t.base_k)
        + t.depth_b1 * l1_block_bytes(b, t.base_n, t.base_k)
        + t.base_n * column_bytes(t.is_bias, problem)
    )
    accumulator = t.base_m * t.base_n * ACCUMULATOR_BYTES
    use = {
        "L1": BufferUse(l1, chip.usable_l1_size),
        "L0A": BufferUse(block_bytes(a, t.base_m, t.base_k) * t.db_l0a, chip.l0a_size // sharers),
        "L0B": BufferUse(block_bytes(b, t.base_n, t.base_k) * t.db_l0b, chip.l0b_size // sharers),
        "L0C": BufferUse(accumulator * t.db_l0c, chip.l0c_size // sharers),
    }
    if uses_bias_table(t.is_bias, problem):  # it holds the bias in the accumulator's type
        use["BT"] = BufferUse(t.base_n * ACCUMULATOR_BYTES, chip.bt_size)
    if chip.family in CONVERTS_IN_UB:
        use["UB"] = BufferUse(_ub_bytes(t, problem), chip.usable_ub_size)
    return use


def _ub_bytes(t: Any, problem: Problem) -> Ints:
    """The older chips mend ragged rows in UB, and the oldest pass the result through it."""
    ragged: Ints = 0
    for operand, free, k, share, base in (
        (problem.a, t.m, t.ka, t.single_core_m, t.base_m),
        (problem.b, t.n, t.kb, t.single_core_n, t.base_n),
    ):
        if operand.format == "ND" and not operand.in_l1:
            pitch, row, rows = (
                (k, t.single_core_k, base) if operand.k_is_inner else (free, share, t.base_k)
            )
            is_ragged = (pitch % operand.c0 != 0) | (row % operand.c0 != 0)
            ragged = np.maximum(ragged, is_ragged * rows * SECTOR)
    if problem.platform.family == "310B" or problem.out_in_ub:
        return ragged
    size = problem.out_dtype.itemsize
    ragged_result = problem.out_format == "ND" and t.n * size % SECTOR != 0
    return ragged + t.base_m * t.base_n * size + ragged_result * SECTOR


def conversion_bytes(t: Any, problem: Problem) -> Ints:
    """transLength: the largest piece that an older chip converts between formats at once."""
    a, b = problem.a, problem.b
    converts_result = problem.out_format == "ND" or not problem.out_in_ub
    largest = t.base_n * max(
        t.is_bias * problem.bias_dtype.itemsize, (a.dtype == np.int8) * SCALE_WORD_BYTES
    )
    largest = np.maximum(
        largest, t.base_m * t.base_n * problem.out_dtype.itemsize * converts_result
    )
    for operand, free, step, step_k in (
        (a, t.base_m, t.step_m, t.step_ka),
        (b, t.base_n, t.step_n, t.step_kb),
    ):
        if operand.format == "ND":
            depth = t.base_k
            if problem.template == "MDL":
                free, depth = free * step, depth * step_k
            rows, row = (free, depth) if operand.k_is_inner else (depth, free)
            # Rows that would all start in one bank of UB are each padded by a fractal's width.
            row = row + FRACTAL * (ceil_div(row, FRACTAL) % _UB_BANKS == 0)
            largest = np.maximum(largest, block_bytes(operand, rows, row))
    return largest


def derive(t: CubeTiling, problem: Problem) -> CubeTiling:
    """`t` with the four fields that follow from the others filled in."""
    a, b = problem.a, problem.b
    old_chip = problem.platform.family in CONVERTS_IN_UB
    return dataclasses.replace(
        t,
        share_l1_size=t.depth_a1 * block_bytes(a, t.base_m, t.base_k) * (not a.in_l1)
        + t.depth_b1 * block_bytes(b, t.base_n, t.base_k) * (not b.in_l1)
        + uses_bias_table(t.is_bias, problem) * t.base_n * problem.bias_dtype.itemsize,
        share_l0c_size=t.base_m * t.base_n * ACCUMULATOR_BYTES,
        share_ub_size=_ub_bytes(t, problem) if old_chip else 0,
        trans_length=conversion_bytes(t, problem) if old_chip else 0,
    )
