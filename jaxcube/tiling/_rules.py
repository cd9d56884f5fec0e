"""The legality rules of the Ascend C documentation and of the kernel's own assertions."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcube.core.dtypes import SECTOR
from jaxcube.core.errors import BufferOverflowError, UnsupportedError
from jaxcube.core.integers import FRACTAL, Ints, ceil_div
from jaxcube.tiling._buffers import buffers, column_bytes, l1_block_bytes
from jaxcube.tiling._problem import Problem, Side, sides
from jaxcube.tiling._record import C_NAMES, CubeTiling, shares_of

_LONGEST_PLAIN_ROW = 65535  # elements; a longer inner axis needs the kernel's intrinsicsCheck
_POSITIVE = (
    *("used_core_num", "m", "n", "ka", "kb", "single_core_m", "single_core_n", "single_core_k"),
    *("base_m", "base_n", "base_k", "depth_a1", "depth_b1"),
    *("step_m", "step_n", "step_ka", "step_kb"),
)
_FLAGS = dict.fromkeys(("is_bias", "iterate_order", "share_mode"), (0, 1))
_FLAGS |= dict.fromkeys(("db_l0a", "db_l0b", "db_l0c"), (1, 2))
_BUFFER_RULES = {"L0A": "B1", "L0B": "B2", "L0C": "B3", "BT": "B4", "L1": "B5", "UB": "B6"}


@dataclasses.dataclass(frozen=True)
class Violation:
    """One broken rule. An overflow also gives its buffer and the bytes needed and available."""

    rule: str
    message: str
    buffer: str | None = None
    needed: int = 0
    available: int = 0

    def __str__(self) -> str:
        return f"rule {self.rule}: {self.message}"


def violations(t: CubeTiling, problem: Problem) -> list[Violation]:
    if malformed := list(out_of_range(t)):
        return malformed  # the other rules divide by these fields
    rules = (_fits_the_product, overflows, _base_block, _operands, _result, _l1_tiles, _core_grid)
    return [violation for rule in rules for violation in rule(t, problem)]


def refuse(broken: Sequence[Violation], lead: str) -> None:
    """Raise for the broken rules, if any: a BufferOverflowError if one is an overflow."""
    if not broken:
        return
    detail = f"{lead}: " + "; ".join(map(str, broken))
    for violation in broken:
        if violation.buffer:
            raise BufferOverflowError(
                violation.buffer, violation.needed, violation.available, detail
            )
    raise UnsupportedError(detail)


def out_of_range(t: CubeTiling) -> Iterator[Violation]:
    for field in _POSITIVE:
        if (value := getattr(t, field)) < 1:
            rule = "C1" if field == "used_core_num" else "P"
            yield Violation(rule, f"{C_NAMES[field]} is {value}, but must be positive")
    for field, (off, on) in _FLAGS.items():
        if (value := getattr(t, field)) not in (off, on):
            yield Violation("P", f"{C_NAMES[field]} is {value}, but must be {off} or {on}")


def _fits_the_product(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    if problem.bias and not t.is_bias:
        yield Violation("P", "isBias is 0, but the product has a bias")
    m, n, k = problem.extents(t)
    for field, extent in (("m", m), ("n", n), ("ka", k), ("kb", k)):
        if (stored := getattr(t, field)) < extent:
            yield Violation(
                "S", f"the stored {C_NAMES[field]} is {stored}, less than the product's {extent}"
            )


def overflows(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    use = buffers(t, problem)
    for buffer, rule in _BUFFER_RULES.items():
        needed, available = use.get(buffer, (0, 0))
        if needed > available:
            content = _content(buffer, t, problem)
            message = f"{content} takes {needed} bytes of {buffer}, which has {available}"
            yield Violation(rule, message, buffer, needed, available)


def _content(buffer: str, t: CubeTiling, problem: Problem) -> str:
    a, b = problem.a, problem.b
    columns = t.base_n * column_bytes(t.is_bias, problem)
    return {
        "L0A": f"dbL0A {t.db_l0a} x baseM {t.base_m} x baseK {t.base_k} of {a.dtype}",
        "L0B": f"dbL0B {t.db_l0b} x baseN {t.base_n} x baseK {t.base_k} of {b.dtype}",
        "L0C": f"dbL0C {t.db_l0c} x baseM {t.base_m} x baseN {t.base_n} x 4 bytes",
        "BT": f"a bias of baseN {t.base_n} x 4 bytes",
        "L1": f"depthA1 {t.depth_a1} x {l1_block_bytes(a, t.base_m, t.base_k)} + "
        f"depthB1 {t.depth_b1} x {l1_block_bytes(b, t.base_n, t.base_k)} bytes a padded block"
        + (f" + {columns} of bias and scales" if columns else ""),
        "UB": f"staging blocks of {t.base_m} x {t.base_n} x {t.base_k}",
    }[buffer]


def _multiple(rule: str, name: str, value: int, of: int, why: str = "") -> Iterator[Violation]:
    if value % of:
        yield Violation(rule, f"{name} is {value}, but must be a multiple of {of} {why}".strip())


def base_multiples(problem: Problem) -> tuple[tuple[str, str, int], ...]:
    """For each side of the base block: a rule, the side's name, and what must divide it."""
    return ("A1", "baseM", FRACTAL), ("A1", "baseN", FRACTAL), ("A2", "baseK", problem.k_multiple)


def _base_block(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    why = f"for {problem.b.bits}-bit inputs"
    if problem.k_multiple > problem.b.c0:
        why += " when A is transposed or B is not"
    bases = (t.base_m, t.base_n, t.base_k)
    for (rule, name, multiple), base in zip(base_multiples(problem), bases, strict=True):
        yield from _multiple(rule, name, base, multiple, why if rule == "A2" else "")


def _operands(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    long_rows_work = problem.intrinsics_check or problem.platform.family == "950"
    for side in sides(t, problem):
        operand = side.operand
        if operand.format == "NZ":
            yield from _whole_fractals(t, side)
            continue
        _, (name, row) = operand.as_stored(side.named("stored"), side.named("stored_k"))
        if operand.bits == 4:
            yield from _multiple("A3", name, row, 2, f"as the inner axis of an int4 {operand.name}")
        if row > _LONGEST_PLAIN_ROW and not long_rows_work:
            yield Violation(
                "A3",
                f"{name} is {row}, but the inner axis of {operand.name} can pass "
                f"{_LONGEST_PLAIN_ROW} only with the kernel option intrinsicsCheck",
            )
    if problem.a.format == "VECTOR" and t.m != 1:
        yield Violation("A3", f"M is {t.m}, but must be 1 for A in the VECTOR format")


def _whole_fractals(t: CubeTiling, side: Side) -> Iterator[Violation]:
    operand = side.operand
    why = f"for {operand.dtype} {operand.name} in the NZ format"
    yield from _multiple("A4", *side.named("stored"), operand.free_multiple, why)
    yield from _multiple("A4", *side.named("stored_k"), operand.k_multiple, why)
    yield from _multiple("A4", *side.named("share"), FRACTAL, why)
    yield from _multiple("A4", "singleCoreK", t.single_core_k, operand.c0, why)


def _result(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    family = problem.platform.family
    whole_sectors = family == "310P" or (family == "910" and problem.out_in_ub)
    if problem.out_format == "NZ":
        why = f"for a result of {problem.out_dtype} in the NZ format"
        yield from _multiple("A5", "M", t.m, FRACTAL, why)
        yield from _multiple("A5", "N", t.n, max(FRACTAL, problem.out_c0), why)
    elif problem.out_format == "ND" and whole_sectors:
        why = f"for rows of {problem.out_dtype} to end on {SECTOR} bytes, as the {family} needs"
        yield from _multiple("A5", "N", t.n, problem.out_c0, why)


def _blocks_are_found(side: Side) -> Ints:
    """Rule A6. The kernel reads the wrong data for a block that does not start where it looks."""
    is_aligned = side.base % side.operand.offset_multiple == 0
    return is_aligned | (side.step == 1) | (side.share <= side.base)


def _nest(a: Ints, b: Ints) -> Ints:
    return (a % b == 0) | (b % a == 0)


def _k_tiles_nest(t: Any, k: Ints) -> Ints:
    """Rule D3, for a share of length `k`. One loop over K reloads the tiles of both operands."""
    k_blocks = ceil_div(k, t.base_k)
    a, b = ceil_div(k_blocks, t.step_ka), ceil_div(k_blocks, t.step_kb)
    return (a == 1) | (b == 1) | (_nest(a, b) & _nest(t.step_ka, t.step_kb))


def _last_share_of_k(t: Any, problem: Problem) -> Ints:
    """The kernel counts its tiles again for a share that the end of K cuts short."""
    return (problem.extents(t)[2] - 1) % t.single_core_k + 1


def keeps_tile_rules(t: Any, problem: Problem) -> Ints:
    """Rules A6 and D3 for the search's candidates, whose fields are arrays.

    D3 is applied under either template, so that a plan suits both.
    """
    legal = _k_tiles_nest(t, t.single_core_k)
    if np.any((last := _last_share_of_k(t, problem)) != t.single_core_k):
        legal &= _k_tiles_nest(t, last)
    for side in sides(t, problem):
        if side.operand.offset_multiple > FRACTAL:
            legal &= _blocks_are_found(side)
    return legal


def _l1_tiles(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    k_blocks = ceil_div(t.single_core_k, t.base_k)
    whole_tiles = problem.template == "MDL"
    for side in sides(t, problem):
        depth, step, step_k = (side.named(part)[0] for part in ("depth", "step", "step_k"))
        if side.base % FRACTAL == 0 and not _blocks_are_found(side):
            why = f"for {side.operand.dtype} when {step} is {side.step}"
            yield from _multiple("A6", *side.named("base"), side.operand.offset_multiple, why)
        if side.depth not in (side.tile, 2 * side.tile):
            yield Violation(
                "D1",
                f"{depth} is {side.depth}, but must be once or twice "
                f"{step} {side.step} x {step_k} {side.step_k} = {side.tile}",
            )
        if whole_tiles and side.step_k < k_blocks and side.step > 1:
            yield Violation(
                "D2",
                f"{step} is {side.step}, but must be 1 while {step_k} {side.step_k} "
                f"spans fewer than all {k_blocks} blocks of K",
            )
    for k in (t.single_core_k, _last_share_of_k(t, problem)):
        if whole_tiles and not _k_tiles_nest(t, k):
            a, b = (ceil_div(k, step * t.base_k) for step in (t.step_ka, t.step_kb))
            culprit = "step" if _nest(a, b) else "count"
            yield Violation(
                "D3",
                f"stepKa {t.step_ka} and stepKb {t.step_kb} cut a share of {k} along K into {a} "
                f"and {b} tiles, but one {culprit} must divide the other",
            )
            break


def core_grid(t: Any, extents: Sequence[int]) -> tuple[Ints, ...]:
    """Into how many shares the tiling cuts M, N and K."""
    return tuple(map(ceil_div, extents, shares_of(t)))


def _core_grid(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    used = t.used_core_num
    if used > problem.cores:
        vector_cores = problem.platform.vector_cores
        hint = f" (a launch from the vector cores has {vector_cores}: give that as cores)"
        yield Violation(
            "C1",
            f"usedCoreNum is {used}, but there are {problem.cores} cores"
            + (hint if problem.platform.cube_cores < used <= vector_cores else ""),
        )
    caller_loops = used == 1 if problem.caller_loops is None else problem.caller_loops
    m, n, k = extents = problem.extents(t)
    grid = core_grid(t, extents)
    if (shares := math.prod(grid)) != used and not caller_loops:
        gap = ", so they do not cover the result unless the caller loops"
        yield Violation(
            "C2",
            f"usedCoreNum is {used}, but shares of {t.single_core_m} x {t.single_core_n} x "
            f"{t.single_core_k} cut {m} x {n} x {k} into {' x '.join(map(str, grid))} = {shares}"
            + (gap if shares > used else ""),
        )
    obstacles = {
        "split-K is not allowed": problem.split_k is False and not caller_loops,
        "every share would add the bias": t.is_bias and (used > 1 or not caller_loops),
        "the shares can be summed only in global memory": problem.out_in_ub and not caller_loops,
    }
    for obstacle, present in obstacles.items():
        if grid[2] > 1 and present:
            yield Violation("C2", f"singleCoreK {t.single_core_k} splits K {k}, but {obstacle}")
