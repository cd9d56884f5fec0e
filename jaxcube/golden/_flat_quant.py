"""The files of the FlatQuant kernel test (hicann/ops-nn, quant/flat_quant/tests/ut/op_kernel)."""

import dataclasses
import functools
import math
import struct
from typing import Any, NamedTuple, Unpack

import jax
import ml_dtypes
import numpy as np

from jaxcube import ops
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import ceil_div
from jaxcube.devices import Ascend, FlatQuantPlan, Xla
from jaxcube.devices._flat_quant_host import Host
from jaxcube.golden._arguments import (
    Bounds,
    Shape,
    parse_bounds,
    parse_integers,
    parse_shape,
    whole,
)
from jaxcube.golden._case import (
    Case,
    Chip,
    Files,
    Input,
    choose_chip,
    constant,
    even_step,
    padded,
)
from jaxcube.golden._edges import by_row
from jaxcube.golden._inputs import Inputs
from jaxcube.golden._manifest import Manifest, Output
from jaxcube.golden._random import choice, uniform
from jaxcube.golden._storage import Layout
from jaxcube.golden._write import Folder, WriteOptions, write
from jaxcube.ops._groups import tokens_to_process

_LAUNCH_TOKENS = 262144
_INT4, _FP4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.float4_e2m1fn)
_SCALE_RTOL = {"float16": 2**-8, "bfloat16": 2**-6}
# dataType, hasP2, K, M, N, iterBatch, clipRatio, dstTypeMax, invDstTypeMax, matmulTilingL,
# matmulTilingR, groupNum, groupListType: packed, and L before R, unlike the host's own struct.
_TILING = struct.Struct("<BB4q3f200s200s2q")


def flat_quant(
    folder: Folder,
    *,
    shape: Shape | None = None,
    dtype: Any = "float16",
    out_dtype: Any = "int4",
    clip_ratio: float | None = None,
    group_list: Any = None,
    group_list_type: int | None = None,
    dst_type_max: float | None = None,
    no_p2: bool = False,
    range: Bounds | None = None,
    seed: int = 0,
    data: str = "random",
    inputs: Folder | None = None,
    soc: Chip = None,
    **how: Unpack[WriteOptions],
) -> Manifest:
    """Write x, both factors, the tiling struct, and the golden scales and codes.

    `shape` is (K, M, N), with any number K of tokens; an `x.npy` among `inputs` gives it too.
    `out_dtype` is "int4", which takes `clip_ratio` and `group_list`, or "fp4", which takes
    `dst_type_max` and `no_p2`. See `jaxcube.flat_quant` and `jaxcube.flat_quant_mx` for those.
    A tiling file among `inputs` gives the shape and the options that are left out.
    """
    supply, dtype = Inputs.of(seed, data, inputs, range), parse_dtype(dtype)
    if shape is None and (shape := supply.shape_of("x", _path(dtype, "input_x"), dtype)) is None:
        raise ValueError("shape is needed: K,M,N for K tokens of M by N, as in 4,16,16")
    saved = _saved_options(supply, dtype)
    if isinstance(shape, tuple) and len(shape) == 1 and supply.folder:  # the size of a raw file
        if not math.prod(saved.token):
            raise ValueError("shape is needed, as K,M,N: a raw x does not tell it")
        shape = (ceil_div(shape[0], math.prod(saved.token)), *saved.token)
    clip_ratio = saved.clip_ratio if clip_ratio is None else clip_ratio
    dst_type_max = saved.dst_type_max if dst_type_max is None else dst_type_max
    if group_list_type is None:
        group_list_type = saved.group_list_type if group_list is None else 0
    if len(sizes := parse_shape(shape)) != 3:
        raise ValueError(f"shape must be K,M,N for K tokens of M by N; got {shape!r}")
    codes = parse_dtype(out_dtype, "out_dtype")
    k, m, n = sizes
    op = _Op(
        k, m, n, dtype, codes, float(clip_ratio), float(dst_type_max), saved.has_p2 and not no_p2
    )
    kind = whole("group_list_type", group_list_type, 0, 2)
    groups = _group_list(supply, op, group_list, kind)
    bounds = parse_bounds("range", range)

    def build(chunk_size: int) -> Case:
        most = min(chunk_size // (op.m * op.n * dtype.itemsize), _LAUNCH_TOKENS)
        piece = even_step(op.k, most)
        chip = choose_chip(
            soc, functools.partial(op.check, tokens=piece), ("910B2", "950")[op.mx :]
        )
        device = Xla(like=chip)
        live = op.k
        if groups is not None:
            listed = groups.source(0, groups.layout.size).reshape(groups.layout.shape)
            live = min(int(tokens_to_process(listed, kind, op.k, device)), op.k)
        operands = _operands(supply, op, bounds)
        scales, values = op.goldens

        def step(files: Files, number: int) -> None:
            start, stop = number * piece, min((number + 1) * piece, live)
            x = files[operands[0].path].read(start * op.m * op.n, stop * op.m * op.n)
            x = padded(x.reshape(-1, op.m, op.n), (piece, op.m, op.n))
            factors = [files[each.path].read_all() for each in operands[1:]]
            for path, result in zip((values, scales), op.run(device, x, *factors), strict=True):
                rows = np.asarray(result)
                files[path].write(start * rows[0].size, rows[: stop - start])

        plan = _plan(chip, op, min(op.k if op.k <= _LAUNCH_TOKENS else live, _LAUNCH_TOKENS))
        tiling = _tiling(chip, op, live, 0 if groups is None else groups.layout.shape[0], kind)
        options = (
            op.options | {"range": bounds} | supply.options | {"soc": chip.platform.soc_version}
        )
        if groups is not None:
            options |= {"group_list": tuple(listed.reshape(-1).tolist()), "group_list_type": kind}
        return Case(
            "flat-quant",
            options,
            [*operands, *([] if groups is None else [groups]), tiling],
            op.goldens,
            op.outputs(_tokens_per_core(chip, op, live)),
            steps=ceil_div(live, piece),
            step=step,
            launch={
                "launches": tiling.layout.shape[0],
                "tiling_key": plan.key,
                "block_dim": plan.block_dim,
                "workspace": plan.workspace,
            },
        )

    return write(build, folder, **how)


def _path(dtype: np.dtype, what: str) -> str:
    return f"{dtype.name}_{what}_flat_quant.bin"


class _Saved(NamedTuple):
    """What a tiling file says, or else the defaults."""

    token: tuple[int, int] = (0, 0)
    has_p2: bool = True
    clip_ratio: float = 1.0
    dst_type_max: float = 0.0
    group_list_type: int = 0


def _saved_options(supply: Inputs, dtype: np.dtype) -> _Saved:
    if (path := supply.find("tiling", _path(dtype, "input_tiling"))) is None:
        return _Saved()
    with open(path, "rb") as file:
        record = file.read(_TILING.size)
    if len(record) < _TILING.size:
        raise ValueError(f"{path} has {len(record)} bytes, and a tiling has {_TILING.size}")
    _, has_p2, _, m, n, _, clip_ratio, dst_type_max, *_, kind = _TILING.unpack(record)
    return _Saved((m, n), bool(has_p2), clip_ratio, dst_type_max, kind)


@dataclasses.dataclass(frozen=True)
class _Op:
    k: int
    m: int
    n: int
    dtype: np.dtype
    codes: np.dtype
    clip_ratio: float
    dst_type_max: float
    has_p2: bool

    def __post_init__(self) -> None:
        if self.codes not in (_INT4, _FP4):
            raise ValueError(f"out_dtype must be int4 or fp4, got {self.codes}")
        if self.mx and self.clip_ratio != 1:
            raise ValueError(
                f"clip_ratio has no effect on fp4, so leave it out; got {self.clip_ratio}"
            )
        if not self.mx and (self.dst_type_max or not self.has_p2):
            raise ValueError("dst_type_max and no_p2 need out_dtype fp4, not int4")

    @property
    def mx(self) -> bool:
        return self.codes == _FP4

    @property
    def options(self) -> dict[str, Any]:
        own = {"clip_ratio": self.clip_ratio}
        if self.mx:
            own = {"dst_type_max": self.dst_type_max, "no_p2": not self.has_p2}
        names = {"dtype": self.dtype.name, "out_dtype": "fp4" if self.mx else "int4"}
        return {"shape": (self.k, self.m, self.n), **names, **own}

    @property
    def goldens(self) -> dict[str, Layout]:
        scales, values = Layout(np.dtype("f4"), (self.k,)), Layout(_INT4, (self.k, self.m, self.n))
        if self.mx:
            size = self.m * self.n
            scales = Layout(np.dtype(ml_dtypes.float8_e8m0fnu), (self.k, ceil_div(size, 64), 2))
            values = Layout(_FP4, (self.k, size))
        return {
            _path(self.dtype, "golden_quant_scale"): scales,
            _path(self.dtype, "golden_out"): values,
        }

    def outputs(self, tokens_per_core: int | None) -> tuple[Output, Output]:
        def output(name: str, what: str, rule: str, **more: Any) -> Output:
            golden = _path(self.dtype, f"golden_{what}")
            rows, columns = self.goldens[golden].matrix
            token = rows // self.k
            core = (tokens_per_core * token, columns) if tokens_per_core else None
            path = _path(self.dtype, f"output_{what}")
            return Output(name, path, golden, rule, tile=(token, columns), core=core, **more)

        scales = output("scales", "quant_scale", "tolerance", rtol=_SCALE_RTOL[self.dtype.name])
        codes = output("codes", "out", "codes", optional=True, scales="scales" if self.mx else None)
        return (output("scales", "quant_scale", "codes") if self.mx else scales), codes

    def run(self, device: Xla, x: Any, p1: Any, p2: Any = None) -> ops.Quantized:
        if self.mx:
            return ops.flat_quant_mx(x, p1, p2, dst_type_max=self.dst_type_max, device=device)
        return ops.flat_quant(x, p1, p2, clip_ratio=self.clip_ratio, device=device)

    def check(self, device: Xla, tokens: int) -> None:
        shapes = [(tokens, self.m, self.n), (self.m, self.m), (self.n, self.n)][: 2 + self.has_p2]
        operands = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes]
        jax.eval_shape(functools.partial(self.run, device), *operands)


def _group_list(supply: Inputs, op: _Op, given: Any, kind: int) -> Input | None:
    path, int64 = _path(op.dtype, "input_group_list"), np.dtype("i8")
    if given is not None:
        flat = np.array(parse_integers("group_list", given), int64)
    elif supply.find("group_list", path):
        layout = Layout(int64, (math.prod(supply.shape_of("group_list", path, int64) or ()),))
        own = supply.users_own("group_list", path, layout)
        flat = own.source(0, layout.size)
    else:
        return None
    if op.mx:
        raise ValueError("group_list is for int4 output: the chips that have fp4 take no list")
    whole("the count of tokens, with a group list,", op.k, 1, 2**31 - 1)
    groups = constant(path, flat.reshape(-1, 2) if kind == 2 and flat.size % 2 == 0 else flat)
    return dataclasses.replace(groups, origin=None if given is not None else own.origin)


def _operands(supply: Inputs, op: _Op, bounds: tuple[float, float] | None) -> list[Input]:
    dtype = op.dtype
    values = left = uniform(dtype, *(bounds or (-1, 1)))
    if supply.data == "exact":
        # In units of 2^-12, the absolute terms of the right product sum to 2^20 at most, and those
        # of the left to about 2^22, many deviations short of 2^24. Both results need rounding.
        values = choice((np.arange(-63, 64) / 64).astype(dtype))
        left = choice(np.array([-1, 1, 0][: 2 + (op.m >= 16)], dtype))
    # With 7 as the largest, the quarters are ties of int4 and of FP4.
    ties = np.array([7, 2.5, -0.5, 1.5, -3.5, 0.25, -0.75, 1.25, -1.75, 5, -4.5, 6.5, -7], dtype)
    edges = by_row(dtype, op.m * op.n, ties, huge=True)
    x = Layout(dtype, (op.k, op.m, op.n))
    operands = [supply.make(0, "x", _path(dtype, "input_x"), x, values, edges)]
    for number, size, gain in ((1, op.m, 2), (2, op.n, 1))[: 1 + op.has_p2]:
        name, path = f"p{number}", _path(dtype, f"input_kronecker_p{number}")
        layout, shift = Layout(dtype, (size, size)), functools.partial(_shift, size, gain)
        operands.append(supply.make(number, name, path, layout, (left, values)[number - 1], shift))
    return operands


def _shift(size: int, gain: int, values: np.ndarray, index: np.ndarray) -> None:
    """A factor that only moves and negates values, so that ties reach the quantizer as ties."""
    row, column = np.divmod(index, size)
    values[:] = (column == (row + 1) % size) * np.where(row % 3 == 1, -gain, gain)


@functools.lru_cache(maxsize=8)
def _plan(chip: Ascend, op: _Op, tokens: int) -> FlatQuantPlan:
    """`chip.plan_flat_quant` without the buffer use, which takes a trace of the chip's loops."""
    return Host(chip.platform, tokens, op.m, op.n, op.dtype, op.mx).plan({})


def _tokens_per_core(chip: Ascend, op: _Op, live: int) -> int | None:
    """How many consecutive tokens each core takes, where one launch shares them out so."""
    if op.k > _LAUNCH_TOKENS:
        return None
    plan = _plan(chip, op, live)
    return None if plan.key == 6 else plan.tokens_per_core[0]


def _tiling(chip: Ascend, op: _Op, live: int, groups: int, kind: int) -> Input:
    """One record for each launch. A split job covers the live tokens only, and passes no list."""
    tokens, listed = (
        (op.k, (groups, kind * bool(groups))) if op.k <= _LAUNCH_TOKENS else (live, (0, 0))
    )

    def record(launch: int) -> bytes:
        k = min(tokens - launch * _LAUNCH_TOKENS, _LAUNCH_TOKENS)
        plan = _plan(chip, op, k)
        cubes = (cube.to_bytes() if cube else b"" for cube in (plan.left, plan.right))
        ratios = op.clip_ratio, op.dst_type_max, op.dst_type_max and 1 / np.float32(op.dst_type_max)
        return _TILING.pack(0, op.has_p2, k, op.m, op.n, plan.iter_batch, *ratios, *cubes, *listed)

    def source(start: int, stop: int) -> np.ndarray:
        launches = range(start // _TILING.size, ceil_div(stop, _TILING.size))
        raw = np.frombuffer(b"".join(map(record, launches)), np.uint8)
        return raw[start % _TILING.size :][: stop - start]

    layout = Layout(np.dtype("u1"), (ceil_div(tokens, _LAUNCH_TOKENS), _TILING.size))
    return Input(_path(op.dtype, "input_tiling"), layout, source)
