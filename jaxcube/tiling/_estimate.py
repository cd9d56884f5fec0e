"""The cost of one tiling, in terms that a person can act on."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcube.tiling._check import well_formed
from jaxcube.tiling._cost import ROW_OVERHEAD, Cost, Work, cost, l0_is_double, largest_share, work
from jaxcube.tiling._platform import Chip
from jaxcube.tiling._problem import DEFAULT_CHIP, Problem
from jaxcube.tiling._record import CubeTiling, shares_of
from jaxcube.tiling._rules import core_grid

_WORTH_SAYING = 0.1  # of the time
_SHORT_ROW = 256  # bytes
_BUSY_CUBE = 0.8  # the useful part of its time


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What the model expects of one launch, leaving out the time to start the kernel.

    `unit_cycles` has the busiest core's "gm_to_l1", "l1_to_l0", "cube" and "write_out", which
    partly overlap, and the chip's "ddr"; `bottleneck` is the greatest. `bytes_moved` has the whole
    chip's "ddr", "gm_to_l1", "l1_to_l0a", "l1_to_l0b" and "l0c_to_gm". `utilization` is the useful
    part of what all the chip's cubes could do in the time. `losses` say where the time goes.

    The bytes that the cores move are exact under the MDL template. Under Norm, "gm_to_l1" is rough.
    """

    time_us: float
    cycles: int
    bottleneck: str
    unit_cycles: dict[str, int]
    bytes_moved: dict[str, int]
    utilization: float
    losses: tuple[str, ...]


def estimate(
    tiling: CubeTiling, dtype: Any = "float16", platform: Chip = DEFAULT_CHIP, **options: Any
) -> Estimate:
    """Model the whole product under `tiling`, legal or not. `options` are as for `check`.

    If there are more shares than cores, the cores take them in turn.
    """
    problem = well_formed(tiling, dtype, platform, options)
    m, n, k = problem.extents(tiling)
    c = cost(tiling, problem)
    w = c.busiest
    per_share = {"gm_to_l1": w.load, "l1_to_l0": w.l0_load, "cube": w.cube, "write_out": w.write}
    units = {unit: round(cycles * c.turns) for unit, cycles in per_share.items()}
    units["ddr"] = round(c.ddr)
    cycles = float(max(c.core, c.ddr))
    return Estimate(
        time_us=cycles / problem.platform.clock_mhz,
        cycles=round(cycles),
        bottleneck=max(units, key=units.__getitem__),
        unit_cycles=units,
        bytes_moved={"ddr": round(c.ddr_bytes)} | _bytes_of_all_cores(tiling, problem),
        utilization=m * n * k / (problem.cube_rate * problem.platform.cube_cores * cycles),
        losses=tuple(
            text
            for lost, text in sorted(_losses(tiling, problem, c), reverse=True)
            if lost > _WORTH_SAYING * cycles and c.core > c.ddr
        ),
    )


def _bytes_of_all_cores(t: CubeTiling, problem: Problem) -> dict[str, int]:
    """Along each axis all shares are alike but the last, so there are eight kinds of share."""
    extents = problem.extents(t)
    axes = [  # of pairs: a size, and how many shares have it
        ((share, count - 1), (extent - share * (count - 1), 1))
        for extent, share, count in zip(extents, shares_of(t), core_grid(t, extents), strict=True)
    ]
    kinds = np.array(list(itertools.product(*axes)))
    w = work(t, problem, tuple(kinds[..., 0].T))
    levels = {
        "gm_to_l1": w.a.size + w.b.size + w.column_bytes,
        "l1_to_l0a": w.l0a_bytes,
        "l1_to_l0b": w.l0b_bytes,
        "l0c_to_gm": w.out_bytes,
    }
    counts = kinds[..., 1].prod(axis=1, dtype=float)
    return {level: round(counts @ size) for level, size in levels.items()}


def _losses(t: CubeTiling, problem: Problem, c: Cost) -> Iterator[tuple[float, str]]:
    """Each way in which the busiest core loses time, with a rough count of the cycles lost."""
    extents = problem.extents(t)
    share = math.prod(map(float, largest_share(t, extents)))
    cubes = min(problem.cores, problem.platform.cube_cores)
    excess = c.turns * share * cubes / math.prod(extents)
    yield (
        c.core * (1 - 1 / excess),
        f"the busiest core has {excess:.2f} times an even share of the work of {cubes} cores",
    )
    for lost, text in _share_losses(t, problem, c.busiest, share):
        yield c.turns * lost, text


def _share_losses(t: CubeTiling, p: Problem, w: Work, share: float) -> Iterator[tuple[float, str]]:
    load_bound = w.load > max(w.cube, w.l0_load)
    for name, load in (("A", w.a), ("B", w.b)):
        if not load.transfers:
            continue
        yield load.cycles * load.stalls, f"{name} has one buffer in L1, so the cube waits for it"
        cycles, row = load.cycles * load_bound, load.size / load.rows
        yield (
            cycles * (1 - 1 / load.passes),
            f"each core reads its share of {name} {load.passes:.0f} times",
        )
        yield (
            cycles * ROW_OVERHEAD / (row + ROW_OVERHEAD) * (row < _SHORT_ROW),
            f"{name} is read in rows of only {row:.0f} bytes",
        )
    block = f"{t.base_m} x {t.base_n} x {t.base_k}"
    if not l0_is_double(t):
        yield min(w.cube, w.l0_load), "L0A and L0B are not both doubled, so the cube waits for them"
    elif not load_bound:
        yield w.l0_load - w.cube, f"a block of {block} takes longer to load than to multiply"
    if not load_bound:
        useful = share / p.cube_rate
        yield (
            (w.cube - useful) * (useful < _BUSY_CUBE * w.cube),
            f"padding and start-up take {1 - useful / w.cube:.0%} of the cube's time",
        )
    if t.db_l0c == 1 and w.out_blocks > 1:
        yield min(w.write, w.cube), "L0C has one buffer, so the cube waits for each write"
