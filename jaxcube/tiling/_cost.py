"""The cost model: the bytes that a tiling moves and the cycles that they and the cube take.

The formulas take a CubeTiling, or the search's table of candidates, whose fields are arrays.
The constants come from the vendor's timings of one 8192-cubed product on a 910B1 (the example
`matmul_high_performance` of asc-devkit, cases 0 to 5), except where a comment says otherwise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.integers import Ints, ceil_div, round_up
from jaxcube.tiling._buffers import column_bytes
from jaxcube.tiling._problem import FRACTAL, SECTOR, Operand, Problem
from jaxcube.tiling._rules import core_grid

Floats = Any  # a float, or an array with one for each candidate

CUBE_LATENCY = 62  # cycles that an instruction takes beyond its multiply-adds
L0_LATENCY = 47  # cycles to start the two L1 to L0 loads of a block
TRANSFER_LATENCY = 160  # cycles to start a transfer from global memory
BUS_EFFICIENCY = 0.875  # of the L2 read and write rates that a core reaches on endless rows
# A load into a single buffer starts from an idle bus, and crawls through its first bytes.
STALLED_EFFICIENCY, STALLED_BYTES = 0.31, 32 * 1024
# From the example `data_copy`: 128-byte rows take 1.32 times as long as 512-byte rows, as if each
# row had 64 bytes more, and rows that start off a 32-byte boundary take twice as long from DDR.
ROW_OVERHEAD, MISALIGNED_DDR_COST = 64, 2


class Load(NamedTuple):
    """How one core brings one operand from global memory into L1."""

    size: Floats  # bytes, over all passes
    passes: Floats
    transfers: Floats
    rows: Floats
    stalls: Ints  # whether the core waits for each transfer, having no second buffer to work from
    cycles: Floats


class Work(NamedTuple):
    """What one core does for one share. Times are cycles."""

    a: Load
    b: Load
    column_bytes: Floats
    l0a_bytes: Floats
    l0b_bytes: Floats
    out_bytes: Floats
    instructions: Floats
    out_blocks: Floats
    load: Floats
    l0_load: Floats
    cube: Floats
    write: Floats


class _Side(NamedTuple):
    """The fields of a tiling that concern one operand, along its free axis."""

    operand: Operand
    extent: Ints
    step: Ints
    step_k: Ints
    depth: Ints
    outermost: Ints  # whether the loop over its tiles is the outer one
    blocks: Ints
    tiles: Ints


def _side(
    operand: Operand, extent: Ints, base: Ints, step: Ints, step_k: Ints, depth: Ints, outer: Ints
) -> _Side:
    blocks = ceil_div(extent, base)
    return _Side(operand, extent, step, step_k, depth, outer, blocks, ceil_div(blocks, step))


def _bus_cycles(size: Floats, rows: Floats, rate: int) -> Floats:
    return (np.maximum(size, SECTOR * rows) + ROW_OVERHEAD * rows) / (BUS_EFFICIENCY * rate)


def _load(own: _Side, other: _Side, k: Ints, k_blocks: Ints, p: Problem) -> Load:
    # Only a tile that spans K outlives a block of the result.
    stays = own.outermost | (own.tiles == 1)
    passes = np.where(own.step_k < k_blocks, other.blocks, np.where(stays, 1.0, other.tiles))
    if p.template == "MDL":
        free_cuts, k_cuts = own.tiles, ceil_div(k_blocks, own.step_k)
        single = own.depth < 2 * own.step * own.step_k
    else:  # Norm moves one block at a time, and keeps all but two of those that it has room for
        free_cuts, k_cuts, single = own.blocks, k_blocks, own.depth < 2
        kept = np.clip((own.depth - 2) / k_blocks, 0, 1) * own.outermost
        passes = passes - kept * (passes - 1)
    passes = passes * (not own.operand.in_l1)

    outer, inner, outer_cuts, inner_cuts = (own.extent, k, free_cuts, k_cuts)
    if not own.operand.k_is_inner:
        outer, inner, outer_cuts, inner_cuts = (inner, outer, inner_cuts, outer_cuts)
    if own.operand.format == "NZ":  # each column of fractals is one run of bytes
        rows = passes * outer_cuts * ceil_div(inner, own.operand.c0)
    else:
        rows = passes * outer * inner_cuts
    size = passes * own.extent * k * (own.operand.bits / 8)
    transfers = passes * free_cuts * k_cuts
    rate = p.platform.l2_read_rate
    cycles = _bus_cycles(size, rows, rate) + TRANSFER_LATENCY * transfers
    stalls = single & (transfers > 1)
    crawl = np.minimum(size, STALLED_BYTES * transfers) / (STALLED_EFFICIENCY * rate)
    return Load(size, passes, transfers, rows, stalls, np.maximum(cycles, crawl * stalls))


def work(t: Any, p: Problem, m: Ints, n: Ints, k: Ints, splits_k: Ints) -> Work:
    """One core's work on a share of m by n by k."""
    chip = p.platform
    a = _side(p.a, m, t.base_m, t.step_m, t.step_ka, t.depth_a1, t.iterate_order == 1)
    b = _side(p.b, n, t.base_n, t.step_n, t.step_kb, t.depth_b1, t.iterate_order == 0)
    k_blocks = ceil_div(k, t.base_k)
    load_a, load_b = _load(a, b, k, k_blocks, p), _load(b, a, k, k_blocks, p)
    columns = a.blocks * (n * float(column_bytes(t.is_bias, p)))

    rows, cols, depth = round_up(m, FRACTAL), round_up(n, FRACTAL), 1.0 * round_up(k, p.a.c0)
    l0a, l0b = depth * rows * b.blocks * (p.a.bits / 8), depth * cols * a.blocks * (p.b.bits / 8)
    out_blocks = 1.0 * a.blocks * b.blocks
    instructions = out_blocks * k_blocks
    out = m * (n * float(p.out_dtype.itemsize))
    out_rows = a.blocks * (cols / FRACTAL) if p.out_format == "NZ" else 1.0 * m * b.blocks
    written = out * (1 + splits_k)  # an atomic add reads what it then writes
    return Work(
        *(load_a, load_b, columns, l0a, l0b, out, instructions, out_blocks),
        load=load_a.cycles + load_b.cycles + _bus_cycles(columns, 0, chip.l2_read_rate),
        l0_load=l0a / chip.l1_to_l0a_rate + l0b / chip.l1_to_l0b_rate + L0_LATENCY * instructions,
        cube=depth * rows * cols / p.cube_rate + CUBE_LATENCY * instructions,
        write=_bus_cycles(written, out_rows, chip.l2_write_rate),
    )


def _overlapped(first: Floats, second: Floats, pieces: Floats, double: Ints) -> Floats:
    """Two stages of a pipeline: with a double buffer, the shorter hides but for one piece."""
    return np.maximum(first, second) + np.minimum(first, second) / np.where(double, pieces, 1)


def core_cycles(t: Any, w: Work) -> Floats:
    """From a core's first load to its last write."""
    l0_double = (t.db_l0a == 2) & (t.db_l0b == 2)
    multiply = _overlapped(w.l0_load, w.cube, w.instructions, l0_double)
    # The cube waits for an operand's first tile, or for all of them if L1 has a single buffer.
    waits = sum(x.cycles / np.where(x.stalls, 1, np.maximum(x.transfers, 1)) for x in (w.a, w.b))
    # Even then, the block that is already in L0 is multiplied during the wait.
    stalls = np.maximum(w.a.transfers * w.a.stalls, w.b.transfers * w.b.stalls)
    hidden = np.minimum(stalls / w.instructions, 1) * w.cube * l0_double
    busy = np.maximum(multiply - np.minimum(hidden, waits), w.l0_load)
    compute_bound = waits + _overlapped(busy, w.write, w.out_blocks, t.db_l0c == 2)
    last_tile = multiply / np.maximum(np.maximum(w.a.transfers, w.b.transfers), 1)
    return np.maximum(compute_bound, w.load + last_tile + w.write / w.out_blocks)


def turns(shares: Floats, used_cores: Ints, p: Problem) -> Floats:
    """How many of the shares the busiest cube computes, one after another."""
    cubes = ceil_div(used_cores, 2) if p.launched_from_vector_cores else used_cores
    return np.ceil(shares / np.minimum(cubes, p.platform.cube_cores))


class Cost(NamedTuple):
    """A whole launch."""

    busiest: Work
    turns: Floats
    core: Floats  # cycles of the busiest core, over all its turns
    ddr_bytes: Floats
    ddr: Floats  # cycles that the chip's memory needs, whatever the cores do


def cost(t: Any, p: Problem, extents: Sequence[int]) -> Cost:
    m, n, k = extents
    grid = core_grid(t, extents)
    share_m, share_n, share_k = map(
        np.minimum, extents, (t.single_core_m, t.single_core_n, t.single_core_k)
    )
    busiest = work(t, p, share_m, share_n, share_k, grid[2] > 1)
    count = turns(1.0 * grid[0] * grid[1] * grid[2], t.used_core_num, p)

    # Cores that share an operand read it in step, so DDR serves it once. The operand of the inner
    # loop is swept whole again and again, and what L2 cannot hold of it comes from DDR each time.
    ddr_bytes = weighed = float(m * n * p.out_dtype.itemsize * (not p.out_in_ub))
    for operand, load, free, pitch, swept in (
        (p.a, busiest.a, m, t.ka if p.a.k_is_inner else t.m, t.iterate_order == 0),
        (p.b, busiest.b, n, t.kb if p.b.k_is_inner else t.n, t.iterate_order == 1),
    ):
        size = free * k * operand.bits / 8 * (not operand.in_l1)
        read = size + max(size - p.platform.l2_size, 0) * (load.passes - 1) * swept
        ddr_bytes = ddr_bytes + read
        weighed = weighed + read * (MISALIGNED_DDR_COST if pitch % operand.c0 else 1)
    ddr = weighed / (p.platform.ddr_rate * p.platform.cube_cores)
    return Cost(busiest, count, count * core_cycles(t, busiest), ddr_bytes, ddr)
