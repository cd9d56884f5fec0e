"""The setters that Ascend C's three host tilers share, as a face on `plan`."""

import dataclasses
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxcube.core.dtypes import bit_width, parse_dtype
from jaxcube.core.errors import BufferOverflowError, UnsupportedError
from jaxcube.core.integers import INT32_MAX, integer
from jaxcube.tiling._enums import (
    CubeFormat,
    DataType,
    DequantType,
    MatrixMadType,
    MatrixTraverse,
    TPosition,
)
from jaxcube.tiling._plan import plan
from jaxcube.tiling._platform import PlatformInfo, as_platform
from jaxcube.tiling._problem import DEFAULT_CHIP, FRACTAL, SECTOR
from jaxcube.tiling._record import C_NAMES, CubeTiling
from jaxcube.tiling._request import AXES, Bounds

UNSET = -1
_Enum = TypeVar("_Enum", bound=IntEnum)
_IN_L1 = (TPosition.TSCM, TPosition.A1, TPosition.B1, TPosition.SPM)
_IN_UB = (TPosition.VECIN, TPosition.VECOUT, TPosition.VECCALC)


class _Matrix(NamedTuple):
    pos: TPosition = TPosition.GM
    format: CubeFormat = CubeFormat.ND
    data_type: DataType = DataType.DT_FLOAT
    transposed: bool = False

    @property
    def dtype(self) -> np.dtype:
        return parse_dtype(self.data_type.name)


class MatmulApiTilingBase:
    """Setters have the C++ names in snake case and the same argument order; -1 means "unset".

    They return nothing, and raise ValueError where C++ returns -1. As there, most values are
    judged only by `get_tiling`, which never returns an illegal tiling.
    """

    def __init__(self, platform: PlatformInfo | str | None = None) -> None:
        self._platform = as_platform(DEFAULT_CHIP if platform is None else platform)
        self._a = self._b = self._c = self._bias_type = _Matrix()
        self._shape: tuple[int, ...] = (UNSET,) * 3
        self._fixed = [UNSET] * 3
        self._org_shape: tuple[int, ...] | None = None
        self._split_range: tuple[int, ...] = (UNSET,) * 6
        self._options: dict[str, Any] = {"bias": False}  # those that go to `plan` as they are
        self._batch_fields: dict[str, int] = {}
        self._normal_batch = False
        self._last: CubeTiling | None = None

    def set_a_type(
        self, pos: TPosition, type: CubeFormat, data_type: DataType, is_trans: bool = False
    ) -> None:
        self._a = _matrix(pos, type, data_type, is_trans)

    def set_b_type(
        self, pos: TPosition, type: CubeFormat, data_type: DataType, is_trans: bool = False
    ) -> None:
        self._b = _matrix(pos, type, data_type, is_trans)

    def set_c_type(self, pos: TPosition, type: CubeFormat, data_type: DataType) -> None:
        self._c = _matrix(pos, type, data_type)

    def set_bias_type(self, pos: TPosition, type: CubeFormat, data_type: DataType) -> None:
        """Describes the bias; `set_bias` turns it on."""
        self._bias_type = _matrix(pos, type, data_type)

    def set_bias(self, is_bias: bool = False) -> None:
        self._options["bias"] = is_bias

    enable_bias = set_bias  # its name in later releases of CANN

    def set_dequant_type(self, dequant_type: DequantType) -> None:
        """TENSOR keeps room in L1 for one scale for each column."""
        self._options["per_column_scale"] = _member(DequantType, dequant_type) == DequantType.TENSOR

    def set_mad_type(self, mad_type: MatrixMadType) -> None:
        """HF32 plans float32 inputs for the cube's faster rate; other inputs are unaffected."""
        self._options["hf32"] = _member(MatrixMadType, mad_type) == MatrixMadType.HF32

    def set_traverse(self, traverse: MatrixTraverse) -> None:
        orders = {MatrixTraverse.FIRSTM: 0, MatrixTraverse.FIRSTN: 1}
        self._options["iterate_order"] = orders.get(_member(MatrixTraverse, traverse))

    def set_shape(self, m: int, n: int, k: int) -> None:
        """The product to tile. An axis of -1 has its original size."""
        self._shape = int32s(m=m, n=n, k=k)

    def set_org_shape(self, org_m: int, org_n: int, org_ka: int, org_kb: int | None = None) -> None:
        """The stored shapes, A[org_m, org_ka] and B[org_kb, org_n]; by default the product's."""
        org_kb = org_ka if org_kb is None else org_kb
        self._org_shape = int32s(org_m=org_m, org_n=org_n, org_ka=org_ka, org_kb=org_kb)

    def set_a_layout(self, b: int, s: int, n: int, g: int, d: int) -> None:
        self._set_layout("a", b, s, n, g, d)

    def set_b_layout(self, b: int, s: int, n: int, g: int, d: int) -> None:
        self._set_layout("b", b, s, n, g, d)

    def set_c_layout(self, b: int, s: int, n: int, g: int, d: int) -> None:
        """`s` and `d` become the record's S1 and S2."""
        self._set_layout("c", b, s, n, g, d)

    def set_batch_info_for_normal(self, batch_a: int, batch_b: int, m: int, n: int, k: int) -> None:
        """The layouts of plain [batch, rows, columns] arrays. It does not set the shape."""
        self.set_a_layout(batch_a, m, 1, 1, k)
        self.set_b_layout(batch_b, n, 1, 1, k)
        self.set_c_layout(max(batch_a, batch_b), m, 1, 1, n)
        self._normal_batch = True

    def set_batch_num(self, batch: int) -> None:
        """How many products' operands the kernel brings into L1 at once."""
        (self._batch_fields["batch_num"],) = int32s(batch=batch)

    def set_fix_split(self, base_m: int = UNSET, base_n: int = UNSET, base_k: int = UNSET) -> None:
        """Fix sides of the base block, baseK included. -1 leaves an axis as it is."""
        for axis, size in enumerate(int32s(base_m=base_m, base_n=base_n, base_k=base_k)):
            if size == UNSET:
                continue
            rule, unit = ("A1", FRACTAL) if axis < 2 else ("A2", 8 * SECTOR // self._bits())
            if size % unit:
                raise ValueError(
                    f"rule {rule}: base{AXES[axis]} is {size}, but must be a multiple of {unit}"
                )
            self._fixed[axis] = size

    def set_split_range(
        self,
        max_base_m: int = UNSET,
        max_base_n: int = UNSET,
        max_base_k: int = UNSET,
        min_base_m: int = UNSET,
        min_base_n: int = UNSET,
        min_base_k: int = UNSET,
    ) -> None:
        """Bound the sides of the base block that are not fixed."""
        self._split_range = (
            *int32s(max_base_m=max_base_m, max_base_n=max_base_n, max_base_k=max_base_k),
            *int32s(min_base_m=min_base_m, min_base_n=min_base_n, min_base_k=min_base_k),
        )

    def set_double_buffer(
        self,
        a: bool,
        b: bool,
        c: bool,
        bias: bool,
        trans_nd2nz: bool = True,
        trans_nz2nd: bool = True,
    ) -> None:
        """Two buffers or one for A and B (in L1 and L0) and for C (in L0C).

        The record has no field for the last three flags, so they change nothing.
        """
        self._options["double_buffer"] = (a, b, c)

    def set_buffer_space(
        self,
        l1_size: int = UNSET,
        l0c_size: int = UNSET,
        ub_size: int = UNSET,
        bt_size: int = UNSET,
    ) -> None:
        """Leave the product fewer bytes than it has now. A refused call changes nothing."""
        chip = self._platform
        asked = {"l1_size": l1_size, "l0c_size": l0c_size, "ub_size": ub_size, "bt_size": bt_size}
        budgets = (chip.usable_l1_size, chip.l0c_size, chip.usable_ub_size, chip.bt_size)
        sizes: dict[str, Any] = {}
        for (name, size), budget in zip(asked.items(), budgets, strict=True):
            size = integer(name, size, UNSET, budget)
            if size == UNSET:
                size = budget
            elif name != "bt_size":
                size = max(size // SECTOR * SECTOR, 1)  # a platform's buffers cannot be empty
            sizes[name] = size
        self._platform = dataclasses.replace(chip, reserved_size=0, **sizes)

    def get_base_m(self) -> int:
        """The fixed value, or else the one that `get_tiling` last chose, or else -1."""
        return self._base(0)

    def get_base_n(self) -> int:
        return self._base(1)

    def get_base_k(self) -> int:
        return self._base(2)

    def get_tiling(self) -> CubeTiling:
        """Plan under the settings so far. The builder can be changed and asked again."""
        self._last = None
        self._require_positions()
        tiling = dataclasses.replace(self._plan(), **self._batch_fields)
        self._require_batch(tiling)
        self._last = tiling
        return tiling

    def _plan(self, cores: int = 1, **more: Any) -> CubeTiling:
        a, b, c = self._a, self._b, self._c
        options = self._options | more
        options["hf32"] = options.get("hf32") and a.dtype == np.float32
        for index, axis in enumerate("mnk"):
            options[f"base_{axis}"] = choice(self._fixed[index], *self._split_range[index::3])
        m, n, k = self._extents()
        return plan(
            *(m, n, k, a.dtype, self._platform, cores),
            org_shape=self._org_shape,
            b_dtype=b.dtype,
            out_dtype=c.dtype,
            bias_dtype=self._bias_type.dtype if options["bias"] else None,
            transpose_a=a.transposed,
            transpose_b=b.transposed,
            a_format=a.format,
            b_format=b.format,
            out_format=c.format,
            a_in_l1=a.pos in _IN_L1,
            b_in_l1=b.pos in _IN_L1,
            out_in_ub=c.pos in _IN_UB,
            **options,
        )

    def _extents(self) -> tuple[int, ...]:
        if self._org_shape is None:
            if UNSET in self._shape:
                raise ValueError("the shape is not set: call set_shape or set_org_shape")
            return self._shape
        m, n, ka, kb = self._org_shape
        original = (m, n, min(ka, kb))
        return tuple(o if s == UNSET else s for s, o in zip(self._shape, original, strict=True))

    def _bits(self) -> int:
        return bit_width(self._a.dtype)

    def _base(self, axis: int) -> int:
        if self._fixed[axis] != UNSET or self._last is None:
            return self._fixed[axis]
        return (self._last.base_m, self._last.base_n, self._last.base_k)[axis]

    def _set_layout(self, matrix: str, b: int, s: int, n: int, g: int, d: int) -> None:
        fields = [field for field in C_NAMES if field.startswith(f"{matrix}_layout")]
        self._batch_fields |= zip(fields, int32s(b=b, s=s, n=n, g=g, d=d), strict=True)
        self._normal_batch = False

    def _require_positions(self) -> None:
        outside_l1 = [TPosition.GM, *_IN_UB]
        anywhere = [*outside_l1, *_IN_L1]
        places = [
            ("A", self._a, anywhere),
            ("B", self._b, anywhere),
            ("C", self._c, [*outside_l1, TPosition.TSCM]),
        ]
        if self._options["bias"]:
            old_chip = self._platform.family in ("910", "310P")
            places.append(("the bias", self._bias_type, outside_l1 if old_chip else anywhere))
            if self._bias_type.format != CubeFormat.ND:
                raise ValueError(f"the bias must be ND, got {self._bias_type.format.name}")
        for name, matrix, allowed in places:
            if matrix.pos not in allowed:
                raise UnsupportedError(
                    f"{name} cannot be at {matrix.pos.name} on {self._platform.soc_version}; "
                    f"it can be at {', '.join(pos.name for pos in allowed)}"
                )

    def _require_batch(self, t: CubeTiling) -> None:
        for field, value in self._batch_fields.items():
            integer(C_NAMES[field], value, low=0)
        if not any(self._batch_fields.values()):
            return
        result = self._c.dtype
        if self._bits() == 4 or result.itemsize == 1 or (self._bits() == 8 and result.itemsize < 4):
            raise UnsupportedError(
                f"batches take neither int4 nor a quantized result; got {self._a.dtype} to {result}"
            )
        a, b = t.a_layout_info_g, t.b_layout_info_g
        if self._normal_batch:
            a, b = t.a_layout_info_b, t.b_layout_info_b
        if a and b and a % b and b % a:
            raise ValueError(f"A's {a} matrices and B's {b} cannot broadcast: neither divides")
        m, n, k = t.single_core_m, t.single_core_n, t.single_core_k
        needed = t.batch_num * (m * k + n * k + t.is_bias * n) * self._bits() // 8
        if needed > self._platform.usable_l1_size and not self._normal_batch:
            detail = f"the operands of BatchNum {t.batch_num} products of {m} x {n} x {k}"
            raise BufferOverflowError("L1", needed, self._platform.usable_l1_size, detail)


def int32s(**values: int) -> tuple[int, ...]:
    return tuple(integer(name, value, -INT32_MAX - 1) for name, value in values.items())


def choice(fixed: int, high: int, low: int, multiple: int = UNSET) -> int | Bounds:
    """One axis's settings as `plan` takes them."""
    if fixed != UNSET:
        return fixed
    given = {"low": low, "high": high, "multiple": multiple}
    return Bounds(**{name: value for name, value in given.items() if value != UNSET})


def _member(enum: type[_Enum], value: Any) -> _Enum:
    """A member, its name or its number. A member of another enum means swapped arguments."""
    for name, member in enum.__members__.items():
        if value is member or (type(value) in (str, int) and value in (name, member.value)):
            return member
    raise ValueError(f"expected a {enum.__name__} ({', '.join(enum.__members__)}), got {value!r}")


def _matrix(pos: Any, format: Any, data_type: Any, transposed: bool = False) -> _Matrix:
    return _Matrix(
        _member(TPosition, pos),
        _member(CubeFormat, format),
        _member(DataType, data_type),
        bool(transposed),
    )
