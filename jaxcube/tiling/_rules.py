"""The legality rules of the Ascend C documentation and of the kernel's own assertions."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcube.core.errors import BufferOverflowError
from jaxcube.core.integers import Ints, ceil_div
from jaxcube.tiling._buffers import buffers, column_bytes, l1_block_bytes
from jaxcube.tiling._problem import FRACTAL, SECTOR, Problem
from jaxcube.tiling._record import C_NAMES, CubeTiling

LONGEST_PLAIN_ROW = 65535  # elements; a longer inner axis needs the kernel's intrinsicsCheck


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
    rules = (_overflows, _block_alignment, _format_alignment, _l1_tiles, _core_grid)
    return [violation for rule in rules for violation in rule(t, problem)]


def refuse(broken: Sequence[Violation], lead: str) -> None:
    """Raise for the broken rules, if any: a BufferOverflowError if one is an overflow."""
    detail = f"{lead}: " + "; ".join(map(str, broken))
    for violation in broken:
        if violation.buffer:
            raise BufferOverflowError(
                violation.buffer, violation.needed, violation.available, detail
            )
    if broken:
        raise ValueError(detail)


def out_of_range(t: CubeTiling) -> Iterator[Violation]:
    positive = (
        *("used_core_num", "m", "n", "ka", "kb", "single_core_m", "single_core_n", "single_core_k"),
        *("base_m", "base_n", "base_k", "depth_a1", "depth_b1"),
        *("step_m", "step_n", "step_ka", "step_kb"),
    )
    for field in positive:
        if (value := getattr(t, field)) < 1:
            rule = "C1" if field == "used_core_num" else "P"
            yield Violation(rule, f"{C_NAMES[field]} is {value}, but must be positive")
    flags = {"is_bias": 0, "iterate_order": 0, "share_mode": 0}
    for field, low in (flags | {"db_l0a": 1, "db_l0b": 1, "db_l0c": 1}).items():
        if (value := getattr(t, field)) not in (low, low + 1):
            yield Violation("P", f"{C_NAMES[field]} is {value}, but must be {low} or {low + 1}")


def _overflows(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    a, b = problem.a, problem.b
    columns = t.base_n * column_bytes(t.is_bias, problem)
    contents = {
        "L0A": ("B1", f"dbL0A {t.db_l0a} x baseM {t.base_m} x baseK {t.base_k} of {a.dtype}"),
        "L0B": ("B2", f"dbL0B {t.db_l0b} x baseN {t.base_n} x baseK {t.base_k} of {b.dtype}"),
        "L0C": ("B3", f"dbL0C {t.db_l0c} x baseM {t.base_m} x baseN {t.base_n} x 4 bytes"),
        "BT": ("B4", f"a bias of baseN {t.base_n} x 4 bytes"),
        "L1": (
            "B5",
            f"depthA1 {t.depth_a1} x {l1_block_bytes(a, t.base_m, t.base_k)} + "
            f"depthB1 {t.depth_b1} x {l1_block_bytes(b, t.base_n, t.base_k)} bytes a padded block"
            + f" + {columns} of bias and scales"
            * (columns > 0),
        ),
        "UB": ("B6", f"staging blocks of {t.base_m} x {t.base_n} x {t.base_k}"),
    }
    use = buffers(t, problem)
    for buffer, (rule, content) in contents.items():
        needed, available = map(int, use.get(buffer, (0, 0)))
        if needed > available:
            message = f"{content} takes {needed} bytes of {buffer}, which has {available}"
            yield Violation(rule, message, buffer, needed, available)
    if problem.bias and not t.is_bias:
        yield Violation("P", "isBias is 0, but the product has a bias")


def _multiple(rule: str, name: str, value: int, of: int, why: str = "") -> Iterator[Violation]:
    if value % of:
        yield Violation(rule, f"{name} is {value}, but must be a multiple of {of} {why}".strip())


def _block_alignment(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    yield from _multiple("A1", "baseM", t.base_m, FRACTAL)
    yield from _multiple("A1", "baseN", t.base_n, FRACTAL)
    why = f"for {problem.b.dtype}"
    if problem.k_multiple > problem.b.c0:
        why += " when A is transposed or B is not"
    yield from _multiple("A2", "baseK", t.base_k, problem.k_multiple, why)


def _format_alignment(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    for name, operand, free, share, k in (
        ("A", problem.a, ("M", t.m), ("singleCoreM", t.single_core_m), ("Ka", t.ka)),
        ("B", problem.b, ("N", t.n), ("singleCoreN", t.single_core_n), ("Kb", t.kb)),
    ):
        inner = k if operand.k_is_inner else free
        if operand.format == "NZ":
            why = f"for {operand.dtype} {name} in the NZ format"
            yield from _multiple("A4", *free, operand.free_multiple, why)
            yield from _multiple("A4", *k, operand.k_multiple, why)
            yield from _multiple("A4", *share, FRACTAL, why)
            yield from _multiple("A4", "singleCoreK", t.single_core_k, operand.c0, why)
            continue
        if operand.bits == 4:
            yield from _multiple("A3", *inner, 2, f"as the inner axis of an int4 {name}")
        checked = problem.intrinsics_check or problem.platform.family == "950"
        if inner[1] > LONGEST_PLAIN_ROW and not checked:
            yield Violation(
                "A3",
                f"{inner[0]} is {inner[1]}, but the inner axis of {name} can pass "
                f"{LONGEST_PLAIN_ROW} only with the kernel option intrinsicsCheck",
            )
    if problem.a.format == "VECTOR" and t.m != 1:
        yield Violation("A3", f"M is {t.m}, but must be 1 for A in the VECTOR format")

    row = SECTOR // problem.out_dtype.itemsize
    family = problem.platform.family
    whole_sectors = family == "310P" or (family == "910" and problem.out_in_ub)
    if problem.out_format == "NZ":
        why = f"for a result of {problem.out_dtype} in the NZ format"
        yield from _multiple("A5", "M", t.m, FRACTAL, why)
        yield from _multiple("A5", "N", t.n, max(FRACTAL, row), why)
    elif problem.out_format == "ND" and whole_sectors:
        why = f"for rows of {problem.out_dtype} to end on {SECTOR} bytes, as the {family} needs"
        yield from _multiple("A5", "N", t.n, row, why)


def k_tiles_nest(t: Any) -> Ints:
    """Whether the number of A's L1 tiles along K divides that of B's, or the reverse."""
    k_blocks = ceil_div(t.single_core_k, t.base_k)
    a, b = ceil_div(k_blocks, t.step_ka), ceil_div(k_blocks, t.step_kb)
    return (a % b == 0) | (b % a == 0)


def _l1_tiles(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    k_blocks = ceil_div(t.single_core_k, t.base_k)
    whole_tiles = problem.template == "MDL"
    for names in (("depth_a1", "step_m", "step_ka"), ("depth_b1", "step_n", "step_kb")):
        depth, step, step_k = (getattr(t, name) for name in names)
        depth_name, step_name, step_k_name = (C_NAMES[name] for name in names)
        if depth not in (step * step_k, 2 * step * step_k):
            yield Violation(
                "D1",
                f"{depth_name} is {depth}, but must be once or twice "
                f"{step_name} {step} x {step_k_name} {step_k} = {step * step_k}",
            )
        if whole_tiles and step_k < k_blocks and step > 1:
            yield Violation(
                "D2",
                f"{step_name} is {step}, but must be 1 while {step_k_name} {step_k} "
                f"spans fewer than all {k_blocks} blocks of K",
            )
    if whole_tiles and not k_tiles_nest(t):
        yield Violation(
            "D3",
            f"stepKa {t.step_ka} and stepKb {t.step_kb} cut the {k_blocks} blocks of K into "
            f"{ceil_div(k_blocks, t.step_ka)} and {ceil_div(k_blocks, t.step_kb)} tiles, "
            "but one count must divide the other",
        )


def core_grid(t: Any, extents: Sequence[int]) -> tuple[Ints, ...]:
    """Into how many shares the tiling cuts M, N and K."""
    return tuple(map(ceil_div, extents, (t.single_core_m, t.single_core_n, t.single_core_k)))


def _core_grid(t: CubeTiling, problem: Problem) -> Iterator[Violation]:
    used = t.used_core_num
    if used > problem.cores:
        vector_cores = problem.platform.vector_cores
        hint = f" (a launch from the vector cores has {vector_cores}: give that as cores)"
        yield Violation(
            "C1",
            f"usedCoreNum is {used}, but there are {problem.cores} cores"
            + hint * (problem.platform.cube_cores < used <= vector_cores),
        )
    caller_loops = used == 1 if problem.caller_loops is None else problem.caller_loops
    m, n, k = extents = problem.extents(t)
    grid = core_grid(t, extents)
    if (shares := math.prod(grid)) != used and not caller_loops:
        yield Violation(
            "C2",
            f"usedCoreNum is {used}, but shares of {t.single_core_m} x {t.single_core_n} x "
            f"{t.single_core_k} cut {m} x {n} x {k} into {' x '.join(map(str, grid))} = {shares}"
            + ", so they do not cover the result unless the caller loops"
            * (shares > used),
        )
    obstacles = {
        "split-K is not allowed": problem.split_k is False and not caller_loops,
        "every share would add the bias": t.is_bias and (used > 1 or not caller_loops),
        "the shares can be summed only in global memory": problem.out_in_ub and not caller_loops,
    }
    for obstacle, present in obstacles.items():
        if grid[2] > 1 and present:
            yield Violation("C2", f"singleCoreK {t.single_core_k} splits K {k}, but {obstacle}")
