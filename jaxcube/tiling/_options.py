"""The options that describe a problem: their defaults, and what each chip accepts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.errors import UnsupportedError
from jaxcube.core.integers import integer
from jaxcube.tiling._chips import CUBE_RATES, OLDEST_FAMILIES
from jaxcube.tiling._platform import PlatformInfo, as_platform
from jaxcube.tiling._problem import Operand, Problem

DEFAULT_CHIP = "910B2"


def describe(
    dtype: Any = "float16",
    platform: PlatformInfo | str = DEFAULT_CHIP,
    *,
    cores: int | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: bool = False,
    b_dtype: Any = None,
    out_dtype: Any = None,
    bias_dtype: Any = None,
    per_column_scale: bool = False,
    hf32: bool = False,
    split_k: bool | None = None,
    a_format: Any = "ND",
    b_format: Any = "ND",
    out_format: Any = "ND",
    a_in_l1: bool = False,
    b_in_l1: bool = False,
    out_in_ub: bool = False,
    caller_loops: bool | None = None,
    intrinsics_check: bool = True,
    template: str = "MDL",
    shape: Sequence[int] | None = None,
    **unknown: Any,
) -> Problem:
    """Validate the options that `plan` documents, and refuse what the chip cannot multiply."""
    if unknown:
        known = ", ".join(describe.__kwdefaults__ or ())
        raise TypeError(
            f"unknown option {next(iter(unknown))!r}; a problem has dtype, platform, {known}"
        )
    chip = as_platform(platform)
    a_dtype = parse_dtype(dtype)
    a = Operand(
        "A",
        a_dtype,
        k_is_inner=not flag("transpose_a", transpose_a),
        format=_choice("a_format", a_format, ("ND", "NZ", "VECTOR")),
        in_l1=flag("a_in_l1", a_in_l1),
    )
    b = Operand(
        "B",
        a_dtype if b_dtype is None else parse_dtype(b_dtype, "b_dtype"),
        k_is_inner=flag("transpose_b", transpose_b),
        format=_choice("b_format", b_format, ("ND", "NZ")),
        in_l1=flag("b_in_l1", b_in_l1),
    )
    inputs = a_dtype.name
    _require_inputs(chip, a, b, flag("hf32", hf32))
    results, biases = _result_and_bias_types(chip.family, inputs)
    context = f"for {inputs} inputs on {chip.soc_version}"
    return Problem(
        platform=chip,
        cores=_cores(chip, cores),
        a=a,
        b=b,
        out_dtype=_dtype_among("out_dtype", out_dtype, results, context),
        bias_dtype=_dtype_among("bias_dtype", bias_dtype, biases, context),
        out_format=_choice("out_format", out_format, ("ND", "NZ", "ND_ALIGN")),
        out_in_ub=flag("out_in_ub", out_in_ub),
        bias=flag("bias", bias),
        per_column_scale=flag("per_column_scale", per_column_scale),
        hf32=bool(hf32),
        split_k=None if split_k is None else flag("split_k", split_k),
        caller_loops=None if caller_loops is None else flag("caller_loops", caller_loops),
        intrinsics_check=flag("intrinsics_check", intrinsics_check),
        template=_choice("template", template, ("MDL", "NORM")),
        shape=None if shape is None else sizes("shape", shape, ("m", "n", "k")),
    )


def sizes(name: str, values: Sequence[int], axes: Sequence[str]) -> tuple[int, ...]:
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(listed, Sequence) or len(listed) != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), got {values!r}")
    return tuple(map(integer, axes, listed))


def _cores(chip: PlatformInfo, cores: int | None) -> int:
    most = max(chip.cube_cores, chip.vector_cores)
    cores = chip.cube_cores if cores is None else integer("cores", cores)
    if cores > most:
        vector = f" ({most} if launched from the vector cores)" if most > chip.cube_cores else ""
        raise ValueError(
            f"rule C1: cores is {cores}, but {chip.soc_version} has {chip.cube_cores}{vector}"
        )
    return cores


def flag(name: str, value: Any) -> bool:
    # `bool` alone would take the text "false" for true.
    if not isinstance(value, int | np.integer | np.bool_ | None) or value not in (0, 1, None):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    given = getattr(value, "name", value)  # a CubeFormat is welcome
    if (choice := str(given).strip().upper()) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {given!r}")
    return choice


def _dtype_among(name: str, dtype: Any, allowed: tuple[str, ...], context: str) -> np.dtype:
    """`dtype`, or by default the first that is allowed."""
    parsed = parse_dtype(allowed[0] if dtype is None else dtype, name)
    if dtype is not None and parsed.name not in allowed:
        raise UnsupportedError(
            f"{name} must be one of {', '.join(allowed)} {context}; got {parsed.name}"
        )
    return parsed


def _require_inputs(chip: PlatformInfo, a: Operand, b: Operand, hf32: bool) -> None:
    name, family, dtype = chip.soc_version, chip.family, a.dtype.name
    if a.dtype != b.dtype and (family, dtype, b.dtype.name) != ("310P", "float16", "int8"):
        raise UnsupportedError(
            f"{name} cannot multiply {dtype} by {b.dtype}: give A and B one dtype"
        )
    if dtype not in CUBE_RATES[family]:
        others = [other for other, dtypes in CUBE_RATES.items() if dtype in dtypes]
        hint = f" (chip families that do: {', '.join(others)})" if others else ""
        raise UnsupportedError(
            f"{name} cannot multiply {dtype}{hint}; it takes {', '.join(CUBE_RATES[family])}"
        )
    if not a.k_is_inner and (dtype == "int4" or (family, dtype) == ("310P", "int8")):
        raise UnsupportedError(f"{name} cannot transpose an {dtype} A: store it as [M, K]")
    if not a.k_is_inner and a.format == "VECTOR":
        raise ValueError("an A in the VECTOR format cannot be transposed")
    if hf32 and dtype != "float32":
        raise ValueError(f"hf32 rounds float32 inputs, but dtype is {dtype}")
    if hf32 and chip.hf32_mantissa_bits is None:
        raise UnsupportedError(f"{name} has no HF32; the 910B and 950 families do")


def _result_and_bias_types(family: str, dtype: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What the result and the bias may be. The first of each is the accumulator's type."""
    eight_bit = ("int8", "uint8")
    if dtype == "int4":
        return ("int32", "float16"), ("int32",)
    if dtype == "int8":
        extra = {"310B": (), "950": (*eight_bit, "bfloat16")}.get(family, eight_bit)
        return ("int32", "float16", *extra), ("int32",)
    if family in OLDEST_FAMILIES:
        return ("float32", "float16", *eight_bit), ("float32",)
    floats = ("float32", "float16", "bfloat16")
    results = floats if dtype == "float32" else floats + eight_bit
    return results, floats if family == "950" else floats[:2]
