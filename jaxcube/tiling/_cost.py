"""The cost model: the bytes that a tiling moves and the cycles that they and the cube take.

In the formulas, `t` is a CubeTiling, or the search's candidates, whose fields are arrays.
The constants come from the vendor's timings of one 8192-cubed product on a 910B1 (the example
`matmul_high_performance` of asc-devkit, cases 0 to 5), except where a comment says otherwise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.dtypes import SECTOR
from jaxcube.core.integers import FRACTAL, Ints, ceil_div, round_up
from jaxcube.tiling._buffers import column_bytes
from jaxcube.tiling._problem import Problem, Side, sides
from jaxcube.tiling._record import shares_of
from jaxcube.tiling._rules import core_grid

Floats = Any  # a float, or an array with one for each candidate

_CUBE_LATENCY = 62  # cycles that an instruction takes beyond its multiply-adds
_L0_LATENCY = 47  # cycles to start the two L1 to L0 loads of a block
_TRANSFER_LATENCY = 160  # cycles to start a transfer from global memory
_BUS_EFFICIENCY = 0.875  # of the L2 read and write rates that a core reaches on endless rows
# A load into a single buffer starts from an idle bus, and crawls through its first bytes.
_STALLED_EFFICIENCY, _STALLED_BYTES = 0.31, 32 * 1024
# From the example `data_copy`: 128-byte rows take 1.32 times as long as 512-byte rows, as if each
# row had 64 bytes more, and rows that start off a 32-byte boundary take twice as long from DDR.
ROW_OVERHEAD, _MISALIGNED_DDR_COST = 64, 2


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


class _Cut(NamedTuple):
    """One operand's part of a share, along its free axis."""

    extent: Ints
    blocks: Ints
    tiles: Ints


def _cut(side: Side, extent: Ints) -> _Cut:
    blocks = ceil_div(extent, side.base)
    return _Cut(extent, blocks, ceil_div(blocks, side.step))


def _bus_cycles(size: Floats, rows: Floats, rate: int) -> Floats:
    return (np.maximum(size, SECTOR * rows) + ROW_OVERHEAD * rows) / (_BUS_EFFICIENCY * rate)


def _load(side: Side, own: _Cut, other: _Cut, k: Ints, k_blocks: Ints, p: Problem) -> Load:
    operand = side.operand
    # Only a tile that spans K outlives a block of the result.
    stays = side.outermost | (own.tiles == 1)
    passes = np.where(side.step_k < k_blocks, other.blocks, np.where(stays, 1.0, other.tiles))
    if p.template == "MDL":
        free_cuts, k_cuts, single = own.tiles, ceil_div(k_blocks, side.step_k), side.one_buffer
    else:  # Norm moves one block at a time, and keeps all but two of those that it has room for
        free_cuts, k_cuts, single = own.blocks, k_blocks, side.depth < 2
        kept = np.clip((side.depth - 2) / k_blocks, 0, 1) * side.outermost
        passes = passes - kept * (passes - 1)
    if operand.in_l1:
        passes = 0 * passes

    outer, inner = operand.as_stored(own.extent, k)
    outer_cuts, inner_cuts = operand.as_stored(free_cuts, k_cuts)
    if operand.format == "NZ":  # each column of fractals is one run of bytes
        rows = passes * outer_cuts * ceil_div(inner, operand.c0)
    else:
        rows = passes * outer * inner_cuts
    size = passes * own.extent * k * (operand.bits / 8)
    transfers = passes * free_cuts * k_cuts
    rate = p.platform.l2_read_rate
    cycles = _bus_cycles(size, rows, rate) + _TRANSFER_LATENCY * transfers
    stalls = single & (transfers > 1)
    crawl = np.minimum(size, _STALLED_BYTES * transfers) / (_STALLED_EFFICIENCY * rate)
    return Load(size, passes, transfers, rows, stalls, np.maximum(cycles, crawl * stalls))


def work(t: Any, p: Problem, share: Sequence[Ints], splits_k: Ints = False) -> Work:
    """One core's work on a share of m by n by k."""
    chip, (m, n, k), (side_a, side_b) = p.platform, share, sides(t, p)
    a, b, k_blocks = _cut(side_a, m), _cut(side_b, n), ceil_div(k, t.base_k)
    load_a, load_b = _load(side_a, a, b, k, k_blocks, p), _load(side_b, b, a, k, k_blocks, p)

    # Products of sizes can pass 2^63, so each starts from a float.
    rows, columns, depth = round_up(m, FRACTAL), round_up(n, FRACTAL), 1.0 * round_up(k, p.a.c0)
    l0a = depth * rows * b.blocks * (p.a.bits / 8)
    l0b = depth * columns * a.blocks * (p.b.bits / 8)
    bias_and_scales = float(column_bytes(t.is_bias, p)) * n * a.blocks
    out_blocks = 1.0 * a.blocks * b.blocks
    instructions = out_blocks * k_blocks
    out = float(p.out_dtype.itemsize) * n * m
    out_rows = columns / FRACTAL * a.blocks if p.out_format == "NZ" else 1.0 * m * b.blocks
    written = out * (1 + splits_k)  # an atomic add reads what it then writes
    return Work(
        a=load_a,
        b=load_b,
        column_bytes=bias_and_scales,
        l0a_bytes=l0a,
        l0b_bytes=l0b,
        out_bytes=out,
        instructions=instructions,
        out_blocks=out_blocks,
        load=load_a.cycles + load_b.cycles + _bus_cycles(bias_and_scales, 0, chip.l2_read_rate),
        l0_load=l0a / chip.l1_to_l0a_rate + l0b / chip.l1_to_l0b_rate + _L0_LATENCY * instructions,
        cube=depth * rows * columns / p.cube_rate + _CUBE_LATENCY * instructions,
        write=_bus_cycles(written, out_rows, chip.l2_write_rate),
    )


def l0_is_double(t: Any) -> Ints:
    """The kernel doubles L0A and L0B together or not at all."""
    return (t.db_l0a == 2) & (t.db_l0b == 2)


def _overlapped(first: Floats, second: Floats, pieces: Floats, double: Ints) -> Floats:
    """Two stages of a pipeline: with a double buffer, the shorter hides but for one piece."""
    return np.maximum(first, second) + np.minimum(first, second) / np.where(double, pieces, 1)


def _core_cycles(t: Any, w: Work) -> Floats:
    """From a core's first load to its last write."""
    l0_double = l0_is_double(t)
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
    from_vector_cores = p.cores > p.platform.cube_cores  # of which two share a cube
    cubes = ceil_div(used_cores, 2) if from_vector_cores else used_cores
    return np.ceil(shares / np.minimum(cubes, p.platform.cube_cores))


class Cost(NamedTuple):
    """A whole launch."""

    busiest: Work
    turns: Floats
    core: Floats  # cycles of the busiest core, over all its turns
    ddr_bytes: Floats
    ddr: Floats  # cycles that the chip's memory needs, whatever the cores do


def largest_share(t: Any, extents: Sequence[int]) -> tuple[Ints, ...]:
    """A record's share may exceed the product."""
    return tuple(map(np.minimum, extents, shares_of(t)))


def cost(t: Any, p: Problem) -> Cost:
    extents = p.extents(t)
    along_m, along_n, along_k = core_grid(t, extents)
    busiest = work(t, p, largest_share(t, extents), splits_k=along_k > 1)
    count = turns(1.0 * along_m * along_n * along_k, t.used_core_num, p)
    return Cost(busiest, count, count * _core_cycles(t, busiest), *_ddr(t, p, extents, busiest))


def _ddr(t: Any, p: Problem, extents: Sequence[int], w: Work) -> tuple[Floats, Floats]:
    """The bytes and the cycles of the chip's memory.

    Cores that share an operand read it in step, so DDR serves it once. The operand of the inner
    loop is swept whole again and again, and what L2 cannot hold of it comes from DDR each time.
    """
    m, n, k = extents
    moved = charged = 0.0 if p.out_in_ub else float(m * n * p.out_dtype.itemsize)
    for side, load, free in zip(sides(t, p), (w.a, w.b), (m, n), strict=True):
        operand = side.operand
        read = 0.0 if operand.in_l1 else free * k * operand.bits / 8
        if read > p.platform.l2_size:
            read += (read - p.platform.l2_size) * (load.passes - 1) * (1 - side.outermost)
        moved = moved + read
        charged = charged + read * (_MISALIGNED_DDR_COST if side.pitch % operand.c0 else 1)
    return moved, charged / (p.platform.ddr_rate * p.platform.cube_cores)
