"""The tiling file of the FlatQuant kernel test, and the host's choices that go into it."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.golden.builtin._flat_quant_op import FlatQuant, file_name
from jaxcube.golden.declaring._tensors import In
from jaxcube.golden.writing._inputs import Made, Supply
from jaxcube.golden.writing._job import remarks
from jaxcube.tiling import CubeTiling
lazy from jaxcube.devices import MAX_TOKENS, Ascend, FlatQuantPlan

_CUBE = np.dtype([(name, "<i4") for name in CubeTiling.from_bytes(bytes(200)).to_dict()])
# The struct is packed, and has L before R, unlike the host's own.
_TILING = np.dtype(
    [
        *((name, "u1") for name in ("dataType", "hasP2")),
        *((name, "<i8") for name in ("K", "M", "N", "iterBatch")),
        *((name, "<f4") for name in ("clipRatio", "dstTypeMax", "invDstTypeMax")),
        *((name, _CUBE) for name in ("matmulTilingL", "matmulTilingR")),
        *((name, "<i8") for name in ("groupNum", "groupListType")),
    ]
)


class _Saved(NamedTuple):
    """What a tiling file says, or else the defaults."""

    token: tuple[int, int] = (0, 0)
    has_p2: bool = True
    clip_ratio: float = 1.0
    dst_type_max: float = 0.0
    group_list_type: int = 0
    path: Path | None = None


def saved_options(supply: Supply, dtype: np.dtype) -> _Saved:
    if (path := supply.find("tiling", file_name(dtype, "input_tiling"))) is None:
        return _Saved()
    with open(path, "rb") as file:
        record = file.read(_TILING.itemsize)
    if len(record) < _TILING.itemsize:
        raise ValueError(f"{path} has {len(record)} bytes, and a tiling has {_TILING.itemsize}")
    _, has_p2, _, m, n, _, clip_ratio, dst_type_max, *_, kind = np.frombuffer(
        record, _TILING
    ).item()
    return _Saved((m, n), bool(has_p2), clip_ratio, dst_type_max, kind, path)


@functools.lru_cache(maxsize=8)
def host_plan(chip: Ascend, op: FlatQuant, tokens: int) -> FlatQuantPlan:
    return chip.plan_flat_quant((tokens, op.m, op.n), op.dtype, mx=op.mx, buffers=False)


def remark_on_vendor_faults(chip: Ascend, op: FlatQuant, key: int) -> None:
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


def tokens_per_core(chip: Ascend, op: FlatQuant, live: int) -> int | None:
    """How many consecutive tokens each core takes, where one launch shares them out so."""
    if op.k > MAX_TOKENS:
        return None
    plan = host_plan(chip, op, live)
    return None if plan.key == 6 else plan.tokens_per_core[0]


def tiling_file(
    chip: Ascend, op: FlatQuant, live: int, groups: int, kind: int, basis: Path | None
) -> In:
    """One record for each launch. A split job covers the live tokens only, and passes no list."""
    tokens, listed = (op.k, (groups, kind * bool(groups))) if op.k <= MAX_TOKENS else (live, (0, 0))

    def record(launch: int) -> np.ndarray:
        k = min(tokens - launch * MAX_TOKENS, MAX_TOKENS)
        plan = host_plan(chip, op, k)
        cubes = (
            np.frombuffer(cube.to_bytes() if cube else bytes(200), _CUBE).item()
            for cube in (plan.left, plan.right)
        )
        ratios = op.clip_ratio, op.dst_type_max, op.dst_type_max and 1 / np.float32(op.dst_type_max)
        return np.array(
            [(0, op.has_p2, k, op.m, op.n, plan.iter_batch, *ratios, *cubes, *listed)], _TILING
        )

    def source(start: int, stop: int) -> np.ndarray:
        launches = range(start // _TILING.itemsize, ceil_div(stop, _TILING.itemsize))
        raw = np.concatenate([record(each) for each in launches]).view(np.uint8)
        return raw[start % _TILING.itemsize :][: stop - start]

    shape, made = (
        (ceil_div(tokens, MAX_TOKENS), _TILING.itemsize),
        Made(source, basis=basis, struct=record(0)[0]),
    )
    return In(shape, "uint8", file=file_name(op.dtype, "input_tiling"), values=made)
