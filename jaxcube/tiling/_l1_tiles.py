"""Ways to divide L1 between A and B, given the base block.

Either both operands stream through it along K, or one is held across all of K, so that it is read
only once, and the other gets the room that is left.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.tiling._buffers import column_bytes, l1_block_bytes
from jaxcube.tiling._request import Request
from jaxcube.tiling._table import Table, cross, evenly


class Recipes(NamedTuple):
    """A "divisor" takes that fraction of the largest tile: smaller tiles start the cube sooner."""

    streamed: list[tuple[int, ...]]  # the lengths of A's and B's tiles as a ratio, and a divisor
    held: list[tuple[int, ...]]  # buffers and divisor of the held operand, divisor of the other


_ONE_STRIP = 2**30
FEW_RECIPES = Recipes([(1, 1, 1), (1, 1, 2)], [(2, _ONE_STRIP, 1), (1, 1, 2)])
MANY_RECIPES = Recipes(
    [(*r, d) for r in ((1, 1), (2, 1), (1, 2), (4, 1), (1, 4)) for d in (1, 2, 3, 5)],
    list(itertools.product((2, 1), (1, 2, 4, _ONE_STRIP), (1, 2, 4, 8))),
)
_FIELDS = (("step_m", "step_ka", "depth_a1"), ("step_n", "step_kb", "depth_b1"))


class _Side(NamedTuple):
    """One operand in each row of a table."""

    block: np.ndarray  # bytes of L1 that a base block takes; at least 1
    blocks: np.ndarray  # along the free axis
    double: bool | None


def with_l1_tiles(table: Table, request: Request, recipes: Recipes) -> Table:
    """Each row of `table` with the steps, depths and loop order of each recipe, legal or not."""
    parts = [_streamed(table, request, recipes.streamed)]
    parts += [_held(table, request, recipes.held, side) for side in (0, 1)]
    table = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
    if request.order is not None:
        table["iterate_order"][:] = request.order
    problem = request.problem
    if problem.a.in_l1 or problem.b.in_l1:  # such an operand is there whole
        sides, k_blocks, _ = _measure(table, request)
        for fields, side, operand in zip(_FIELDS, sides, (problem.a, problem.b), strict=True):
            if operand.in_l1:
                table |= zip(fields, (side.blocks, k_blocks, side.blocks * k_blocks), strict=True)
    return table


def _measure(table: Table, request: Request) -> tuple[list[_Side], np.ndarray, np.ndarray]:
    """A and B, the blocks along K, and the bytes of L1 that the bias and scales leave."""
    problem, (m, n, _) = request.problem, request.extents
    sides = [
        _Side(
            np.maximum(l1_block_bytes(operand, table[f"base_{axis}"], table["base_k"]), 1),
            ceil_div(np.minimum(table[f"single_core_{axis}"], extent), table[f"base_{axis}"]),
            double,
        )
        for operand, axis, extent, double in zip(
            (problem.a, problem.b), "mn", (m, n), request.double, strict=False
        )
    ]
    room = problem.platform.usable_l1_size - table["base_n"] * column_bytes(problem.bias, problem)
    return sides, ceil_div(table["single_core_k"], table["base_k"]), room


def _copies(side: _Side, preferred: np.ndarray) -> np.ndarray:
    return preferred if side.double is None else np.full_like(preferred, 1 + side.double)


def _streamed(table: Table, request: Request, recipes: list[tuple[int, ...]]) -> Table:
    table, (*ratios, divisor) = cross(table, recipes)
    sides, k_blocks, room = _measure(table, request)
    preferred = 1 + (2 * (sides[0].block + sides[1].block) <= room)
    copies = [_copies(side, preferred) for side in sides]
    unit = sum(c * r * side.block for c, r, side in zip(copies, ratios, sides, strict=True))
    units = ceil_div(k_blocks, np.maximum(*ratios))
    length = evenly(units, ceil_div(np.minimum(room // unit, units), divisor))
    for fields, ratio, count in zip(_FIELDS, ratios, copies, strict=True):
        step_k = np.minimum(length * ratio, k_blocks)
        table |= zip(fields, (np.ones_like(step_k), step_k, step_k * count), strict=True)
    # The inner loop sweeps its operand again and again, so let that be the one L2 holds better.
    m, n, _ = request.extents
    table["iterate_order"] = np.full_like(length, n < m)
    return table


def _held(table: Table, request: Request, recipes: list[tuple[int, ...]], which: int) -> Table:
    table, (preferred, divisor, other_divisor) = cross(table, recipes)
    sides, k_blocks, room = _measure(table, request)
    held, other = sides[which], sides[1 - which]

    copies = _copies(held, preferred)
    strip = copies * k_blocks * held.block
    strips = np.minimum((room - 2 * other.block) // strip, held.blocks)
    step = evenly(held.blocks, ceil_div(strips, divisor))
    table |= zip(_FIELDS[which], (step, k_blocks, step * k_blocks * copies), strict=True)

    room = room - step * strip
    copies = _copies(other, 1 + (2 * other.block <= room))
    blocks = np.minimum(room // (copies * other.block), other.blocks * k_blocks)
    blocks = ceil_div(blocks, other_divisor)
    step, step_k = evenly(other.blocks, blocks // k_blocks), evenly(k_blocks, blocks)
    table |= zip(_FIELDS[1 - which], (step, step_k, step * step_k * copies), strict=True)
    table["iterate_order"] = np.full_like(step, 1 - which)
    return table
