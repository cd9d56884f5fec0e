"""The files of the FlatQuant kernel test (hicann/ops-nn, quant/flat_quant/tests/ut/op_kernel)."""

import math
import re
from typing import Annotated, Any

import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import ceil_div
from jaxcube.golden._arguments import Shape, parse_bounds, parse_integers, parse_shape, real, whole
from jaxcube.golden.builtin._flat_quant_data import operand_inputs
from jaxcube.golden.builtin._flat_quant_op import SCALE_RTOL, FlatQuant, file_name
from jaxcube.golden.builtin._flat_quant_tiling import (
    host_plan,
    remark_on_vendor_faults,
    saved_options,
    tiling_file,
    tokens_per_core,
)
from jaxcube.golden.builtin._options import Dtype, Range, Soc, choose_chip, soc_option
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.declaring._op import (
    AllowNonFinite,
    AllowSubnormal,
    Data,
    InputFolder,
    Option,
    Seed,
    builtin,
)
from jaxcube.golden.declaring._tensors import In
from jaxcube.golden.writing._inputs import Made, Supply
lazy from jaxcube import ops
lazy from jaxcube.devices import MAX_TOKENS, Xla

_FP4_BLOCK = 32


@builtin
def flat_quant(
    *,
    shape: Annotated[
        Shape | None, Option("K tokens of M by N: 4,16,16 or 4x16x16.", "K,M,N")
    ] = None,
    dtype: Dtype = "float16",
    out_dtype: Annotated[
        Any, Option("int4 (default), or fp4 with E8M0 block scales.", aliases=("--dst-dtype",))
    ] = None,
    clip_ratio: Annotated[float | None, Option("In (0, 1], by default 1; for int4.")] = None,
    group_list: Annotated[
        Any, Option("Its total is the count of tokens to process.", "A,B,...")
    ] = None,
    group_list_type: Annotated[
        int | None, Option("0 (default) for running totals, 1 for sizes, 2 for (group, size).")
    ] = None,
    dst_type_max: Annotated[float | None, Option("0 (default), or 6 to 12; for fp4.")] = None,
    no_p2: Annotated[bool, Option("Leave out the right factor; for fp4.")] = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """FlatQuant: x, both factors, the tiling struct, scales and codes.

    `shape` is (K, M, N), with any number K of tokens; an `x.npy` among `inputs` gives it too.
    `out_dtype` is "int4", the default, which takes `clip_ratio` and `group_list`, or "fp4",
    which takes `dst_type_max` and `no_p2`. See `jaxcube.flat_quant` and `jaxcube.flat_quant_mx`.
    A tiling file or a manifest among `inputs` gives the shape and the options that are left out.
    """
    supply = Supply.of(seed, data, inputs, allow_non_finite, allow_subnormal, [range])
    dtype = parse_dtype(dtype)
    if dtype.name not in SCALE_RTOL:
        raise TypeError(f"dtype must be {' or '.join(SCALE_RTOL)}, as on the chip; got {dtype}")
    saved = saved_options(supply, dtype)
    k, m, n = _sizes(shape, supply, dtype, saved.token)
    clip_ratio = saved.clip_ratio if clip_ratio is None else clip_ratio
    dst_type_max = saved.dst_type_max if dst_type_max is None else dst_type_max
    out_dtype = supply.earlier("out_dtype", "int4") if out_dtype is None else out_dtype
    codes = parse_dtype(out_dtype, "out_dtype")
    ratios = real("clip_ratio", clip_ratio), real("dst_type_max", dst_type_max)
    op = FlatQuant(k, m, n, dtype, codes, *ratios, not flag("no_p2", no_p2) and saved.has_p2)
    listed, kind = _group_list(supply, op, group_list, group_list_type, saved.group_list_type)
    bounds = parse_bounds("range", range)

    chip = choose_chip(soc, op.check, ("910B2", "950")[op.mx :])
    options = op.options | {"range": bounds} | supply.options | soc_option(soc, chip)
    live, count, groups = k, 0, In(None)
    if listed is not None:
        live, count = (
            min(int(ops.tokens_to_process(listed, kind, k, Xla(like=chip))), k),
            len(listed),
        )
        path = file_name(dtype, "input_group_list")
        groups = In(values=Made(listed, origin=supply.find("group_list", path)), file=path)
        options |= {"group_list": tuple(listed.reshape(-1).tolist()), "group_list_type": kind}
    operands = operand_inputs(supply, op, bounds)
    plan = host_plan(chip, op, min(k if k <= MAX_TOKENS else live, MAX_TOKENS))
    records = tiling_file(chip, op, live, count, kind, saved.path)
    remark_on_vendor_faults(chip, op, plan.key)
    return Case(
        options=options,
        sizes={"K": k, "M": m, "N": n},
        inputs=operands | {"group_list": groups, "tiling": records},
        outputs=op.outputs(tokens_per_core(chip, op, live), supply.data == "exact"),
        compute=lambda _, *operands: op.compute(chip, *operands),
        supply=supply,
        stream={"K": live},
        steps=op.steps,
        padding=op.padding,
        launch={
            "launches": records.shape[0],
            "tiling_key": plan.key,
            "block_dim": plan.block_dim,
            "workspace": plan.workspace,
        },
        computed={"scales": live * (ceil_div(m * n, _FP4_BLOCK) if op.mx else 1)},
        remedy="leave out --range, or try --range -1,1" if bounds else "use smaller inputs",
    )


def _sizes(
    shape: Shape | None, supply: Supply, dtype: np.dtype, token: tuple[int, int]
) -> tuple[int, ...]:
    """As given, or else those of the user's x; a raw x needs the `token` of a tiling file."""
    if shape is None:
        shape = supply.shape_of("x", file_name(dtype, "input_x"), dtype)
        if shape and len(shape) == 1:
            shape = (ceil_div(shape[0], math.prod(token)), *token) if all(token) else None
    if shape is None:
        raise ValueError("shape is needed: K,M,N for K tokens of M by N, as in 4,16,16")
    if len(sizes := parse_shape(shape)) != 3:
        raise ValueError(f"shape must be K,M,N for K tokens of M by N; got {shape!r}")
    return sizes


def _group_list(
    supply: Supply, op: FlatQuant, given: Any, kind: int | None, saved_kind: int
) -> tuple[np.ndarray | None, int]:
    """The list and its type. Rows of two values are of type 2, whatever a tiling file says."""
    path, int64 = file_name(op.dtype, "input_group_list"), np.dtype("i8")
    kind = None if kind is None else whole("group_list_type", kind, 0, 2)
    origin = supply.find("group_list", path)
    if origin:
        shape = supply.shape_of("group_list", path, int64) or ()
        flat = supply.read("group_list", path, int64, math.prod(shape))
    if given is not None:
        typed = np.array(parse_integers("group_list", given), int64)
        if origin and not np.array_equal(typed, flat):
            raise ValueError(f"group_list differs from {origin}: leave out one of the two")
        flat, shape = typed, _written_shape(given, typed.size)
    elif not origin:
        return None, 0
    if op.mx:
        raise ValueError("group_list is for int4 output: the chips that have fp4 take no list")
    whole("the count of tokens, with a group list,", op.k, 1, 2**31 - 1)
    in_pairs = len(shape) == 2 and shape[1] == 2
    if kind is None:
        kind = 2 if in_pairs else supply.earlier("group_list_type", saved_kind) if origin else 0
    if len(shape) > 1 and (kind != 2 if in_pairs else flat.size not in shape):
        raise ValueError(
            f"{origin or 'group_list'} has the shape {list(shape)}, but a group list is [G] for "
            f"types 0 and 1, or [G, 2] for type 2; its type here is {kind}"
        )
    return flat.reshape(-1, 2) if kind == 2 and flat.size % 2 == 0 else flat, kind


def _written_shape(given: Any, size: int) -> tuple[int, ...]:
    """The shape of nested sequences, or of text such as `[[0, 1], [1, 2]]`."""
    if not isinstance(given, str):
        return np.shape(given)
    rows = re.findall(r"[(\[][^()\[\]]*[)\]]", given)
    nested = len(re.findall(r"[(\[]", given)) > 1
    return (len(rows), size // len(rows)) if nested and rows else (size,)
