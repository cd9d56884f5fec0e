"""What a tiling is for: the facts about a product that the record itself does not hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcube.core.dtypes import bit_width, parse_dtype
from jaxcube.core.errors import UnsupportedError
from jaxcube.core.integers import integer
from jaxcube.tiling._chips import CUBE_RATES, HF32_RATE, TYPICAL_CHIP
from jaxcube.tiling._platform import PlatformInfo, as_platform
from jaxcube.tiling._record import CubeTiling

DEFAULT_CHIP = "910B2"
FRACTAL = 16  # rows of the cube's smallest block
SECTOR = 32  # bytes of one row of that block, and the unit of every transfer


@dataclasses.dataclass(frozen=True)
class Operand:
    """A or B. Its "free" axis is the one that survives the product: M for A, N for B."""

    dtype: np.dtype
    k_is_inner: bool
    format: str
    in_l1: bool

    @property
    def bits(self) -> int:
        return bit_width(self.dtype)

    @property
    def c0(self) -> int:
        """Elements in 32 bytes."""
        return 8 * SECTOR // self.bits

    @property
    def free_multiple(self) -> int:
        """What L1 pads a block's free axis to."""
        return FRACTAL if self.k_is_inner else max(FRACTAL, self.c0)

    @property
    def k_multiple(self) -> int:
        """What baseK must be a multiple of."""
        return self.c0 if self.k_is_inner else max(FRACTAL, self.c0)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The options of `plan`, `check` and `estimate`, validated; `describe` makes one."""

    platform: PlatformInfo
    cores: int
    a: Operand
    b: Operand
    out_dtype: np.dtype
    bias_dtype: np.dtype
    out_format: str
    out_in_ub: bool
    bias: bool
    per_column_scale: bool
    hf32: bool
    split_k: bool | None
    caller_loops: bool | None
    intrinsics_check: bool
    template: str
    shape: tuple[int, ...] | None

    @property
    def k_multiple(self) -> int:
        return max(self.a.k_multiple, self.b.k_multiple)

    @property
    def cube_rate(self) -> int:
        return HF32_RATE if self.hf32 else CUBE_RATES[self.platform.family][self.a.dtype.name]

    @property
    def narrows(self) -> bool:
        """Whether the result is converted on its way out of the 32-bit accumulator."""
        return self.out_dtype.itemsize < 4

    @property
    def launched_from_vector_cores(self) -> bool:
        return self.cores > self.platform.cube_cores

    def extents(self, tiling: CubeTiling) -> tuple[int, ...]:
        """The m, n and k to compute: `shape`, or else all that the record says is stored."""
        return self.shape or (tiling.m, tiling.n, min(tiling.ka, tiling.kb))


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
    b_dtype = a_dtype if b_dtype is None else parse_dtype(b_dtype, "b_dtype")
    _require_inputs(chip, a_dtype, b_dtype, transpose_a, hf32)
    results, biases = _result_and_bias_types(chip.family, a_dtype.name)
    context = f"for {a_dtype.name} inputs on {chip.soc_version}"
    a_format = _choice("a_format", a_format, ("ND", "NZ", "VECTOR"))
    if a_format == "VECTOR" and transpose_a:
        raise ValueError("an A in the VECTOR format cannot be transposed")
    return Problem(
        platform=chip,
        cores=_cores(chip, cores),
        a=Operand(
            a_dtype, not _flag("transpose_a", transpose_a), a_format, _flag("a_in_l1", a_in_l1)
        ),
        b=Operand(
            b_dtype,
            _flag("transpose_b", transpose_b),
            _choice("b_format", b_format),
            _flag("b_in_l1", b_in_l1),
        ),
        out_dtype=_dtype_among("out_dtype", out_dtype, results, context),
        bias_dtype=_dtype_among("bias_dtype", bias_dtype, biases, context),
        out_format=_choice("out_format", out_format, ("ND", "NZ", "ND_ALIGN")),
        out_in_ub=_flag("out_in_ub", out_in_ub),
        bias=_flag("bias", bias),
        per_column_scale=_flag("per_column_scale", per_column_scale),
        hf32=_flag("hf32", hf32),
        split_k=None if split_k is None else _flag("split_k", split_k),
        caller_loops=None if caller_loops is None else _flag("caller_loops", caller_loops),
        intrinsics_check=_flag("intrinsics_check", intrinsics_check),
        template=_choice("template", template, ("MDL", "NORM")),
        shape=None if shape is None else sizes("shape", shape, ("m", "n", "k")),
    )


def sizes(name: str, values: Sequence[int], axes: Sequence[str]) -> tuple[int, ...]:
    if not hasattr(values, "__len__") or len(values) != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), got {values!r}")
    return tuple(map(integer, axes, values))


def _cores(chip: PlatformInfo, cores: int | None) -> int:
    most = max(chip.cube_cores, chip.vector_cores)
    cores = chip.cube_cores if cores is None else integer("cores", cores)
    if cores > most:
        vector = f" ({most} if launched from the vector cores)" * (most > chip.cube_cores)
        raise ValueError(
            f"rule C1: cores is {cores}, but {chip.soc_version} has {chip.cube_cores}{vector}"
        )
    return cores


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False, None):  # the text "false" would count as true
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _choice(name: str, value: Any, choices: tuple[str, ...] = ("ND", "NZ")) -> str:
    text = str(getattr(value, "name", value)).upper()  # a CubeFormat is welcome
    if text not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {text!r}")
    return text


def _dtype_among(name: str, dtype: Any, allowed: tuple[str, ...], context: str) -> np.dtype:
    parsed = parse_dtype(allowed[0] if dtype is None else dtype, name)
    if parsed.name not in allowed:
        raise UnsupportedError(
            f"{name} must be one of {', '.join(allowed)} {context}; got {parsed.name}"
        )
    return parsed


def _require_inputs(
    chip: PlatformInfo, a: np.dtype, b: np.dtype, transpose_a: bool, hf32: bool
) -> None:
    name, family = chip.soc_version, chip.family
    if a != b and (family, a.name, b.name) != ("310P", "float16", "int8"):
        raise UnsupportedError(f"{name} cannot multiply {a} by {b}: give A and B one dtype")
    if a not in chip.matmul_dtypes:
        others = [other for other in TYPICAL_CHIP if a.name in CUBE_RATES[other]]
        hint = f" (chip families that do: {', '.join(others)})" if others else ""
        raise UnsupportedError(
            f"{name} cannot multiply {a}{hint}; it takes {', '.join(CUBE_RATES[family])}"
        )
    if transpose_a and (a.name == "int4" or (family, a.name) == ("310P", "int8")):
        raise UnsupportedError(f"{name} cannot transpose an {a} A: store it as [M, K]")
    if hf32 and a.name != "float32":
        raise ValueError(f"hf32 rounds float32 inputs, but dtype is {a}")
    if hf32 and chip.hf32_mantissa_bits is None:
        raise UnsupportedError(f"{name} has no HF32; the 910B and 950 families do")


def _result_and_bias_types(family: str, dtype: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What the result and the bias may be. The first of each is the accumulator's type."""
    has_bfloat16 = "bfloat16" in CUBE_RATES[family]
    eight_bit = ("int8", "uint8")
    if dtype == "int4":
        return ("int32", "float16"), ("int32",)
    if dtype == "int8":
        extra = {"310B": (), "950": (*eight_bit, "bfloat16")}.get(family, eight_bit)
        return ("int32", "float16", *extra), ("int32",)
    floats = ("float32", "float16", "bfloat16")
    results = floats[: 2 + has_bfloat16] + (() if dtype == "float32" else eight_bit)
    return results, floats[: 1 + has_bfloat16 + (family == "950")]
