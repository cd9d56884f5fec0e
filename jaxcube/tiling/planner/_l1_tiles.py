"""Ways to divide L1 between A and B, given the base block.

Either both operands stream through it along K, or one is held across all of K, so that it is read
only once, and the other gets the room that is left.

Arrays are [candidate], or [recipe, 1], so the arithmetic broadcasts to [recipe, candidate].
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxcube.core.integers import Ints, ceil_div, even_piece
from jaxcube.tiling._buffers import l1_block_bytes, l1_room
from jaxcube.tiling._problem import Operand
from jaxcube.tiling.planner._candidates import Table, shares_within
from jaxcube.tiling.planner._request import Request


class Recipes(NamedTuple):
    """A "divisor" takes that fraction of the largest tile: smaller tiles start the cube sooner."""

    streamed: np.ndarray  # the lengths of A's and B's tiles as a ratio, and a divisor
    held: np.ndarray  # buffers and divisor of the held operand, divisor of the other


def _recipes(*kinds: Iterable[tuple[int, ...]]) -> Recipes:
    return Recipes(*(np.array(list(kind)).T[:, :, None] for kind in kinds))


_ONE_STRIP = 2**30  # a divisor that leaves one row of blocks
_RATIOS = ((1, 1), (2, 1), (1, 2), (4, 1), (1, 4))
FEW_RECIPES = _recipes([(1, 1, 1), (1, 1, 2)], [(2, _ONE_STRIP, 1), (1, 1, 2)])
MANY_RECIPES = _recipes(
    [(*ratio, divisor) for ratio in _RATIOS for divisor in (1, 2, 3, 5)],
    itertools.product((2, 1), (1, 2, 4, _ONE_STRIP), (1, 2, 4, 8)),
)
_FIELDS = ("step_m", "step_ka", "depth_a1", "step_n", "step_kb", "depth_b1", "iterate_order")


class _Blocks(NamedTuple):
    """One operand's base blocks in a core's share."""

    size: np.ndarray  # bytes of L1 that one takes; at least 1
    across: np.ndarray  # how many, along the free axis
    along_k: np.ndarray
    copies: int | None  # buffers in L1, where the caller chose


class _Tile(NamedTuple):
    step: Ints
    step_k: Ints
    depth: Ints


def l1_tiles(table: Table, request: Request, recipes: Recipes) -> dict[str, np.ndarray]:
    """The steps, depths and loop order of each recipe for each candidate, legal or not."""
    problem = request.problem
    m, n, _ = shares_within(table, request.extents)
    a = _blocks(table, problem.a, table["base_m"], m, request.copies[0])
    b = _blocks(table, problem.b, table["base_n"], n, request.copies[1])
    room = l1_room(table["base_n"], problem)

    # The inner loop sweeps its operand again and again, so let that be the one L2 holds better.
    b_is_smaller = request.extents[1] < request.extents[0]
    layouts = (
        (*_streamed(a, b, room, recipes.streamed), b_is_smaller),
        (*_held(a, b, room, recipes.held), 1),
        (*_held(b, a, room, recipes.held)[::-1], 0),
    )
    parts = []
    for tile_a, tile_b, order in layouts:
        part = np.empty((len(_FIELDS), *tile_a.depth.shape), np.int64)
        columns = (
            *(_whole(a) if problem.a.in_l1 else tile_a),
            *(_whole(b) if problem.b.in_l1 else tile_b),
            order if request.order is None else request.order,
        )
        for index, column in enumerate(columns):
            part[index] = column
        parts.append(part)
    return dict(zip(_FIELDS, np.concatenate(parts, axis=1), strict=True))


def _blocks(table: Table, operand: Operand, base: Ints, share: Ints, copies: int | None) -> _Blocks:
    size = np.maximum(l1_block_bytes(operand, base, table["base_k"]), 1)
    along_k = ceil_div(table["single_core_k"], table["base_k"])
    return _Blocks(size, ceil_div(share, base), along_k, copies)


def _tile(step: Ints, step_k: Ints, copies: Ints) -> _Tile:
    return _Tile(step, step_k, step * step_k * copies)


def _whole(blocks: _Blocks) -> _Tile:
    """The tile of an operand that its owner keeps in L1."""
    return _tile(blocks.across, blocks.along_k, 1)


def _streamed(a: _Blocks, b: _Blocks, room: Ints, recipes: np.ndarray) -> tuple[_Tile, _Tile]:
    ratio_a, ratio_b, divisor = recipes
    fitting = 1 + (2 * (a.size + b.size) <= room)
    copies_a, copies_b = a.copies or fitting, b.copies or fitting
    # A unit is `ratio_a` blocks of A and `ratio_b` of B. The tiles are `length` units.
    unit = copies_a * ratio_a * a.size + copies_b * ratio_b * b.size
    units = ceil_div(a.along_k, np.maximum(ratio_a, ratio_b))
    length = even_piece(units, ceil_div(np.minimum(room // unit, units), divisor))
    return (
        _tile(1, np.minimum(length * ratio_a, a.along_k), copies_a),
        _tile(1, np.minimum(length * ratio_b, b.along_k), copies_b),
    )


def _held(held: _Blocks, other: _Blocks, room: Ints, recipes: np.ndarray) -> tuple[_Tile, _Tile]:
    preferred, divisor, other_divisor = recipes
    copies = held.copies or preferred
    strip = copies * held.along_k * held.size  # one block wide, and all of K
    strips = np.minimum((room - 2 * other.size) // strip, held.across)
    step = even_piece(held.across, ceil_div(strips, divisor))

    room = room - step * strip
    other_copies = other.copies or 1 + (2 * other.size <= room)
    blocks = np.minimum(room // (other_copies * other.size), other.across * other.along_k)
    blocks = ceil_div(blocks, other_divisor)
    other_step = even_piece(other.across, blocks // other.along_k)
    return (
        _tile(step, held.along_k, copies),
        _tile(other_step, even_piece(other.along_k, blocks), other_copies),
    )
