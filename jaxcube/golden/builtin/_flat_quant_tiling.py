"""The tiling file of the FlatQuant kernel test, and the host's choices that go into it."""

import functools
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.devices import MAX_TOKENS, Ascend, FlatQuantPlan
from jaxcube.golden.builtin._flat_quant_op import Op, file_name
from jaxcube.golden.files._storage import Layout
from jaxcube.golden.writing._case import Input, remarks
from jaxcube.golden.writing._inputs import Inputs

# dataType, hasP2, K, M, N, iterBatch, clipRatio, dstTypeMax, invDstTypeMax, matmulTilingL,
# matmulTilingR, groupNum, groupListType: packed, and L before R, unlike the host's own struct.
_TILING = struct.Struct("<BB4q3f200s200s2q")


class _Saved(NamedTuple):
    """What a tiling file says, or else the defaults."""

    token: tuple[int, int] = (0, 0)
    has_p2: bool = True
    clip_ratio: float = 1.0
    dst_type_max: float = 0.0
    group_list_type: int = 0
    path: Path | None = None


def saved_options(supply: Inputs, dtype: np.dtype) -> _Saved:
    if (path := supply.find("tiling", file_name(dtype, "input_tiling"))) is None:
        return _Saved()
    with open(path, "rb") as file:
        record = file.read(_TILING.size)
    if len(record) < _TILING.size:
        raise ValueError(f"{path} has {len(record)} bytes, and a tiling has {_TILING.size}")
    _, has_p2, _, m, n, _, clip_ratio, dst_type_max, *_, kind = _TILING.unpack(record)
    return _Saved((m, n), bool(has_p2), clip_ratio, dst_type_max, kind, path)


@functools.lru_cache(maxsize=8)
def host_plan(chip: Ascend, op: Op, tokens: int) -> FlatQuantPlan:
    return chip.plan_flat_quant((tokens, op.m, op.n), op.dtype, mx=op.mx, buffers=False)


def remark_on_vendor_faults(chip: Ascend, op: Op, key: int) -> None:
    """Say where the vendor's own kernel cannot be expected to match the golden."""
    if key == 3 and op.m == 129:
        remarks.warning(
            "With M = 129 on %s, the vendor's own kernel computes the last row of each token "
            "wrongly. The golden holds the right values, so that kernel will fail.",
            chip.platform.soc_version,
        )
    if key == 4 and not op.has_p2:
        remarks.warning(
            "The vendor's own kernel is undefined for FP4 with no p2 under tiling key 4, that is, "
            "unless M and N are multiples of 16. The golden takes p2 to be the identity."
        )
    if key == 2 and chip.platform.cube_cores < (needed := 2 * ceil_div(op.m, 16)):
        remarks.warning(
            "Under tiling key 2 the vendor's own kernel needs %d cube cores to pad p1, and this "
            "chip has %d, so that kernel may be wrong here.",
            *(needed, chip.platform.cube_cores),
        )


def tokens_per_core(chip: Ascend, op: Op, live: int) -> int | None:
    """How many consecutive tokens each core takes, where one launch shares them out so."""
    if op.k > MAX_TOKENS:
        return None
    plan = host_plan(chip, op, live)
    return None if plan.key == 6 else plan.tokens_per_core[0]


def tiling_file(chip: Ascend, op: Op, live: int, groups: int, kind: int) -> Input:
    """One record for each launch. A split job covers the live tokens only, and passes no list."""
    tokens, listed = (op.k, (groups, kind * bool(groups))) if op.k <= MAX_TOKENS else (live, (0, 0))

    def record(launch: int) -> bytes:
        k = min(tokens - launch * MAX_TOKENS, MAX_TOKENS)
        plan = host_plan(chip, op, k)
        cubes = (cube.to_bytes() if cube else b"" for cube in (plan.left, plan.right))
        ratios = op.clip_ratio, op.dst_type_max, op.dst_type_max and 1 / np.float32(op.dst_type_max)
        return _TILING.pack(0, op.has_p2, k, op.m, op.n, plan.iter_batch, *ratios, *cubes, *listed)

    def source(start: int, stop: int) -> np.ndarray:
        launches = range(start // _TILING.size, ceil_div(stop, _TILING.size))
        raw = np.frombuffer(b"".join(map(record, launches)), np.uint8)
        return raw[start % _TILING.size :][: stop - start]

    layout = Layout(np.dtype("u1"), (ceil_div(tokens, MAX_TOKENS), _TILING.size))
    return Input(file_name(op.dtype, "input_tiling"), layout, source)
