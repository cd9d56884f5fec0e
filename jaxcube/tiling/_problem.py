"""What a tiling is for: the facts about a product that the record itself does not hold."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.arguments import flag, one_of
from jaxcube.core.dtypes import bit_width, c0, parse_dtype
from jaxcube.core.errors import UnsupportedError
from jaxcube.core.integers import FRACTAL, Ints, integer
from jaxcube.tiling._chips import CUBE_RATES, HF32_RATE, OLDEST_FAMILIES
from jaxcube.tiling._platform import Chip, PlatformInfo
from jaxcube.tiling._record import C_NAMES, CubeTiling

DEFAULT_CHIP = "910B2"
# The flags and their defaults. Where the default is None, the record decides.
_FLAGS: dict[str, bool | None] = {
    **dict.fromkeys(("transpose_a", "transpose_b", "bias", "per_column_scale", "hf32"), False),
    **dict.fromkeys(("a_in_l1", "b_in_l1", "out_in_ub"), False),
    **{"intrinsics_check": True, "split_k": None, "caller_loops": None},
}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A or B. Its "free" axis is the one that survives the product: M for A, N for B."""

    name: str  # "A" or "B"
    dtype: np.dtype
    k_is_inner: bool
    format: str
    in_l1: bool

    @property
    def bits(self) -> int:
        return bit_width(self.dtype)

    @property
    def c0(self) -> int:
        return c0(self.dtype)

    @property
    def free_multiple(self) -> int:
        """What L1 pads a block's free axis to."""
        return FRACTAL if self.k_is_inner else max(FRACTAL, self.c0)

    @property
    def offset_multiple(self) -> int:
        """What the kernel rounds a block's offset in an L1 tile up to, along the free axis."""
        return FRACTAL if self.name == "A" and self.k_is_inner else max(FRACTAL, self.c0)

    @property
    def k_multiple(self) -> int:
        """What baseK must be a multiple of."""
        return self.c0 if self.k_is_inner else max(FRACTAL, self.c0)

    def as_stored(self, free: Any, k: Any) -> tuple[Any, Any]:
        """Reorder `(free, k)` into storage order, `(rows, columns)`."""
        return (free, k) if self.k_is_inner else (k, free)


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
    def out_c0(self) -> int:
        return c0(self.out_dtype)

    def extents(self, tiling: CubeTiling) -> tuple[int, ...]:
        """The m, n and k to compute: `shape`, or else all that the record says is stored."""
        return self.shape or (tiling.m, tiling.n, min(tiling.ka, tiling.kb))


_FIELDS = {
    "A": ("m", "ka", "single_core_m", "base_m", "step_m", "step_ka", "depth_a1"),
    "B": ("n", "kb", "single_core_n", "base_n", "step_n", "step_kb", "depth_b1"),
}
_of_a, _of_b = (operator.attrgetter(*fields) for fields in _FIELDS.values())


class Side(NamedTuple):
    """The fields that concern one operand, so that a formula for A serves B too.

    Sizes without "k" are along the operand's free axis.
    """

    stored: Ints
    stored_k: Ints
    share: Ints
    base: Ints
    step: Ints
    step_k: Ints
    depth: Ints
    outermost: Ints  # whether the loop over its tiles is the outer one
    operand: Operand

    @property
    def pitch(self) -> Ints:
        """Elements from one stored row to the next."""
        return self.operand.as_stored(self.stored, self.stored_k)[1]

    @property
    def tile(self) -> Ints:
        """Base blocks in one L1 tile."""
        return self.step * self.step_k

    @property
    def one_buffer(self) -> Ints:
        return self.depth < 2 * self.tile

    def named(self, part: str) -> tuple[str, Ints]:
        """The C name and the value of a part: for A's "depth", "depthA1" and that field."""
        index = self._fields.index(part)
        return C_NAMES[_FIELDS[self.operand.name][index]], self[index]


def sides(t: Any, problem: Problem) -> tuple[Side, Side]:
    """A and B in a CubeTiling, or in the search's candidates, whose fields are arrays."""
    return (
        Side._make((*_of_a(t), t.iterate_order == 1, problem.a)),
        Side._make((*_of_b(t), t.iterate_order == 0, problem.b)),
    )


def describe(
    dtype: Any = "float16",
    platform: Chip = DEFAULT_CHIP,
    *,
    cores: int | None = None,
    b_dtype: Any = None,
    out_dtype: Any = None,
    bias_dtype: Any = None,
    a_format: Any = "ND",
    b_format: Any = "ND",
    out_format: Any = "ND",
    template: str = "MDL",
    shape: Sequence[int] | None = None,
    **flags: Any,
) -> Problem:
    """Validate the options that `plan` documents, and refuse what the chip cannot multiply."""
    for name, value in flags.items():
        if name not in _FLAGS:
            known = ", ".join([*(describe.__kwdefaults__ or ()), *_FLAGS])
            raise TypeError(f"unknown option {name!r}; a problem has dtype, platform, {known}")
        flags[name] = None if value is None and _FLAGS[name] is None else flag(name, value)
    flags = _FLAGS | flags
    chip = PlatformInfo.of(platform)
    a_dtype = parse_dtype(dtype)
    b_dtype = a_dtype if b_dtype is None else parse_dtype(b_dtype, "b_dtype")
    a_format = one_of("a_format", a_format, ("ND", "NZ", "VECTOR"))
    b_format = one_of("b_format", b_format, ("ND", "NZ"))
    a = Operand("A", a_dtype, not flags.pop("transpose_a"), a_format, flags.pop("a_in_l1"))
    b = Operand("B", b_dtype, flags.pop("transpose_b"), b_format, flags.pop("b_in_l1"))
    inputs = a_dtype.name
    _require_inputs(chip, a, b, flags["hf32"])
    results, biases = _result_and_bias_types(chip.family, inputs)
    context = f"for {inputs} inputs on {chip.soc_version}"
    return Problem(
        platform=chip,
        cores=_cores(chip, cores),
        a=a,
        b=b,
        out_dtype=_dtype_among("out_dtype", out_dtype, results, context),
        bias_dtype=_dtype_among("bias_dtype", bias_dtype, biases, context),
        out_format=one_of("out_format", out_format, ("ND", "NZ", "ND_ALIGN")),
        template=one_of("template", template, ("MDL", "NORM")),
        shape=None if shape is None else sizes("shape", shape, ("m", "n", "k")),
        **flags,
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
