"""What a caller asks of the planner beyond the problem itself: the choices that they pin down."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from jaxcube.core.integers import INT32_MAX, Ints, integer, round_up
from jaxcube.tiling._problem import FRACTAL, SECTOR, Operand, Problem

AXES = ("M", "N", "K")


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The multiples of `multiple` from `low` to `high`, both included."""

    low: int = 1
    high: int = INT32_MAX
    multiple: int = 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, integer(field.name, getattr(self, field.name)))

    def clip(self, sizes: Ints) -> Ints:
        """The next allowed size up, or the greatest. The bounds must be allowed sizes."""
        return np.minimum(np.maximum(round_up(sizes, self.multiple), self.low), self.high)

    def aligned(self, multiple: int, name: str, rule: str) -> Self:
        """The sizes among these that are multiples of `multiple`, as `rule` demands."""
        multiple = math.lcm(self.multiple, multiple)
        low, high = round_up(self.low, multiple), self.high // multiple * multiple
        if low > high:
            asked = self.low if self.low == self.high else f"from {self.low} to {self.high}"
            raise ValueError(
                f"rule {rule}: {name} must be a multiple of {multiple}, but is asked to be {asked}"
            )
        return dataclasses.replace(self, low=low, high=high, multiple=multiple)


Size = int | Bounds | None


@dataclasses.dataclass(frozen=True)
class Request:
    """A problem, its sizes, and the legal values that are left for each choice."""

    problem: Problem
    extents: tuple[int, ...]
    stored: tuple[int, ...]  # M, N, Ka, Kb
    shares: tuple[Bounds, ...]
    bases: tuple[Bounds, ...]
    order: int | None
    double: tuple[bool | None, ...]  # for A, B and C


def base_bounds(problem: Problem, asked: tuple[Size, ...]) -> tuple[Bounds, ...]:
    multiples, rules = (FRACTAL, FRACTAL, problem.k_multiple), ("A1", "A1", "A2")
    return tuple(
        _as_bounds(f"base_{axis.lower()}", size).aligned(multiple, f"base{axis}", rule)
        for axis, size, multiple, rule in zip(AXES, asked, multiples, rules, strict=True)
    )


def share_bounds(
    problem: Problem, extents: tuple[int, ...], asked: tuple[Size, ...], bases: tuple[Bounds, ...]
) -> tuple[Bounds, ...]:
    """The shares that a core may get. Rule A4 is left to `check` where the caller fixed one."""
    result = []
    for axis, extent, size, base, multiple in zip(
        AXES, extents, asked, bases, _cut_multiples(problem), strict=True
    ):
        name, bounds = f"singleCore{axis}", _as_bounds(f"single_{axis.lower()}", size)
        if bounds.low != bounds.high:
            whole = bounds.aligned(1, name, "C2")
            uncut = axis == "K" and not may_split_k(problem)
            if uncut or extent <= multiple:
                size = int(whole.clip(extent))
                bounds = Bounds(size, size)
            else:
                bounds = whole.aligned(multiple, name, "A4")
        if axis != "K" and base.low == base.high:  # a core gets at least one fixed block
            share = min(extent, bounds.high)
            if base.low > round_up(share, FRACTAL):
                raise ValueError(
                    f"base{axis} is fixed at {base.low}, but must not exceed {name} {share} "
                    f"rounded up to {FRACTAL}"
                )
            bounds = dataclasses.replace(bounds, low=int(bounds.clip(min(base.low, extent))))
        result.append(bounds)
    return tuple(result)


def may_split_k(problem: Problem) -> bool:
    """Shares of K meet by atomic adds in global memory, so each must be a plain partial sum."""
    return bool(problem.split_k) and not (problem.bias or problem.narrows or problem.out_in_ub)


def _cut_multiples(problem: Problem) -> tuple[int, int, int]:
    """Where the formats let one core's share end and the next begin."""

    def of(operand: Operand) -> int:
        if operand.format == "NZ":
            return operand.free_multiple
        return 2 if operand.bits == 4 and not operand.k_is_inner else 1

    m, n = of(problem.a), of(problem.b)
    # Chips without a fixpipe write whole 32-byte sectors, and would overwrite a neighbour's.
    if problem.out_format == "NZ" or problem.platform.family in ("910", "310P"):
        n = max(n, FRACTAL, SECTOR // problem.out_dtype.itemsize)
    if problem.out_format == "NZ":
        m = max(m, FRACTAL)
    return m, n, max(FRACTAL, problem.k_multiple)


def _as_bounds(name: str, size: Any) -> Bounds:
    if size is None or isinstance(size, Bounds):
        return size or Bounds()
    return Bounds(integer(name, size), size)
