"""The record that a host tiler hands to a matmul kernel: Ascend C's TCubeTiling."""

import dataclasses
import operator
import struct
from collections.abc import Mapping
from typing import Any, Self

from jaxcube.core.integers import INT32_MAX, integer

_LAYOUT = struct.Struct("<50i")
INT32_MIN = -INT32_MAX - 1
SHARES = ("single_core_m", "single_core_n", "single_core_k")
shares_of = operator.attrgetter(*SHARES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CubeTiling:
    """TCubeTiling's 50 int32 fields, in the kernel's order and in snake case.

    Any int32 values can be held, legal or not: `check` tells which. The fields that have no
    default are those that a schedule cannot do without.
    """

    used_core_num: int = 1
    # The stored shapes, A[m, ka] and B[kb, n]. The kernel uses them as strides.
    m: int
    n: int
    ka: int
    kb: int
    # One core's share of the problem.
    single_core_m: int
    single_core_n: int
    single_core_k: int
    # The block of one cube instruction.
    base_m: int
    base_n: int
    base_k: int
    # Base blocks that L1 holds of A and of B, counting both halves of a double buffer.
    depth_a1: int = 1
    depth_b1: int = 1
    # An L1 tile is step_m by step_ka base blocks of A, or step_kb by step_n of B.
    step_m: int = 1
    step_n: int = 1
    is_bias: int = 0
    trans_length: int = 0
    iterate_order: int = 0  # 0 advances along M first, 1 along N
    share_mode: int = 0
    share_l1_size: int = 0
    share_l0c_size: int = 0
    share_ub_size: int = 0
    batch_m: int = 1
    batch_n: int = 1
    single_batch_m: int = 1
    single_batch_n: int = 1
    step_ka: int = 1
    step_kb: int = 1
    depth_al1_cache_ub: int = 0
    depth_bl1_cache_ub: int = 0
    # 1 for a single buffer, 2 for a double one.
    db_l0a: int = 2
    db_l0b: int = 2
    db_l0c: int = 1
    a_layout_info_b: int = 0
    a_layout_info_s: int = 0
    a_layout_info_n: int = 0
    a_layout_info_g: int = 0
    a_layout_info_d: int = 0
    b_layout_info_b: int = 0
    b_layout_info_s: int = 0
    b_layout_info_n: int = 0
    b_layout_info_g: int = 0
    b_layout_info_d: int = 0
    c_layout_info_b: int = 0
    c_layout_info_s1: int = 0
    c_layout_info_n: int = 0
    c_layout_info_g: int = 0
    c_layout_info_s2: int = 0
    batch_num: int = 0
    mx_type_para: int = 0

    def __post_init__(self) -> None:
        for field, value in vars(self).items():
            if type(value) is not int or not INT32_MIN <= value <= INT32_MAX:
                object.__setattr__(self, field, integer(field, value, INT32_MIN))

    def to_bytes(self) -> bytes:
        """The 200 bytes that a kernel reads."""
        return _LAYOUT.pack(*vars(self).values())

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        """The inverse of `to_bytes`."""
        if (size := memoryview(raw).nbytes) != _LAYOUT.size:
            raise ValueError(f"a tiling is {_LAYOUT.size} bytes (50 int32 values), got {size}")
        tiling = object.__new__(cls)  # these are int32 already, so skip the slow constructor
        vars(tiling).update(zip(C_NAMES, _LAYOUT.unpack(raw), strict=True))
        return tiling

    def to_dict(self) -> dict[str, int]:
        """Every field under its name in the C struct, such as "singleCoreM"."""
        return dict(zip(C_NAMES.values(), vars(self).values(), strict=True))

    @classmethod
    def from_dict(cls, values: Mapping[str, int]) -> Self:
        """The inverse of `to_dict`. Snake-case keys serve too; absent fields take their default."""
        if not isinstance(values, Mapping):
            example = '{"M": 256, "baseM": 128, ...}'
            raise TypeError(f"expected fields such as {example}, got {type(values).__name__}")
        fields = {}
        for key, value in values.items():
            if (field := _FIELD_OF.get(_letters(key))) is None:
                raise ValueError(f"a tiling has no field {key!r}; it has {_ALL_NAMES}")
            if field in fields:
                raise ValueError(f"{C_NAMES[field]} is given twice, in two spellings")
            fields[field] = value
        if missing := [C_NAMES[field] for field in _REQUIRED if field not in fields]:
            raise ValueError(f"the tiling lacks {', '.join(missing)}")
        return cls(**fields)


def as_record(tiling: Any) -> CubeTiling:
    if not isinstance(tiling, CubeTiling):
        raise TypeError(
            f"tiling must be a CubeTiling, got {type(tiling).__name__}; "
            "CubeTiling.from_bytes and CubeTiling.from_dict make one"
        )
    return tiling


def _letters(name: str) -> str:
    return str(name).replace("_", "").lower()


_ALL_NAMES = (
    "usedCoreNum, M, N, Ka, Kb, singleCoreM, singleCoreN, singleCoreK, baseM, baseN, baseK, "
    "depthA1, depthB1, stepM, stepN, isBias, transLength, iterateOrder, shareMode, shareL1Size, "
    "shareL0CSize, shareUbSize, batchM, batchN, singleBatchM, singleBatchN, stepKa, stepKb, "
    "depthAL1CacheUB, depthBL1CacheUB, dbL0A, dbL0B, dbL0C, "
    "ALayoutInfoB, ALayoutInfoS, ALayoutInfoN, ALayoutInfoG, ALayoutInfoD, "
    "BLayoutInfoB, BLayoutInfoS, BLayoutInfoN, BLayoutInfoG, BLayoutInfoD, "
    "CLayoutInfoB, CLayoutInfoS1, CLayoutInfoN, CLayoutInfoG, CLayoutInfoS2, BatchNum, mxTypePara"
)
_FIELDS = dataclasses.fields(CubeTiling)
_REQUIRED = [field.name for field in _FIELDS if field.default is dataclasses.MISSING]
C_NAMES = {field.name: name for field, name in zip(_FIELDS, _ALL_NAMES.split(", "), strict=True)}
_FIELD_OF = {_letters(field): field for field in C_NAMES}
