"""Questions about a tiling that already exists. Each takes the problem options of `plan`."""

from typing import Any

from jaxcube.tiling._buffers import BufferUse, buffers, derive
from jaxcube.tiling._platform import Chip
from jaxcube.tiling._problem import DEFAULT_CHIP, Problem, describe
from jaxcube.tiling._record import CubeTiling, as_record
from jaxcube.tiling._rules import Violation, out_of_range, refuse, violations


def check(
    tiling: CubeTiling, dtype: Any = "float16", platform: Chip = DEFAULT_CHIP, **options: Any
) -> list[Violation]:
    """Every rule that `tiling` breaks, with its numbers. An empty list means that it is legal.

    `options` describe the problem as for `plan`. Here `shape=(m, n, k)` gives the product's size
    where it is less than the stored one, and the record decides what is left out: it has a bias
    if isBias is 1, it may split K, and the caller loops over the shares if it uses one core.
    With `caller_loops=False`, even a single core's share must cover the result.
    """
    return violations(as_record(tiling), describe(dtype, platform, **options))


def require_legal(
    tiling: CubeTiling, dtype: Any = "float16", platform: Chip = DEFAULT_CHIP, **options: Any
) -> None:
    """Raise what `check` finds: a BufferOverflowError for an overflow, or else a ValueError."""
    refuse(check(tiling, dtype, platform, **options), "the tiling is illegal")


def buffer_use(
    tiling: CubeTiling, dtype: Any = "float16", platform: Chip = DEFAULT_CHIP, **options: Any
) -> dict[str, BufferUse]:
    """Bytes needed and available in L1, L0A, L0B and L0C, and in BT and UB where they are used."""
    return buffers(tiling, well_formed(tiling, dtype, platform, options))


def with_derived_sizes(
    tiling: CubeTiling, dtype: Any = "float16", platform: Chip = DEFAULT_CHIP, **options: Any
) -> CubeTiling:
    """`tiling` with shareL1Size, shareL0CSize, shareUbSize and transLength worked out afresh."""
    return derive(tiling, well_formed(tiling, dtype, platform, options))


def well_formed(tiling: CubeTiling, dtype: Any, platform: Any, options: dict[str, Any]) -> Problem:
    """The problem, provided that the record's fields are fit to compute with, legal or not."""
    refuse(list(out_of_range(as_record(tiling))), "the tiling is malformed")
    return describe(dtype, platform, **options)
