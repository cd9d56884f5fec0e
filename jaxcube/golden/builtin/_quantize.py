"""The input and the goldens of DynamicQuant and DynamicMxQuant."""

import math
from typing import Annotated, Any

import numpy as np
lazy import jax

from jaxcube.core.dtypes import FLOATS, parse_dtype
from jaxcube.core.quantizer import Quantizer
from jaxcube.golden._arguments import Shape, parse_bounds, parse_shape, real, whole
from jaxcube.golden.builtin._options import Dtype, Range, Soc, choose_chip, soc_option
from jaxcube.golden.builtin._quantize_data import QuantizeData
from jaxcube.golden.builtin._quantizers import (
    Asymmetric,
    Group,
    code_dtype,
    likely_chips,
    scale_dtype,
    with_options,
)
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
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.writing._inputs import Made, Supply
lazy from jaxcube import ops
lazy from jaxcube.devices import Xla

_MAX_K = 2**22  # a block holds whole rows
_FEW_ULPS = 2.0**-21


@builtin
def quantize(
    *,
    shape: Annotated[Shape, Option("Of x, whose last axis is quantized.", "ROWS,K")],
    quantizer: Annotated[Any, Option("int8, int4, fp8, mxfp4 or mxfp8.")] = "int8",
    group: Group = None,
    asymmetric: Asymmetric = False,
    rounding: Annotated[str | None, Option("Where ties go: even (the default) or away.")] = None,
    scale_rule: Annotated[str | None, Option("Of an MX scale: down (the default) or up.")] = None,
    clip_ratio: Annotated[float, Option("In (0, 1]. It multiplies the extremes.")] = 1.0,
    dtype: Dtype = "float16",
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """DynamicQuant and DynamicMxQuant: x, its codes, its scales and any offsets.

    The options are those of `jaxcube.quantize`, and `quantizer` may also be a `Quantizer`.
    """
    supply = Supply.of(seed, data, inputs, allow_non_finite, allow_subnormal, [range])
    how = with_options(quantizer, group, asymmetric, rounding=rounding, scale_rule=scale_rule)
    *lead, k = shape = parse_shape(shape)
    if not lead:
        raise ValueError(f"shape needs two axes or more, as in 1,{k}; got {k}")
    if (dtype := parse_dtype(dtype)) not in FLOATS:
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {dtype}")
    if not 2**-16 <= (clip_ratio := real("clip_ratio", clip_ratio)) <= 1:
        raise ValueError(f"clip_ratio must be from 2^-16 to 1, got {clip_ratio}")
    how.check_packing(whole("the last axis", k, 1, _MAX_K))
    per_row, bounds = how.scale_shape(k), parse_bounds("range", range)
    x: Any = jax.ShapeDtypeStruct(shape, dtype)
    chip = choose_chip(soc, lambda device: device.accept_quantize(x, how), likely_chips(how))
    device = Xla(like=chip)

    def compute(_: Any, x: np.ndarray) -> list[jax.Array]:
        result = ops.quantize(x, how, clip_ratio=clip_ratio, device=device)
        return [*result] if result.offset is None else [*result, result.offset]

    values = None
    if not supply.folder:
        formula = chip.accept_quantize(x, how)
        # This is the 910B family's formula for long rows, where the fate of a NaN is unknown.
        with_nan = formula.scale != "inverse"
        values = Made(QuantizeData(supply, how, shape, dtype, clip_ratio, bounds, with_nan).source)
    rows = {f"axis{n}" if lead[1:] else "rows": size for n, size in enumerate(lead)}
    codes, scales, offsets = _rules(how, supply)
    outputs = {
        "codes": Out((*rows, "k"), code_dtype(how), packed=True, **codes),
        "scales": Out((*rows, *per_row), scale_dtype(how), **scales),
    }
    if not how.symmetric:
        outputs["offsets"] = Out((*rows, *per_row), "float32", **offsets)
    options = {
        "shape": shape,
        "quantizer": how.name,
        "group": how.group,
        "asymmetric": not how.symmetric,
        "rounding": how.rounding,
        "scale_rule": how.scale_rule if how.is_mx else None,
        "clip_ratio": clip_ratio,
        "dtype": dtype.name,
        "range": bounds,
    }
    return Case(
        options=options | supply.options | soc_option(soc, chip),
        sizes=rows | {"k": k},
        inputs={"x": In((*rows, "k"), dtype, values=values)},
        outputs=outputs,
        compute=compute,
        supply=supply,
        operands=["x"],
        stream=rows,
        computed={"scales": math.prod((*lead, *per_row))},
        remedy="use a narrower range",
    )


def _rules(how: Quantizer, supply: Supply) -> list[dict[str, Any]]:
    """For the codes, the scales and the offsets. Only a division leaves any room."""
    if how.is_mx or supply.data != "random":
        return [{"rule": "exact"}] * 3
    # Drawn values keep clear of the ties, and the user's own may not.
    codes = {"rule": "codes" if supply.folder else "exact"}
    # An offset is the largest code less a quotient, and keeps that quotient's error.
    return [codes, {"rtol": _FEW_ULPS}, {"rtol": _FEW_ULPS, "atol": _FEW_ULPS * how.element.top}]
