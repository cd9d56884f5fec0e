"""What a caller asks of the planner beyond the problem itself: the choices that they pin down."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.integers import FRACTAL, INT32_MAX, Ints, integer, round_up
from jaxcube.tiling._buffers import ACCUMULATOR_BYTES, block_bytes
from jaxcube.tiling._chips import OLDEST_FAMILIES
from jaxcube.tiling._problem import Operand, Problem
from jaxcube.tiling._rules import base_multiples

_MOST_IN_L1 = 2**28  # bytes; far past any chip, and safe to count in the record's int32 fields


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The multiples of `multiple` from `low` to `high`, both included."""

    low: int = 1
    high: int = INT32_MAX
    multiple: int = 1

    def __post_init__(self) -> None:
        for field, value in vars(self).items():
            object.__setattr__(self, field, integer(field, value))
        if round_up(self.low, self.multiple) > self.high:
            raise ValueError(f"no multiple of {self.multiple} is from {self.low} to {self.high}")

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    def clip(self, sizes: Ints) -> Ints:
        """The next allowed size up, or the greatest. The bounds must be allowed sizes."""
        return np.minimum(np.maximum(round_up(sizes, self.multiple), self.low), self.high)

    def aligned(self, multiple: int, name: str, rule: str) -> Self:
        """The sizes among these that are multiples of `multiple`, as `rule` demands."""
        multiple = math.lcm(self.multiple, multiple)
        low, high = round_up(self.low, multiple), self.high // multiple * multiple
        if low > high:
            asked = self.low if self.is_fixed else f"from {self.low} to {self.high}"
            raise ValueError(
                f"rule {rule}: {name} must be a multiple of {multiple}, but is asked to be {asked}"
            )
        return type(self)(low, high, multiple)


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
    copies: tuple[int | None, ...]  # buffers for A, B and C: 1, 2, or None for the planner's choice

    def __post_init__(self) -> None:
        m, n, k = map(round_up, self.widest_shares, (bounds.low for bounds in self.bases))
        for operand, free in ((self.problem.a, m), (self.problem.b, n)):
            if operand.in_l1 and (size := block_bytes(operand, free, k)) > _MOST_IN_L1:
                raise ValueError(
                    f"{operand.name} is said to be in L1, but its {free} x {k} elements take "
                    f"{size} bytes; the limit is 256 MiB"
                )

    @property
    def given_fields(self) -> dict[str, Any]:
        """The fields that the search has no say in."""
        stored = dict(zip(("m", "n", "ka", "kb"), self.stored, strict=True))
        return stored | {"is_bias": int(self.problem.bias), "share_mode": 0}

    @property
    def widest_shares(self) -> list[int]:
        """The shares that cut the product least."""
        return [int(b.clip(extent)) for b, extent in zip(self.shares, self.extents, strict=True)]


def base_bounds(problem: Problem, asked: Sequence[Size]) -> tuple[Bounds, ...]:
    return tuple(
        _as_bounds(f"base_{name[-1].lower()}", size).aligned(multiple, name, rule)
        for size, (rule, name, multiple) in zip(asked, base_multiples(problem), strict=True)
    )


def share_bounds(
    problem: Problem, extents: Sequence[int], asked: Sequence[Size], bases: Sequence[Bounds]
) -> tuple[Bounds, ...]:
    """The shares that a core may get. Rule A4 is left to `check` where the caller fixed one."""
    shares = []
    for axis, extent, size, base, multiple in zip(
        "MNK", extents, asked, bases, _cut_multiples(problem), strict=True
    ):
        name, bounds = f"singleCore{axis}", _as_bounds(f"single_{axis.lower()}", size)
        if extent <= multiple or (axis == "K" and not _may_split_k(problem)):  # it stays whole
            bounds = _as_bounds(name, bounds.aligned(1, name, "C2").clip(extent))
        elif not bounds.is_fixed:
            bounds = bounds.aligned(multiple, name, "A4")
        if axis != "K" and base.is_fixed:  # a core gets at least one fixed block
            share = min(extent, bounds.high)
            if base.low > round_up(share, FRACTAL):
                raise ValueError(
                    f"base{axis} is fixed at {base.low}, but must not exceed {name} {share} "
                    f"rounded up to {FRACTAL}"
                )
            bounds = dataclasses.replace(bounds, low=bounds.clip(min(base.low, extent)))
        shares.append(bounds)
    return tuple(shares)


def buffer_copies(double_buffer: Any) -> tuple[int | None, ...]:
    flags = double_buffer if isinstance(double_buffer, tuple | list) else (double_buffer,) * 3
    if len(flags) != 3:
        raise ValueError(f"double_buffer must be one flag, or three for A, B and C; got {flags!r}")
    return tuple(None if each is None else 1 + flag("double_buffer", each) for each in flags)


def _may_split_k(problem: Problem) -> bool:
    """Shares of K meet by atomic adds in global memory, so each must be a plain partial sum."""
    narrows = problem.out_dtype.itemsize < ACCUMULATOR_BYTES
    return bool(problem.split_k) and not (problem.bias or narrows or problem.out_in_ub)


def _cut_multiples(problem: Problem) -> tuple[int, int, int]:
    """Where the formats let one core's share end and the next begin."""

    def of(operand: Operand) -> int:
        if operand.format == "NZ":
            return operand.free_multiple
        return 2 if operand.bits == 4 and not operand.k_is_inner else 1

    m, n = of(problem.a), of(problem.b)
    # Chips without a fixpipe write whole 32-byte sectors, and would overwrite a neighbour's.
    if problem.out_format == "NZ" or problem.platform.family in OLDEST_FAMILIES:
        n = max(n, FRACTAL, problem.out_c0)
    if problem.out_format == "NZ":
        m = max(m, FRACTAL)
    return m, n, max(FRACTAL, problem.k_multiple)


def _as_bounds(name: str, size: Any) -> Bounds:
    if size is None or isinstance(size, Bounds):
        return size or Bounds()
    return Bounds(integer(name, size), size)
