"""The element types of the chips, and the names that people call them by."""

import enum
import functools
from typing import Any

import ml_dtypes
import numpy as np

INT4, INT8, UINT8, INT32 = map(np.dtype, (ml_dtypes.int4, np.int8, np.uint8, np.int32))
FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32)))  # that the ops take
SECTOR = 32  # bytes of one row of a fractal, and the unit of every transfer on the chip

_RARE = (  # some are missing from older releases of ml_dtypes
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e5m3fnu", "float6_e2m3fn", "float6_e3m2fn", "int1", "int2", "uint1", "uint2"),
)
_NICKNAMES: dict[Any, tuple[str, ...]] = {
    np.float16: ("fp16", "f16", "half"),
    ml_dtypes.bfloat16: ("bf16",),
    np.float32: ("fp32", "f32", "float"),  # "float" is C's, as in Ascend C, and not NumPy's
    np.float64: ("fp64", "f64", "double"),
    ml_dtypes.float8_e4m3fn: ("fp8", "fp8_e4m3fn", "fp8_e4m3", "e4m3"),
    ml_dtypes.float8_e5m2: ("fp8_e5m2", "e5m2"),
    ml_dtypes.float8_e8m0fnu: ("float8_e8m0", "fp8_e8m0", "e8m0"),
    ml_dtypes.float4_e2m1fn: ("fp4", "float4_e2m1", "fp4_e2m1", "e2m1"),
    **dict.fromkeys((getattr(ml_dtypes, name) for name in _RARE if hasattr(ml_dtypes, name)), ()),
    np.bool_: ("boolean",),
    ml_dtypes.int4: ("i4", "s4", "int4b"),
    np.int8: ("i8", "s8"),
    np.int16: ("i16", "s16"),
    np.int32: ("i32", "s32"),
    np.int64: ("i64", "s64"),
    ml_dtypes.uint4: ("u4",),
    np.uint8: ("u8",),
    np.uint16: ("u16",),
    np.uint32: ("u32",),
    np.uint64: ("u64",),
}
_DTYPES = tuple(map(np.dtype, _NICKNAMES))
_BY_NAME = {
    name: dtype
    for dtype, nicknames in zip(_DTYPES, _NICKNAMES.values(), strict=True)
    for name in (dtype.name, *nicknames)
}


@functools.lru_cache(typed=True)
def _name_of(dtype: Any) -> str:
    """Cached, since NumPy takes as long to spell a name as JAX does to run a small op."""
    return np.dtype(dtype).name


def parse_dtype(dtype: Any, argument: str = "dtype") -> np.dtype:
    """The dtype meant by a NumPy or JAX dtype, or by a name such as fp16, half or DT_FLOAT16.

    A number in a name always counts bits: "i8" is int8. Errors call the value `argument`.
    """
    dtype = dtype.name if isinstance(dtype, enum.Enum) else dtype  # a `tiling.DataType`
    if isinstance(dtype, str):
        name = dtype.strip().lower().rpartition(".")[2].removeprefix("dt_").removesuffix("_t")
    elif isinstance(dtype, type | np.dtype):
        name = _name_of(dtype)
    else:
        raise TypeError(f"{argument} must be a dtype or the name of one, got {dtype!r}")
    if name not in _BY_NAME:
        known = ", ".join(known.name for known in _DTYPES)
        raise ValueError(f"{argument} must be one of {known}; got {dtype!r}")
    return _BY_NAME[name]


_BITS = {
    dtype: (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    for dtype in _DTYPES
    if dtype.kind != "b"
}


def bit_width(dtype: np.dtype) -> int:
    """Bits that one element takes on the chip, where 4-bit types are packed two to a byte."""
    return 4 if _BITS.get(dtype) == 4 else 8 * dtype.itemsize


def c0(dtype: np.dtype) -> int:
    """Elements in one sector, which Ascend's documents call C0."""
    return 8 * SECTOR // bit_width(dtype)
